"""Prints elementwise kernels as Block."""
