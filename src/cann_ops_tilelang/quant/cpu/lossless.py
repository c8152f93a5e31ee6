"""The kernel of `per_block_cast_lossless`. A task is one row of output blocks, up to `TILE_BLOCKS` of them."""

from typing import NamedTuple

import tilelang.cpu.language as T
import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.quant.cpu import elements, matrix, scales
from cann_ops_tilelang.quant.cpu.variants import TILE_BLOCKS, Encoding
from cann_ops_tilelang.quant.formats import E2M1, E4M3

_HEADROOM = 6  # 6 * 2^6 is the largest such product in e4m3
_DEPTH = 5  # 0.5 * 2^-5 is its smallest normal number
_NOT_EXPONENT = ~elements.EXPONENT
_PREFETCH_COLUMNS = 8192


class _Input(NamedTuple):
    encoding: Encoding
    data: V.Buffer
    sf: V.Buffer
    block_rows: V.Expr
    rows: V.Expr
    columns: V.Expr


def widen_losslessly(source: Encoding, target: Encoding) -> V.PrimFunc:
    """Where a value would change, `fault` receives its row and column as one index into the matrix."""
    rows, columns = V.sizes("rows", "columns")
    ratio = target.width // source.width
    magnitudes = torch.tensor(elements.lowest_values(E2M1), device="cpu")
    e4m3_codes = magnitudes.to(E4M3.float_dtype).view(torch.uint8).tolist()

    @T.prim_func
    def widen_losslessly(
        task: T.int64,
        x: matrix.declare("x", source),
        x_sf: scales.declare("x_sf", source),
        data: T.Tensor((rows, columns), "uint8"),
        sf: scales.declare("sf", target),
        fault: T.Tensor((1,), "int64"),
        x_block_rows: T.int64,
        block_rows: T.int64,
        stream: T.int64,
    ) -> None:
        with T.Kernel(1):
            given = _Input(source, x, x_sf, x_block_rows, rows, columns)
            x_blocks = V.keep(V.ceil_div(columns, source.width))
            blocks = V.keep(V.ceil_div(columns, target.width))
            i = V.keep(V.div(task, V.ceil_div(blocks, TILE_BLOCKS)))
            first = V.keep(V.mod(task, V.ceil_div(blocks, TILE_BLOCKS)) * TILE_BLOCKS)
            across = V.keep(T.min(TILE_BLOCKS, blocks - first))
            x_across = V.keep(T.min(across * ratio, x_blocks - first * ratio))
            top, bottom = V.keep(i * block_rows), V.keep(T.min((i + 1) * block_rows, rows))
            x_top, x_bottom = V.keep(V.div(top, x_block_rows)), V.keep(V.ceil_div(bottom, x_block_rows))

            # The extremes of the input scales under each output block show whether its elements need a closer look.
            highest = T.alloc_local((TILE_BLOCKS,), "int32")
            lowest = T.alloc_local((TILE_BLOCKS,), "int32")
            strays = T.alloc_local((1,), "int32")
            strays[0] = 0
            for j in T.serial(across):
                highest[j] = 0
                lowest[j] = elements.EXPONENT
            for x_i in T.serial(x_top, x_bottom):
                for start, count in V.spans(x_across, ratio):
                    j = V.keep(V.div(start, ratio))
                    for k in T.unroll(count) if isinstance(count, int) and count <= 8 else T.serial(count):
                        scale = scales.read(x_sf, source, x_i, V.keep(first * ratio + start + k))
                        highest[j] = T.max(highest[j], scale & elements.EXPONENT)
                        lowest[j] = T.min(lowest[j], scale & elements.EXPONENT)
                        strays[0] = strays[0] | scale

            out_scales = T.alloc_local((TILE_BLOCKS,), "int32")
            for j in T.serial(across):
                out_scales[j] = T.max(highest[j] - (_HEADROOM << 23), 0)
                is_special = highest[j] == elements.EXPONENT or (strays[0] & _NOT_EXPONENT) != 0
                if is_special or _is_out_of_reach(lowest[j], out_scales[j]):
                    for x_i in T.serial(x_top, x_bottom):
                        for x_j in T.serial(
                            V.keep((first + j) * ratio), V.keep(T.min((first + j + 1) * ratio, x_blocks))
                        ):
                            _inspect(given, x_i, x_j, out_scales[j], fault)
            is_last = bottom == rows if target.width == 1 else first + across == blocks
            scales.write_run(sf, target, i, first, across, out_scales, 0, is_last)

            table = elements.alloc_table(e4m3_codes)
            left = V.keep(first * target.width)
            for row in T.serial(top, bottom):
                x_i = V.keep(V.div(row, x_block_rows))
                for offset, count in V.vectors(V.keep(T.min(across * target.width, columns - left))):
                    V.prefetch(x[row, V.div(left + offset + _PREFETCH_COLUMNS, 2)])
                    nibbles = V.load_narrow_nibbles(x[row, V.div(left + offset, 2)], count)
                    shift_of = _shifts(given, x_i, first * ratio, out_scales, ratio)
                    shift = scales.spread_halves(shift_of, source.width, offset, x_across)
                    unscaled = V.lookup(table[0], nibbles)
                    magnitude = V.if_equal(unscaled, V.halves(0), unscaled, unscaled + shift)
                    sign = (nibbles << V.halves(4)) & V.halves(0x80)
                    V.store(data[row, left + offset], magnitude | sign, count, stream)

    return widen_losslessly


def _shifts(given: _Input, x_i: V.Expr, first: V.Expr, out_scales: V.Buffer, ratio: int) -> V.Expr:
    """Return, for each input block, what its change of scale adds to an e4m3 code."""

    def shift_of(j: V.Expr) -> V.Expr:
        change = scales.read(given.sf, given.encoding, x_i, V.keep(first + j)) - out_scales[V.div(j, ratio)]
        return change >> (23 - E4M3.mantissa)

    return shift_of


def _is_out_of_reach(scale: V.Expr, out_scale: V.Expr) -> V.Expr:
    return T.Or(T.min(out_scale, scale) == 0, scale < out_scale - (_DEPTH << 23))


@T.macro
def _inspect(given: _Input, x_i: V.Expr, x_j: V.Expr, out_scale: V.Expr, fault: V.Buffer) -> None:
    """Report an element of one input block that would change."""
    scale = scales.read(given.sf, given.encoding, x_i, x_j)
    top, left = V.keep(x_i * given.block_rows), V.keep(x_j * given.encoding.width)
    if (scale & elements.EXPONENT) == elements.EXPONENT:
        fault[0] = top * given.columns + left
    elif (scale & _NOT_EXPONENT) != 0 or _is_out_of_reach(scale, out_scale):
        for row in T.serial(top, V.keep(T.min(top + given.block_rows, given.rows))):
            for column in T.serial(left, V.keep(T.min(left + given.encoding.width, given.columns))):
                byte = T.cast(given.data[row, V.div(column, 2)], "int32")
                if (byte >> T.cast(4 * V.mod(column, 2), "int32")) & 7 != 0:
                    fault[0] = row * given.columns + column
