"""Hand-written CUDA kernels as entry points. Their signatures come from the C++ compiler's debug information."""
