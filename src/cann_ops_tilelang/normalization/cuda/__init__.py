"""The normalization kernels for CUDA, each with its launcher."""
