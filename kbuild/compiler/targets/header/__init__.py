"""Prints exported functions as a header for hand-written CUDA."""
