"""The kernels that copy rows for the CPU, each with its launcher."""
