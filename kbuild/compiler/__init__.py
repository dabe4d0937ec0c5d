"""Slang text in, C++ and CUDA text out. Runs no subprocess and imports no torch."""
