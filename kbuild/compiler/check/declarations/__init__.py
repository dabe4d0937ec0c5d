"""Checks functions, types, interfaces, generics and variables."""
