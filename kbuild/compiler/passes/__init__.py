"""Functions from valid IR to valid IR."""
