"""What Ascend and CUDA share: padding to whole tiles, the order of the launches, and the kernels for indices."""
