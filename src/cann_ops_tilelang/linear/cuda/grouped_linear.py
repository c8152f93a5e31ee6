"""The launchers of the grouped product. Without `experts`, they take one weight."""

import torch
from torch import Tensor

from cann_ops_tilelang.codec.weight_format import WeightFormat
from cann_ops_tilelang.linear import row_tiles
from cann_ops_tilelang.linear.cuda import few_rows, many_rows, operands, tiles
from cann_ops_tilelang.linear.weight import Experts, Weight
from cann_ops_tilelang.runtime import Call

# Up to here the tiles of many rows would leave most SMs idle. A second window finds the weights in the L2 cache.
_FEW_ROWS = 2 * few_rows.SIDE


def forward(call: Call, *, x: Tensor, weight: Weight, bias: Tensor | None, experts: Experts | None, y: Tensor) -> None:
    rows, bias_dtype = y.numel() // weight.height, (x if bias is None else bias).dtype
    if rows == 0:
        return
    row_tiles.require_sides(call, rows, weight.shape)
    if row_tiles.are_few(experts, rows, _FEW_ROWS):
        reading = operands.reading_for(x.dtype, weight.format, weight.width, weight.width, few_rows.RUN)
        kernel, side = few_rows.stream_weights(weight.format, reading, bias_dtype), few_rows.SIDE
    else:
        reading = tiles.reading_for(x.dtype, weight.format, weight.width, weight.width)
        kernel, side = many_rows.tile_product(weight.format, reading, bias_dtype, False), tiles.SIDE
    layout = row_tiles.arguments(call, experts, rows, side)
    kernel(x.reshape(-1), y.view(-1), *layout, *operands.stack_arguments(call, weight, bias, bias_dtype))


def backward(call: Call, *, grad_y: Tensor, weight: Weight, experts: Experts | None, grad_x: Tensor) -> None:
    if rows := grad_x.numel() // weight.width:
        row_tiles.require_sides(call, rows, weight.shape)
        reading = tiles.reading_for(grad_y.dtype, weight.format, weight.width, weight.height)
        many_rows.tile_product(weight.format, reading, torch.float32, True)(
            grad_y.reshape(-1),
            grad_x.view(-1),
            *row_tiles.arguments(call, experts, rows, tiles.SIDE),
            *operands.stack_arguments(call, weight, None, torch.float32),
        )


def weight_backward(call: Call, *, grad_y: Tensor, x: Tensor, experts: Experts, grad_weight: Tensor) -> None:
    _, height, width = grad_weight.shape
    row_tiles.require_sides(call, len(x), grad_weight.shape)
    many_rows.outer_products(tiles.reading_for(x.dtype, WeightFormat(x.dtype), width, height), grad_weight.dtype)(
        grad_y.reshape(-1),
        x.reshape(-1),
        grad_weight.view(-1),
        height,
        width,
        *row_tiles.arguments(call, experts, len(x), tiles.SIDE),
    )
