"""The Engram kernels for CUDA, each with its launcher."""
