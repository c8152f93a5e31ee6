"""What the contracts hand to a launcher."""

from typing import NamedTuple

from torch import Tensor


class Weight(NamedTuple):
    """A checked weight `(height, width)`, or a stack of them."""

    codes: Tensor
    """Or the values of a plain weight."""
    scales: Tensor | None
    tensor_scale: Tensor | None
    block: tuple[int, int] | None
    height: int
    width: int


class Experts(NamedTuple):
    """Which rows belong to which weight of a stack. `runtime.experts` describes the layout."""

    ends: Tensor
    alignment: int
