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
from cann_ops_tilelang.runtime import Call

Launch = Callable[..., None]

_RUN = 16  # of the forward, unless there are fewer queries or very many
_MOST_WAVES = 1024  # Ascend launches at most 65535 blocks
_SLAB_BYTES = 256 << 20


class Tiling(NamedTuple):
    """What a back end's kernel takes at a time, and the kernel of `slots.py` that prepares it."""

    prepare: Launch
    heads: int
    """Of a group."""
    chunk: int
    window: int
    cores: int

    def sizes(self, operands: Operands) -> tuple[int, int, int]:
        """Return a query's heads, their width and its slots, with padding."""
        q, slots = operands.q, max(operands.indices.shape[2], 1)
        return round_up(q.shape[2], self.heads), width_of(q), round_up(slots, self.chunk)


class Inputs(NamedTuple):
    """What the forward and `by_query` both take, padded and with one axis for all queries."""

    q: Tensor
    kv: Tensor
    fetches: Tensor
    """For each slot, its row among those of all sequences, `EMPTY`, or `KEPT` if its key is on the chip already."""
    counts: Tensor
    """Of each query's chunks, up to the last that is not empty."""
    sinks: Tensor
    angles: Tensor
    """For each pair of columns its cosine and its sine."""
    real_heads: int
    size: int
    scale: float
    norm_eps: float
    """Negative without a norm."""
    run: int

    def of(self, own: slice) -> "Inputs":
        """Return those of some queries."""
        return self._replace(q=self.q[own], fetches=self.fetches[own], counts=self.counts[own], angles=self.angles[own])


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
    waves = min(-(-tasks // (tiling.cores * _RUN)), _MOST_WAVES)
    inputs, _ = _prepared(call, operands, tiling, -(-tasks // (tiling.cores * waves)))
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
    heads, width, slots = tiling.sizes(operands)
    shapes = (2 * heads, slots), (2 * heads, width), (slots, width)
    most = max(_SLAB_BYTES // (dtype.itemsize * sum(height * length for height, length in shapes)), 1)
    runs = min(max(tiling.cores * tiling.heads // heads, 1), most)  # of a slab, so that each core has one task
    run = min(-(-queries // runs), most // runs)
    slab = min(runs * run, queries)

    (inputs, slot_rows), (by_query, by_slot, by_row) = _prepared(call, operands, tiling, run), kernels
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


def _prepared(call: Call, operands: Operands, tiling: Tiling, run: int) -> tuple[Inputs, Tensor]:
    """Return the inputs, and the row that each slot names."""
    q, kv, indices, sinks, cos_sin, scale, norm_eps = operands
    (batch, tokens, own_heads, size), rows, (heads, width, slots) = q.shape, kv.shape[1], tiling.sizes(operands)
    queries, indices = batch * tokens, padded(indices, max(indices.shape[2], 1), value=-1)
    given = (
        indices.as_strided((queries, indices.shape[2]), (indices.shape[2], 1)).view(torch.int32),
        call.empty((queries, 0), torch.float32) if cos_sin is None else cos_sin.contiguous().flatten(0, 1),
        call.empty((0,), torch.float32) if sinks is None else sinks.contiguous(),
    )
    named, fetches, counts = (call.empty((queries, *shape), torch.int32) for shape in ([slots], [slots], []))
    angles, first_scores = call.empty((queries, width), torch.float32), call.empty((heads,), torch.float32)
    sizes = indices.itemsize // 4, tokens, rows, size, tiling.chunk, min(tiling.window, slots), run
    tiling.prepare(call.cores, *given, *sizes, named, fetches, counts, angles, first_scores)

    q, kv = padded(q, heads, width).flatten(0, 1), padded(kv, max(rows, 1), width).flatten(0, 1)
    scalars = own_heads, size, scale, -1.0 if norm_eps is None else norm_eps, run
    return Inputs(q, kv, fetches, counts, first_scores, angles, *scalars), named


def _room_for(call: Call, result: Tensor, shape: torch.Size) -> Tensor:
    """Return where a kernel writes a result, with one axis for all queries: in place, unless it is padded."""
    return result.view(shape) if result.numel() == shape.numel() else call.empty(shape, result.dtype)


def _fill(result: Tensor, room: Tensor) -> None:
    """Give a result what the kernels have written for it, unless that is there already."""
    if room.data_ptr() != result.data_ptr():
        result.flatten(0, 1).copy_(room[(slice(None), *map(slice, result.shape[2:]))])
