"""Facts about the integers that kernels index with."""
