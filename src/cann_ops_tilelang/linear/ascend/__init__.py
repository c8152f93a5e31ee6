"""The kernels of the products for Ascend 950, with their launchers."""
