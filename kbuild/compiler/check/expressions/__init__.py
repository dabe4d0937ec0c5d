"""Checks expressions, and builds their IR."""
