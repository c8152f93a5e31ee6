"""The loss kernels for CUDA, each with its launcher."""
