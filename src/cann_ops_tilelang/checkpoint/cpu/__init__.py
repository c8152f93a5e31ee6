"""The converter's kernels for the CPU."""
