"""The attention kernels for the CPU, each with its launcher."""
