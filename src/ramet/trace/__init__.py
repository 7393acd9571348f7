"""Reads event logs: summaries, comparisons and timelines."""
