"""Buffers for the operators that write into their caller's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.runtime.registration import NAMESPACE, library


def new_buffer(like: Tensor, shape: Sequence[int], zeroed: bool = False) -> Tensor:
    """Return a contiguous tensor with the dtype and device of `like`.

    On the CPU it comes from the pool of results, and so spares their page faults. It is an operator of its own so that
    a compiled graph does the same.
    """
    return torch.ops.cann_ops_tilelang.new_buffer.default(like, shape, zeroed)


def _allocate(like: Tensor, shape: Sequence[int], zeroed: bool) -> Tensor:
    buffer = cpu.empty(shape, like.dtype) if like.is_cpu else like.new_empty(shape)
    return buffer.zero_() if zeroed else buffer


library.define("new_buffer(Tensor like, SymInt[] shape, bool zeroed) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
library.impl("new_buffer", _allocate, "CompositeExplicitAutograd")
library.impl("new_buffer", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(f"{NAMESPACE}::new_buffer", lambda like, shape, zeroed: like.new_empty(shape), lib=library)
