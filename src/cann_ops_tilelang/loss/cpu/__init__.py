"""The loss kernels for the CPU, each with its launcher."""
