"""The normalization kernels for the CPU, each with its launcher."""
