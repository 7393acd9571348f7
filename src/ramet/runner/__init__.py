"""Runs plans on a device: memory, graphs and sampling."""
