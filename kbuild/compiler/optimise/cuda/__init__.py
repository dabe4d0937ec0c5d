"""Variants of a kernel for the GPU; variants.py says which, and in what order the passes run."""
