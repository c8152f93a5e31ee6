"""The registered operators that `nn` is built of. They are not exported.

They run the contracts' launchers, but take any leading axes, return their results and are differentiable. Each result
and gradient is allocated in its final shape: autograd lets no one write to a view, and does not add into one itself.
"""
