"""One query's way through its keys, a *chunk* of 64 at a time, forward and backward.

The Cube gathers the keys into L1 and multiplies. Each of its two vector cores has half of the group's heads, and weighs
a head's chunk in one register. The window has its own place in L1, which lasts from one query to the next.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.attention.ascend.threads import prepare
from cann_ops_tilelang.attention.tiled.padding import COLUMNS, width_of
from cann_ops_tilelang.attention.tiled.slots import EMPTY, LONGEST_WINDOW
from cann_ops_tilelang.attention.tiled.sparse_attention import Tiling
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.backends.ascend.limits import CUBE_BYTES
from cann_ops_tilelang.runtime import Call

CHUNK = A.LANES

_OPERAND_BYTES = 16 << 10  # so that L0A and L0B hold two versions for each of the two products


@dataclass(frozen=True)
class Shape:
    """What an AI core holds at a time."""

    dtype: torch.dtype
    width: int
    layers: int
    """The matrices that are multiplied by the keys: the query, and in the backward the result's gradient."""
    heads: int
    stages: int
    window: int

    @property
    def half(self) -> int:
        """The heads of a vector core."""
        return self.heads // 2

    @property
    def strips(self) -> int:
        return self.width // COLUMNS

    def tiling(self, call: Call) -> Tiling:
        return Tiling(prepare(), self.heads, CHUNK, self.window, max(call.cores // 2, 1))


def shape_of(q: Tensor, layers: int) -> Shape:
    """Fill UB with heads, and L1 with keys."""
    heads, width = 64 if q.dtype == torch.bfloat16 and q.shape[2] > 32 else 32, width_of(q)
    beside = heads * (layers * width + 2 * CHUNK)
    chunks = (CUBE_BYTES["L1"] // q.itemsize - beside) // (CHUNK * width)
    stages = 3 if chunks > 4 else min(chunks - 1, 2)
    return Shape(q.dtype, width, layers, heads, stages, min((chunks - stages) * CHUNK, LONGEST_WINDOW))


@dataclass(frozen=True)
class Core:
    """An AI core's buffers, and the tensors that its keys come from."""

    shape: Shape
    kv: A.Buffer
    blank: A.Buffer
    """A row of zeros for the empty slots, since a weight of zero would not cancel NaN."""
    fetches: A.Buffer
    held_l1: A.Buffer
    """For each vector core, its heads of each layer."""
    window_l1: A.Buffer
    keys_l1: A.Buffer
    weights_l1: A.Buffer
    held_l0: A.Buffer
    keys_l0: A.Buffer
    weights_l0: A.Buffer
    values_l0: A.Buffer
    scores_l0: A.Buffer
    rows_ub: A.Buffer
    angles_ub: A.Buffer
    named_ub: A.Buffer
    scores_ub: A.Buffer
    weights_ub: A.Buffer
    strip_ub: A.Buffer


@T.macro
def allocate(shape: Shape, kv: A.Buffer, blank: A.Buffer, fetches: A.Buffer) -> Core:
    T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})  # the slots are checked already
    element, stacked = A.element(shape.dtype), shape.layers * shape.heads
    depth = _OPERAND_BYTES // (max(stacked, CHUNK) * shape.dtype.itemsize)
    held_l1, weights_l1 = T.alloc_l1((stacked, shape.width), element), T.alloc_l1((shape.heads, CHUNK), element)
    window_l1 = T.alloc_l1((shape.window, shape.width), element)
    keys_l1 = T.alloc_l1((CHUNK, shape.width), element)
    held_l0, keys_l0 = T.alloc_l0a((stacked, depth), element), T.alloc_l0b((CHUNK, depth), element)
    weights_l0, values_l0 = T.alloc_l0a((shape.heads, CHUNK), element), T.alloc_l0b((COLUMNS, CHUNK), element)
    scores_l0 = T.alloc_l0c((stacked, CHUNK), "float32")
    rows_ub, angles_ub = T.alloc_shared((shape.half, shape.width), element), T.alloc_shared((shape.width,), "float32")
    named_ub, scores_ub = T.alloc_shared((CHUNK,), "int32"), T.alloc_shared((stacked // 2, CHUNK), "float32")
    weights_ub = T.alloc_shared((shape.half, CHUNK), element)
    strip_ub = T.alloc_shared((shape.half, COLUMNS), "float32")
    T.annotate_buffer_versions(dict.fromkeys((held_l1, window_l1, rows_ub, angles_ub), 1))
    T.annotate_buffer_versions(dict.fromkeys((weights_l1, held_l0, keys_l0, strip_ub), 2))
    T.annotate_buffer_versions({keys_l1: shape.stages, values_l0: 4 // shape.dtype.itemsize})
    in_l1, in_l0 = (held_l1, window_l1, keys_l1, weights_l1), (held_l0, keys_l0, weights_l0, values_l0, scores_l0)
    in_ub = rows_ub, angles_ub, named_ub, scores_ub, weights_ub, strip_ub
    return Core(shape, kv, blank, fetches, *in_l1, *in_l0, *in_ub)


def tasks(shape: Shape, q: A.Buffer, run: A.Expr) -> A.Expr:
    """Return their number."""
    return T.truncdiv(q.shape[0] + run - 1, run) * (q.shape[1] // shape.heads)


@T.macro
def task(shape: Shape, q: A.Buffer, counts: A.Buffer, run: A.Expr, number: A.Expr) -> tuple[A.Expr, ...]:
    """Return a task's first head, its first query, its number of queries, and their chunks.

    All take as many chunks as the longest, since TileLang numbers a buffer's versions through both loops.
    """
    groups = q.shape[1] // shape.heads
    found = T.alloc_local((4,), "int32")
    with T.Task():  # as separate statements, these exhaust the scheduler's solver
        found[0] = T.truncmod(number, groups) * shape.heads
        found[1] = T.truncdiv(number, groups) * run
        found[2], found[3] = T.min(run, q.shape[0] - found[1]), 1
        for i in T.serial(found[2]):
            found[3] = T.max(found[3], counts[found[1] + i])
    return found[0], found[1], found[2], found[3]


def walk(core: Core, count: A.Expr) -> Any:
    """Loop over a query's chunks."""
    versioned = [core.keys_l1] if core.shape.stages > 1 else []
    return T.Pipelined(count, num_stages=3, annotations={"enable_offset": True, "multi_buffer_eligible": versioned})


def second_product(core: Core) -> Any:
    """Open its part of the loop. It is a chunk behind, so that the Cube need not wait for the weights."""
    return T.Stage(int(core.shape.stages > 1))


@T.macro
def _fetch(core: Core, query: A.Expr, first: A.Expr, count: A.Expr, keys: A.Buffer) -> None:
    with T.Task():
        for slot in T.serial(count):
            row = core.fetches[query, first + slot]
            if row >= 0:
                T.assume(row < core.kv.shape[0])
                T.copy(core.kv[row : row + 1, :], keys[slot : slot + 1, :])
            elif row == EMPTY:
                T.copy(core.blank, keys[slot : slot + 1, :])


@T.macro
def start(core: Core, query: A.Expr, count: A.Expr, angles: A.Buffer) -> None:
    """Fetch a query's angles, and what its window lacks."""
    T.copy(angles[query, :], core.angles_ub)
    _fetch(core, query, 0, T.min(count * CHUNK, core.shape.window), core.window_l1)


@T.macro
def _load_keys(core: Core, chunk: A.Expr, left: A.Expr, count: int, target: A.Buffer, transposes: bool) -> None:
    """Copy some columns of a chunk's keys into L0B."""
    with T.Task():
        top = chunk * CHUNK
        if chunk < core.shape.window // CHUNK:
            T.copy(core.window_l1[top : top + CHUNK, left : left + count], target, transpose=transposes)
        else:
            T.copy(core.keys_l1[:, left : left + count], target, transpose=transposes)


@T.macro
def score(core: Core, query: A.Expr, chunk: A.Expr) -> None:
    """Fetch a chunk, and put each layer's products with it into `scores_ub`."""
    depth = core.keys_l0.shape[1]
    _fetch(core, query, chunk * CHUNK, T.Select(chunk < core.shape.window // CHUNK, 0, CHUNK), core.keys_l1)
    for step in T.Pipelined(core.shape.width // depth, num_stages=2):
        T.copy(core.held_l1[:, step * depth : (step + 1) * depth], core.held_l0)
        _load_keys(core, chunk, step * depth, depth, core.keys_l0, False)
        T.gemm(core.held_l0, core.keys_l0, core.scores_l0, transpose_B=True, clear_accum=step == 0)
    T.dual_copy(core.scores_l0, core.scores_ub)
    T.copy(core.fetches[query, chunk * CHUNK : (chunk + 1) * CHUNK], core.named_ub)


def used(core: Core) -> A.Expr:
    """Return the mask of the chunk's slots that name a row."""
    return S.vcmps(S.vld(core.named_ub[0]), EMPTY, op="ne")


@T.macro
def set_weights(target: T.Ref, weights: A.Expr) -> None:
    """Write a head's weights of a chunk."""
    if target.dtype == "float32":
        S.vsts(target, weights)
    else:
        S.vsts(target, S.vcvt(weights, "bfloat16", sat=False), dist="PK_B32")


@T.macro
def add_weighted(core: Core, chunk: A.Expr, strip: A.Expr, sums: A.Buffer, clears: A.Expr) -> None:
    """Add a strip of the chunk's keys under the shared weights to `sums`, in L0C."""
    _load_keys(core, chunk, strip * COLUMNS, COLUMNS, core.values_l0, True)
    T.gemm(core.weights_l0, core.values_l0, sums, transpose_B=True, clear_accum=clears)
