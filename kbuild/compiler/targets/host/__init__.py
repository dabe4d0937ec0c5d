"""Prints the host code that checks arguments, allocates and launches."""
