"""What the launchers of attention are given."""

from typing import NamedTuple

from torch import Tensor

WIDEST_HEAD = 1024
WIDEST_SPAN_HEAD = 256


class Operands(NamedTuple):
    """The checked arguments of sparse attention, forward and backward."""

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


class SpanOperands(NamedTuple):
    """The checked arguments of attention over spans, forward and backward."""

    q: Tensor
    k: Tensor
    v: Tensor
    spans: Tensor
    scale: float


class Groups(NamedTuple):
    """The checked arguments of the compression, forward and backward."""

    values: Tensor
    gates: Tensor
    bias: Tensor
    members: Tensor
    overlap: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of the entries."""
        batch, groups, _ = self.members.shape
        return batch, groups, self.values.shape[2] // (2 if self.overlap else 1)
