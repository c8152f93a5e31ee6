"""The Engram kernels for Ascend 950, each with its launcher."""
