"""What SwiGLU's kernels share.

A task is one tile of each half. Its rows divide the alignment, so the real ones come first.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.ascend.decoders import Tile
from cann_ops_tilelang.codec.ascend.storage import require_sides
from cann_ops_tilelang.codec.ascend.windows import declare_rows
from cann_ops_tilelang.quant.swiglu_rows import Rows
from cann_ops_tilelang.runtime import Call

# Two stages of tiles this wide fit UB in fp32, or with the buffers of a cast.
COLUMNS = 512
_NO_GAPS = 2**30


@dataclass(frozen=True)
class Parameters:
    """What both kernels take after their matrices."""

    ends: A.Buffer
    topk_weights: A.Buffer
    routed_scaling_factor: A.Expr
    clamp_value: A.Expr
    experts: A.Expr
    alignment: A.Expr
    tokens: A.Expr
    hidden: A.Expr
    band: A.Expr
    """The rows of a task."""
    tasks: A.Expr
    workers: A.Expr


def arguments(call: Call, rows: Rows, count: int, hidden: int, tile: tuple[int, int]) -> tuple[Any, ...]:
    """Return the values of a launch for `Parameters`."""
    require_sides(call, count, 2 * hidden)
    ends, alignment = rows.psum_num_tokens_per_expert, rows.alignment
    if ends is None or not rows.experts:
        ends, alignment = call.empty((1,), torch.int32), _NO_GAPS
    elif alignment == 1:
        ends, alignment = ends[-1:], _NO_GAPS
    band = math.gcd(alignment, tile[0])
    tasks = -(-count // band) * -(-hidden // tile[1])
    weights = None if rows.topk_weights is None else rows.topk_weights.contiguous()
    sizes = min(rows.experts, len(ends)), alignment, count, hidden, band, tasks, min(call.cores, tasks)
    return ends.contiguous(), weights, rows.routed_scaling_factor, rows.clamp_value, *sizes


def parameters(is_weighted: bool) -> Parameters:
    """Append them to the kernel that is being traced."""
    kinds = {
        "ends": T.Tensor((T.dynamic("listed"),), "int32"),
        "topk_weights": T.Tensor((T.dynamic("weighted") if is_weighted else 1,), "float32"),
        **{name: T.float32() for name in ("routed_scaling_factor", "clamp_value")},
        **{name: T.int32() for name in ("experts", "alignment", "tokens", "hidden", "band", "tasks", "workers")},
    }
    return Parameters(**{name: builder.arg(name, kind) for name, kind in kinds.items()})


def declare(name: str, dtype: torch.dtype | None) -> A.Buffer:
    """Declare a matrix, or without a dtype a placeholder."""
    return T.Tensor((1, 1), "float32") if dtype is None else declare_rows(name, A.element(dtype))


@T.macro
def locate(given: Parameters, task: A.Expr, most_rows: int) -> tuple[Tile, Tile]:
    """Return a task's tile, and its real rows: those of the first expert that ends after the alignment before it."""
    across = T.ceildiv(given.hidden, COLUMNS)
    top, left, end = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
    low, high, middle = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
    found = T.alloc_var("int32")
    with T.Stage(0), T.Task():  # one task, in a loop that keeps its order, saves the scheduler many seconds of search
        top = T.truncdiv(task, across) * given.band
        left = T.truncmod(task, across) * COLUMNS
        end = T.if_then_else(given.experts == 0, given.tokens, 0)
        low = 0
        high = given.experts
        while low < high:
            middle = (low + high) >> 1
            found = given.ends[middle]
            if found > top - T.truncmod(top, given.alignment):
                end = found
                high = middle
            else:
                low = middle + 1
    height, width = T.min(most_rows, T.min(given.band, given.tokens - top)), T.min(COLUMNS, given.hidden - left)
    return Tile(top, left, height, width), Tile(top, left, T.min(height, T.max(end - top, 0)), width)


def in_half(tile: Tile, hidden: A.Expr, half: int) -> Tile:
    """Return a tile's place among the gates, or among the values."""
    return Tile(tile.top, tile.left + half * hidden, tile.height, tile.width)


@T.macro
def copy_out(buffer: A.Buffer, matrix: A.Buffer, tile: Tile) -> None:
    """Write a tile to its place in a matrix."""
    top, left, height, width = tile.top, tile.left, tile.height, tile.width
    T.copy(buffer[:height, :width], matrix[top : top + height, left : left + width])


@T.macro
def clear_gaps(buffers: list[A.Buffer], tile: Tile, real: Tile) -> None:
    """Zero the rows of a tile that no expert has."""
    zeros = A.both(S.vdup(0.0, "float32"))
    for row in T.serial(real.height, tile.height):
        for d in A.steps(tile.width):
            for buffer in buffers:
                A.store(buffer[row, d], zeros)


@T.macro
def limits_of(given: Parameters) -> tuple[A.Expr, A.Expr, A.Expr]:
    """Return the lower and the upper clamp, and zero, each in a register."""
    high, zero = S.vdup(given.clamp_value, "float32"), S.vdup(0.0, "float32")
    low = S.vneg(high)
    return low, high, zero


@T.macro
def clamp(gate: A.Expr, value: A.Expr, limits: tuple[A.Expr, ...]) -> tuple[A.Expr, A.Expr, A.Expr]:
    """Return a register of each within the clamp, and `1 + exp(-gate)`."""
    low_gate, low_value = S.vmin(gate, limits[1]), S.vmax(S.vmin(value, limits[1]), limits[0])
    divisor = S.vadds(S.vexpdif(limits[2], low_gate), 1.0)
    return low_gate, low_value, divisor


@T.macro
def activate(gate: A.Expr, value: A.Expr, divisor: A.Expr) -> A.Expr:
    """Return the unweighted result, from what `clamp` gives."""
    activation = S.vmul(A.divide(gate, divisor), value)
    return activation


@T.macro
def weight_of(given: Parameters, weights_ub: A.Buffer, row: A.Expr) -> A.Pair:
    """Return a row's weight in every lane."""
    weight = S.vmuls(S.vld(weights_ub[row], "BRC_B32"), given.routed_scaling_factor)
    return weight, weight
