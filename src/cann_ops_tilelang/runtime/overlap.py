"""Whether two tensors share memory."""

from types import SimpleNamespace

import numpy
from torch import Tensor

from cann_ops_tilelang.backends.extents import extent


def refuse_overlap(outputs: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
    """Raise if one of `outputs` shares a byte with another of `tensors`, which include them.

    Views of one allocation may interleave without overlapping.
    """
    spans = {name: _span(tensor) for name, tensor in tensors.items()}
    for output, written in outputs.items():
        start, end = spans[output]
        for name, (other_start, other_end) in spans.items():
            is_near = start < other_end and other_start < end and name != output
            if is_near and numpy.shares_memory(_addresses(written), _addresses(tensors[name])):
                raise ValueError(f"{output} must not overlap {name}, but they share memory")


def _span(tensor: Tensor) -> tuple[int, int]:
    """Return the addresses between which a tensor lies."""
    return tensor.data_ptr(), tensor.data_ptr() + extent(tensor)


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
