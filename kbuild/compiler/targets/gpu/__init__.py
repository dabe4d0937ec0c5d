"""Prints kernels as CUDA."""
