"""From IR to CUDA, CPU and host code."""
