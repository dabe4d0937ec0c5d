"""Decides which steps a module needs, and holds the work that those steps do in Python."""
