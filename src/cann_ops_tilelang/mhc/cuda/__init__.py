"""The mHC kernels for NVIDIA GPUs, each with its launcher."""
