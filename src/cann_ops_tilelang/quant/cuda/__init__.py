"""The quantization kernels for CUDA, each with its launcher."""
