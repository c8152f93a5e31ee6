"""The kernels that copy rows for CUDA, each with its launcher."""
