"""The loss kernels for Ascend 950, each with its launcher."""
