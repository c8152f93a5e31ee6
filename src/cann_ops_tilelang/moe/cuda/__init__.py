"""The kernels of expert routing for CUDA, each with its launcher."""
