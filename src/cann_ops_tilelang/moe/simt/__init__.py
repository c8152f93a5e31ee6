"""The kernels that work on indices, written once for threads in warps of 32: CUDA's, and Ascend's SIMT threads."""
