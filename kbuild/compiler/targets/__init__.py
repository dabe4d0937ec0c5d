"""Prints lowered IR as text, with one folder for each target."""
