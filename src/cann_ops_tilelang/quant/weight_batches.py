"""The weights of `batched_transpose_weight_sf`, as the scalar arguments of an accelerator's launches."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from cann_ops_tilelang.backends import addresses

WEIGHTS = 16
"""In one launch."""

NAN = 0x7FC00000
"""The scale of a block that is not finite."""


class Batch(NamedTuple):
    """The weights of one launch."""

    anchor: Tensor
    """It is not read, but tells the launch its device."""
    lists: list[int]
    """Six of `WEIGHTS` entries: the addresses of `sf`, `sf0` and `sf1`, and the three sizes of `sf`."""
    tiles: list[int]
    """How many each weight has."""
    tensors: list[Tensor]

    @property
    def weights(self) -> int:
        return len(self.tiles)


def batches(sf: list[Tensor], sf0: list[Tensor], sf1: list[Tensor], side: int) -> Iterator[Batch]:
    """Yield the launches for tiles of `side` × `side` scales."""
    for first in range(0, len(sf), WEIGHTS):
        part = slice(first, first + WEIGHTS)
        scales = [each.detach().contiguous().view(-1, *each.shape[-2:]) for each in sf[part]]
        lists = [entry for each in (scales, sf0[part], sf1[part]) for entry in addresses.of(each, WEIGHTS)]
        for axis in range(3):
            lists += [each.shape[axis] for each in scales] + [0] * (WEIGHTS - len(scales))
        tiles = [len(each) * -(-each.shape[1] // side) * -(-each.shape[2] // side) for each in scales]
        yield Batch(scales[0].new_empty(1), lists, tiles, [*scales, *sf0[part], *sf1[part]])
