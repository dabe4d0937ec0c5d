"""A kernel for the CPU that runs a group of threads at once, one in each lane of a vector; see vectorise.py."""
