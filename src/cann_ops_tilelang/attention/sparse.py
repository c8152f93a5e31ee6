"""What the launchers of sparse attention and of its indexer are given."""

from typing import NamedTuple

from torch import Tensor

WIDEST_HEAD = 1024


class Operands(NamedTuple):
    """The checked arguments of the forward, which the backward takes too."""

    q: Tensor
    kv: Tensor
    indices: Tensor
    sinks: Tensor | None
    cos_sin: Tensor | None
    scale: float
    norm_eps: float | None


class Gradients(NamedTuple):
    """The buffers that the backward fills."""

    q: Tensor
    kv: Tensor
    sinks: Tensor
