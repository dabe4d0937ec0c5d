"""The layout of Hugging Face's `kernels` library."""
