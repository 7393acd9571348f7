"""Decides who runs in each step and which slots they use. It never imports torch."""
