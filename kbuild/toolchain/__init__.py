"""Finds the compilers, CUDA and torch, and describes the machines that code is built for."""
