"""The C++ printer that the CUDA, CPU, host and header targets share."""
