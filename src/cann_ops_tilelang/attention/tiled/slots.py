"""From the caller's indices to the slots that the kernels follow, in PyTorch and without a wait for the device.

A core takes a *run* of neighbouring queries, one after another, and keeps the keys of their first slots on the chip:
the *window*. It fetches only those that the query before did not leave there.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.attention.tiled.padding import padded, round_up

EMPTY, KEPT = -1, -2
LONGEST_WINDOW = 128


class Slots(NamedTuple):
    """With a row for each query of the batch."""

    rows: Tensor
    """For each slot, its row among those of all sequences, or `EMPTY`."""
    fetches: Tensor
    """The same, but `KEPT` where the key is on the chip already."""
    chunks: Tensor
    """How many chunks reach up to the last slot that is not empty."""


def padded_slots(indices: Tensor, chunk: int) -> int:
    """Return how many slots a query has for the kernels."""
    return round_up(max(indices.shape[2], 1), chunk)


def arrange(indices: Tensor, rows: int, chunk: int, window: int, run: int) -> Slots:
    """Return int32 slots, in whole chunks, for sequences of so many `rows`."""
    batch, slots, device = len(indices), padded_slots(indices, chunk), indices.device
    window = min(window, slots)
    starts = torch.arange(batch, device=device)[:, None, None] * rows
    named = padded(indices.int().where((indices >= 0) & (indices < rows), EMPTY), slots, value=EMPTY)
    if window:
        named[..., :window] = _by_residue(named[..., :window])
    named = (named + starts.int()).where(named >= 0, EMPTY).flatten(0, 1)

    is_used, fetches = named >= 0, named.clone()
    follows = torch.arange(1, len(named), device=device)[:, None] % run != 0
    is_kept = follows & is_used[1:, :window] & (named[1:, :window] == named[:-1, :window])
    fetches[1:, :window].masked_fill_(is_kept, KEPT)
    numbers = torch.arange(1, slots // chunk + 1, dtype=torch.int32, device=device)
    return Slots(named, fetches, (is_used.unflatten(1, (-1, chunk)).any(2) * numbers).amax(1))


def _by_residue(named: Tensor) -> Tensor:
    """Move each row to the slot that is its number modulo their count, where it then stays while a window slides.

    The slots of a query keep their order if two of them would meet, which those of a window never do.
    """
    count = named.shape[-1]
    places = (named % count).where(named >= 0, count).long()
    moved = named.new_full((*named.shape[:-1], count + 1), EMPTY).scatter_(-1, places, named)[..., :count]
    return moved.where((moved >= 0).sum(-1, keepdim=True) == (named >= 0).sum(-1, keepdim=True), named)
