"""Prints kernels as C++ for the CPU."""
