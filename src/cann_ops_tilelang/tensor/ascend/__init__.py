"""The kernels that copy rows for Ascend 950, each with its launcher."""
