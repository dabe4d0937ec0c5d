"""A build system and Slang compiler for PyTorch kernels."""

__version__ = "0.1.0"
