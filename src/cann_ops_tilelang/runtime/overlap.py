"""Whether two tensors share memory."""

from types import SimpleNamespace

import numpy
from torch import Tensor


def overlap(a: Tensor, b: Tensor) -> bool:
    """Tell whether any byte belongs to both. Views of one allocation may interleave without overlapping."""
    if a.is_contiguous() and b.is_contiguous():
        start_a, start_b = a.data_ptr(), b.data_ptr()
        return max(start_a, start_b) < min(start_a + a.nbytes, start_b + b.nbytes)
    return bool(a.numel() and b.numel() and numpy.shares_memory(_addresses(a), _addresses(b)))


def _addresses(tensor: Tensor) -> numpy.ndarray:
    """Describe the tensor's memory to NumPy, which only compares addresses, so any device will do."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))
