"""The types, functions and interfaces that the language provides."""
