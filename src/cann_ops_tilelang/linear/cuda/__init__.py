"""The kernels of the products for NVIDIA GPUs, with their launchers."""
