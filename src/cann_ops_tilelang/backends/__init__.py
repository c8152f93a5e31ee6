"""How kernels are built and launched on each kind of device. Nothing here knows an operator."""
