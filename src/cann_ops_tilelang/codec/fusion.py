"""A token cast at the end of another operator's kernel.

Each back end's `fusing` has what that kernel and its launcher need. They all take `None` for a call that casts nothing,
so that one kernel's source serves an operator and its fused twin.
"""

from typing import NamedTuple

from cann_ops_tilelang.codec import layout, limits, recipes
from cann_ops_tilelang.codec.formats import Format, Recipe
from cann_ops_tilelang.codec.quantized import QuantTensor, Target
from cann_ops_tilelang.runtime import Call

ACCELERATOR_GROUPS = 16, 32, 64, 128
"""The channels under one scale that Ascend and CUDA take."""
CUDA_PACK = 16
"""The values that a thread encodes, of which a row must have a whole number."""


class Fusion(NamedTuple):
    """Where a kernel's values go, and how they become codes."""

    target: Target
    how: Recipe


def token_cast(
    call: Call,
    shape: tuple[int, int],
    element: Format,
    num_per_channels: int,
    column_major: bool,
    round_sf: bool,
    packed: bool,
    clamp: float,
) -> tuple[Fusion, QuantTensor]:
    """Check the options of a cast of a matrix of `shape`, and return it with its new results."""
    word = layout.scale_dtype(call, round_sf, packed)
    require_groups(call, shape[1], num_per_channels)
    data = layout.codes(call, shape, element)
    target, sf = layout.target(call, shape, element, (1, num_per_channels), data, word, column_major)
    return Fusion(target, recipes.from_values(round_sf, clamp)), (data, sf)


def require_groups(call: Call, columns: int, num_per_channels: int) -> None:
    """Refuse groups that the back end cannot fuse."""
    limits.require_block(call, (1, layout.group_size("num_per_channels", num_per_channels)), columns)
    if call.backend != "cpu" and not any(num_per_channels == size for size in ACCELERATOR_GROUPS):
        call.refuse(f"takes a num_per_channels among {ACCELERATOR_GROUPS}, got {num_per_channels}")
    if call.backend == "cuda" and columns % CUDA_PACK:
        call.refuse(f"casts rows whose width is a multiple of {CUDA_PACK}, got {columns}")
