"""Runs steps whose outputs are out of date: staleness, ninja, locks and the cache. It knows nothing of kernels."""
