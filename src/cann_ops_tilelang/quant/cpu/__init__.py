"""The quantization kernels for the CPU, each with its launcher."""
