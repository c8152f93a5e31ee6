"""The attention kernels for CUDA, each with its launcher."""
