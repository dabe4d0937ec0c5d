"""Faster variants of kernels, for launches that meet their conditions."""
