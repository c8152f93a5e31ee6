"""The kernels. The forward for few rows and for many, and the gradient of its input, differ only in their tiles."""

from functools import partial

import torch

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import weights
from cann_ops_tilelang.codec.ascend.windows import declare_rows
from cann_ops_tilelang.codec.weight_format import WeightFormat
from cann_ops_tilelang.linear import row_tiles
from cann_ops_tilelang.linear.ascend import tiles
from cann_ops_tilelang.linear.ascend.tiles import Operand, Place, Tiling


@T.macro
def _load_bias(bias_ub: A.Buffer, has_bias: A.Expr) -> A.Pair:
    is_there = S.vcmps(S.vdup(has_bias, "int32"), 0, op="gt")
    return A.padded(A.load(bias_ub[0]), A.both(is_there))


@ascend.kernel
def tile_product(
    weight_format: WeightFormat, has_tensor_scale: bool, tiling: Tiling, bias_dtype: torch.dtype, is_transposed: bool
) -> A.PrimFunc:
    """A task is one window of `x` and a tile's columns of `y`. If `is_transposed`, it sums over a weight's rows."""
    element, is_decoded = A.element(tiling.dtype), weight_format.codes != tiling.dtype

    @T.prim_func
    def tile_product(
        x: declare_rows("x", element),
        y: declare_rows("y", element),
        codes: declare_rows("codes", A.element(weight_format.item)),
        scales: declare_rows("scales", weight_format.scale_storage),
        tensor_scale: T.Tensor((T.dynamic("factors"),), "float32"),
        bias: declare_rows("bias", A.element(bias_dtype)),
        parts: T.int32,
        part_rows: T.int32,
        has_bias: T.int32,
        height: T.int32,
        width: T.int32,
        tasks: T.int32,
        cores: T.int32,
    ) -> None:
        layout = row_tiles.parameters()
        stack = weights.Stack(weight_format, codes, scales, tensor_scale, parts, part_rows, height, width)
        with T.MixedKernel(cores) as (core, vector_core):
            buffers = tiles.allocate(tiling, False, is_transposed, tiling.dtype)
            if is_decoded:
                decoder = weights.allocate(
                    stack, tiling.shape(tiling.columns, is_transposed), element, has_tensor_scale
                )
            bias_ub = T.alloc_shared((A.STEP,), A.element(bias_dtype))
            across = T.ceildiv(y.shape[1], tiling.columns)
            task, first, limit = T.alloc_var("int32", core), T.alloc_var("int32"), T.alloc_var("int32", 0)
            cursor, length = T.alloc_var("int32", 0), T.alloc_var("int32")
            # One loop, whose scalars are variables: with nested ones or formulas, scheduling takes thrice as long.
            while task < tasks or cursor < limit:
                T.assume_no_conflict(y)
                with T.Task():
                    if cursor >= limit:
                        first = T.truncmod(task, across) * tiling.columns
                        cursor = T.truncdiv(task, across) * layout.window
                        limit = T.min(cursor + layout.window, layout.rows)
                        task += cores
                    tile = row_tiles.next_tile(layout, cursor, limit, tiling.rows)
                    length = T.Select(tile.is_gap or tile.rows == 0, 0, x.shape[1])
                left = Operand(partial(tiles.copy_in, x, tile.top, tile.rows), 0, False)
                if is_decoded:
                    fill = partial(weights.fill, decoder, vector_core, tile.expert)
                else:
                    fill = partial(tiles.copy_in, codes, tile.expert * height, height)
                tiles.multiply(buffers, left, Operand(fill, first, is_transposed), tile.rows, length)
                place = Place(y, tile.top, tile.rows, first)
                if is_transposed:
                    tiles.store(buffers, vector_core, place, length)
                else:
                    count = T.Select(has_bias == 0 or length == 0, 0, place.columns(tiling))
                    T.copy(bias[tile.expert, first : first + count], bias_ub[:count])
                    tiles.store(buffers, vector_core, place, length, partial(_load_bias, bias_ub, has_bias))

    return tile_product


@ascend.kernel
def outer_products(tiling: Tiling, out_dtype: torch.dtype) -> A.PrimFunc:
    """A task is one tile of one expert's gradient, and sums over all of that expert's rows."""
    element = A.element(tiling.dtype)

    @T.prim_func
    def outer_products(
        grad_y: declare_rows("grad_y", element),
        x: declare_rows("x", element),
        grad_weight: declare_rows("grad_weight", A.element(out_dtype)),
        tasks: T.int32,
        cores: T.int32,
    ) -> None:
        layout = row_tiles.parameters()
        with T.MixedKernel(cores) as (core, vector_core):
            buffers, height = tiles.allocate(tiling, True, True, out_dtype), grad_y.shape[1]
            down, across = T.ceildiv(height, tiling.rows), T.ceildiv(x.shape[1], tiling.columns)
            for turn in T.serial(T.ceildiv(tasks - core, cores)):
                T.assume_no_conflict(grad_weight)
                band = A.computed_once(T.truncdiv(turn * cores + core, across))
                first = A.computed_once(T.truncmod(turn * cores + core, across) * tiling.columns)
                expert = A.computed_once(T.truncdiv(band, down))
                top = A.computed_once((band - expert * down) * tiling.rows)
                start, end = map(A.computed_once, row_tiles.span_of(layout, expert))
                left = Operand(partial(tiles.copy_in, grad_y, start, end - start), top, True)
                right = Operand(partial(tiles.copy_in, x, start, end - start), first, True)
                tiles.multiply(buffers, left, right, height - top, end - start)
                place = Place(grad_weight, expert * height + top, height - top, first)
                tiles.store(buffers, vector_core, place, end - start)

    return outer_products
