"""The mHC kernels for the CPU, each with its launcher."""
