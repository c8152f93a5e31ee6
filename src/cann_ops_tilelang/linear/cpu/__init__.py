"""The CPU's kernels of the products."""
