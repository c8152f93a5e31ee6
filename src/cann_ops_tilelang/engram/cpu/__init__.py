"""The Engram kernels for the CPU, each with its launcher."""
