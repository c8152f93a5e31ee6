"""The kernels of expert routing for the CPU, each with its launcher."""
