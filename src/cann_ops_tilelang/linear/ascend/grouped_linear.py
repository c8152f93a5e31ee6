"""The launchers of the grouped product. Without `experts`, they take one weight."""

import math

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.codec.ascend.storage import in_rows
from cann_ops_tilelang.codec.weight_format import WHOLE, WeightFormat
from cann_ops_tilelang.linear import row_tiles
from cann_ops_tilelang.linear.ascend import kernels
from cann_ops_tilelang.linear.ascend.tiles import Tiling
from cann_ops_tilelang.linear.weight import Experts, Weight
from cann_ops_tilelang.runtime import Call

# Rows, columns and the depth for 16-bit values. With few rows, narrow tiles give every core weights to read, and
# long steps keep enough of them on their way. PTO refuses a tile that is known to have fewer rows than columns.
_FEW_ROWS, _MANY_ROWS = (32, 32, 1024), (256, 128, 256)
_MOST_DECODED_ROWS = 128  # by one vector core in a step


def forward(call: Call, *, x: Tensor, weight: Weight, bias: Tensor | None, experts: Experts | None, y: Tensor) -> None:
    are_few = row_tiles.are_few(experts, y.numel() // weight.height, _FEW_ROWS[0])
    _multiply(call, x, weight, bias, experts, y, _FEW_ROWS if are_few else _MANY_ROWS, is_transposed=False)


def backward(call: Call, *, grad_y: Tensor, weight: Weight, experts: Experts | None, grad_x: Tensor) -> None:
    _multiply(call, grad_y, weight, None, experts, grad_x, _MANY_ROWS, is_transposed=True)


def weight_backward(call: Call, *, grad_y: Tensor, x: Tensor, experts: Experts, grad_weight: Tensor) -> None:
    count, height, width = grad_weight.shape
    row_tiles.require_sides(call, len(x), grad_weight.shape)
    tiling = _tiling(_MANY_ROWS, x.dtype, WeightFormat(x.dtype))
    kernels.outer_products(tiling, grad_weight.dtype)(
        *map(_matrix, (grad_y, x, grad_weight)),
        *_shares(call, count * -(-height // tiling.rows) * -(-width // tiling.columns)),
        *row_tiles.arguments(call, experts, len(x), tiling.rows),
    )


def _multiply(
    call: Call,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    experts: Experts | None,
    y: Tensor,
    sizes: tuple[int, int, int],
    is_transposed: bool,
) -> None:
    if y.numel() == 0:
        return
    rows = math.prod(y.shape[:-1])
    row_tiles.require_sides(call, rows, weight.shape)
    weight, bias_dtype = _in_even_blocks(weight), (x if bias is None else bias).dtype
    tiling = _tiling(sizes, x.dtype, weight.format)
    codes, scales, tensor_scale, addends = weight.stored(call, bias, bias_dtype)
    *layout, window = row_tiles.arguments(call, experts, rows, tiling.rows)
    kernels.tile_product(weight.format, weight.tensor_scale is not None, tiling, bias_dtype, is_transposed)(
        *map(_matrix, (x, y, codes, scales)),
        ascend.flat(tensor_scale),
        _matrix(addends),
        *weight.parts,
        int(bias is not None),
        weight.height,
        weight.width,
        *_shares(call, -(-rows // window) * -(-y.shape[-1] // tiling.columns)),
        *layout,
        window,
    )


def _tiling(sizes: tuple[int, int, int], dtype: torch.dtype, weight_format: WeightFormat) -> Tiling:
    """A step is half as long if it has more to hold: fp32, a plain weight to convert, or a scale for each column."""
    rows, columns, depth = sizes
    is_large = weight_format.codes != dtype if weight_format.is_plain else weight_format.block_columns % 16 != 0
    return Tiling(dtype, rows, columns, depth // 2 if is_large or dtype == torch.float32 else depth)


def _in_even_blocks(weight: Weight) -> Weight:
    """Repeat the scales of blocks whose height does not suit the tiles, as 96 or 5, for blocks whose height does."""
    rows = weight.format.block_rows
    even = math.gcd(rows, _MOST_DECODED_ROWS)
    if weight.scales is None or weight.block is None or rows == WHOLE or even in (rows, _MOST_DECODED_ROWS):
        return weight
    blocks = torch.arange(0, weight.height, even, device=weight.scales.device) // rows
    stored = weight.scales.view(torch.uint8) if weight.scales.itemsize == 1 else weight.scales
    return weight._replace(scales=stored[..., blocks, :].view(weight.scales.dtype), block=(even, weight.block[1]))


def _matrix(tensor: Tensor) -> Tensor:
    return in_rows(tensor.reshape(-1, tensor.shape[-1]))


def _shares(call: Call, tasks: int) -> tuple[int, int]:
    """Return the tasks and the blocks, each of which is a Cube with two vector cores."""
    return tasks, min(max(call.cores // 2, 1), tasks)
