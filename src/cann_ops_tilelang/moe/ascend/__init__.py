"""The kernels of expert routing for Ascend, each with its launcher."""
