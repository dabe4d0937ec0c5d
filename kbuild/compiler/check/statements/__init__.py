"""Checks statements, and builds their IR."""
