"""Launchers of the kernels that mix the streams themselves."""
