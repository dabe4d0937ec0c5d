"""The manifest's entry points, as host functions and as PyTorch operators."""
