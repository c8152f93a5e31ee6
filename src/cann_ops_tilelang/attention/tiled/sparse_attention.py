"""The launches of sparse attention. A task is a *group* of heads, for a run of queries.

Many queries add to one row of the gradient of `kv`, and atomics would do so in any order. So the backward has three
kernels for each *slab* of queries. `by_query` finds the gradient of `q`, and leaves the two factors of the other.
`by_slot` multiplies those, which gives a *term* for each slot. `by_row` adds up each row's terms in the queries' order.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.attention.operands import Gradients, Operands
from cann_ops_tilelang.attention.tiled.padding import padded, round_up, width_of
from cann_ops_tilelang.attention.tiled.slots import arrange, padded_slots
from cann_ops_tilelang.runtime import Call

Launch = Callable[..., None]

_LONGEST_RUN = 16
_SLAB_BYTES = 256 << 20
_LARGEST = torch.finfo(torch.float32).max


class Tiling(NamedTuple):
    """What a back end's kernel takes at a time."""

    heads: int
    """Of a group."""
    chunk: int
    window: int
    cores: int


class Inputs(NamedTuple):
    """What the forward and `by_query` both take, padded and with one axis for all queries."""

    q: Tensor
    kv: Tensor
    fetches: Tensor
    counts: Tensor
    """Of each query's chunks."""
    sinks: Tensor
    angles: Tensor
    """For each pair of columns its cosine and its sine. A single row serves all queries."""
    real_heads: int
    size: int
    scale: float
    norm_eps: float
    """Negative without a norm."""
    run: int

    def of(self, own: slice) -> "Inputs":
        """Return those of some queries."""
        angles = self.angles[own] if len(self.angles) > 1 else self.angles
        return self._replace(q=self.q[own], fetches=self.fetches[own], counts=self.counts[own], angles=angles)


class Slab(NamedTuple):
    """What else `by_query` reads, and then what it writes."""

    grad_out: Tensor
    out: Tensor
    lse: Tensor
    weights: Tensor
    """Two rows for each head: the gradients of its scores, and its weights."""
    factors: Tensor
    """What those multiply, in the same order: the rotated head, and the rotated gradient of its result."""
    grad_q: Tensor
    pulls: Tensor
    """The terms of the gradient of the sinks."""


def forward(call: Call, tiling: Tiling, attend: Launch, operands: Operands, out: Tensor, lse: Tensor) -> None:
    batch, tokens, heads, _ = out.shape
    if not (tasks := batch * tokens * -(-heads // tiling.heads)):
        return
    waves = -(-tasks // (tiling.cores * _LONGEST_RUN))
    inputs, _ = _prepared(operands, tiling, -(-tasks // (tiling.cores * waves)))
    results = _room_for(call, out, inputs.q.shape), _room_for(call, lse, inputs.q.shape[:2])
    attend(*inputs, *results)
    for result, room in zip((out, lse), results, strict=True):
        _fill(result, room)


def backward(
    call: Call,
    tiling: Tiling,
    kernels: tuple[Callable[[Inputs, Slab], None], Launch, Launch],
    operands: Operands,
    given: tuple[Tensor, Tensor, Tensor],
    grads: Gradients,
) -> None:
    """`given` is `grad_out`, `out` and `lse`."""
    (batch, tokens, own_heads, _), dtype, rows = grads.q.shape, grads.q.dtype, grads.kv.shape[1]
    if not (queries := batch * tokens):
        grads.kv.zero_()
        grads.sinks.zero_()
        return
    heads, width = round_up(own_heads, tiling.heads), width_of(grads.q)
    slots = padded_slots(operands.indices, tiling.chunk)
    shapes = (2 * heads, slots), (2 * heads, width), (slots, width)
    most = max(_SLAB_BYTES // (dtype.itemsize * sum(height * length for height, length in shapes)), 1)
    runs = min(max(tiling.cores * tiling.heads // heads, 1), most)  # of a slab, so that each core has one task
    run = min(-(-queries // runs), most // runs)
    slab = min(runs * run, queries)

    (inputs, slot_rows), (by_query, by_slot, by_row) = _prepared(operands, tiling, run), kernels
    grad_out, out = (padded(each, heads, width).flatten(0, 1) for each in given[:2])
    lse, grad_q = padded(given[2], heads).flatten(0, 1), _room_for(call, grads.q, inputs.q.shape)
    pulls, sums = call.empty(lse.shape, torch.float32), call.zeros((batch * rows, width), torch.float32)
    scratch = [call.empty((slab, *shape), dtype) for shape in shapes]
    for first in range(0, queries, slab):
        own = slice(first, min(first + slab, queries))
        weights, factors, terms = (each[: own.stop - first] for each in scratch)
        by_query(inputs.of(own), Slab(grad_out[own], out[own], lse[own], weights, factors, grad_q[own], pulls[own]))
        if rows:
            by_slot(weights, factors, inputs.counts[own], terms)
            top, end = first // tokens * rows, -(-own.stop // tokens) * rows
            named, order = slot_rows[own].flatten().sort(stable=True)
            numbers = torch.arange(top, end + 1, dtype=torch.int32, device=call.device)
            starts = torch.searchsorted(named, numbers, out_int32=True)
            by_row(terms.flatten(0, 1), order.int(), starts, sums[top:end])

    _fill(grads.q, grad_q)
    _fill(grads.kv, sums)
    if operands.sinks is None:
        grads.sinks.zero_()
    else:
        torch.sum(pulls[:, :own_heads], 0, out=grads.sinks)


def _prepared(operands: Operands, tiling: Tiling, run: int) -> tuple[Inputs, Tensor]:
    """Return the inputs, and the row that each slot names."""
    q, kv, indices, sinks, cos_sin, scale, norm_eps = operands
    (_, _, own_heads, size), width = q.shape, width_of(q)
    heads = round_up(own_heads, tiling.heads)
    angles = q.new_zeros((1 if cos_sin is None else cos_sin.shape[:2].numel(), width // 2, 2), dtype=torch.float32)
    angles[..., 0] = 1
    if cos_sin is not None:
        angles[:, (size - cos_sin.shape[2]) // 2 : size // 2] = cos_sin.flatten(0, 1).unflatten(1, (2, -1)).mT
    # A sink is the first score. Without one, the lowest number stands there until a key displaces it.
    sinks = angles.new_full((heads,), -_LARGEST) if sinks is None else padded(sinks.clamp(-_LARGEST, _LARGEST), heads)
    slots = arrange(indices, kv.shape[1], tiling.chunk, tiling.window, run)
    q, kv = padded(q, heads, width).flatten(0, 1), padded(kv, max(kv.shape[1], 1), width).flatten(0, 1)
    scalars = own_heads, size, scale, -1.0 if norm_eps is None else norm_eps, run
    return Inputs(q, kv, slots.fetches, slots.chunks, sinks, angles.flatten(1), *scalars), slots.rows


def _room_for(call: Call, result: Tensor, shape: torch.Size) -> Tensor:
    """Return where a kernel writes a result, with one axis for all queries: in place, unless it is padded."""
    return result.view(shape) if result.numel() == shape.numel() else call.empty(shape, result.dtype)


def _fill(result: Tensor, room: Tensor) -> None:
    """Give a result what the kernels have written for it, unless that is there already."""
    if room.data_ptr() != result.data_ptr():
        result.flatten(0, 1).copy_(room[(slice(None), *map(slice, result.shape[2:]))])
