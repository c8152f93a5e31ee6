"""The kernel of `per_block_cast_lossless`. A task is one row of output blocks, up to `TILE_BLOCKS` of them."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import elements, launching, matrix, scales
from cann_ops_tilelang.codec.cpu.variants import TILE_BLOCKS, Encoding
from cann_ops_tilelang.codec.formats import E2M1, E4M3
from cann_ops_tilelang.codec.quantized import Quantized, Target
from cann_ops_tilelang.runtime import Call

_HEADROOM = 6  # 6 * 2^6 is the largest such product in e4m3
_DEPTH = 5  # 0.5 * 2^-5 is its smallest normal number
_NOT_EXPONENT = ~elements.EXPONENT
_PREFETCH_COLUMNS = 8192
_PIECE_BLOCKS = 512


class _Input(NamedTuple):
    encoding: Encoding
    data: V.Buffer
    sf: V.Buffer
    block_rows: V.Expr
    rows: V.Expr
    columns: V.Expr


class _Piece(NamedTuple):
    """The rows from `top` to `bottom` of `count` columns of input blocks, from the `first` on."""

    top: V.Expr
    bottom: V.Expr
    first: V.Expr
    count: V.Expr


def forward(call: Call, *, source: Quantized, target: Target) -> None:
    (rows, columns), data, sf = target.shape, target.data, target.sf
    assert data is not None
    assert sf is not None
    (x_rows, x_width), (block_rows, width) = source.block, target.block
    width = min(width, max(-(-columns // x_width) * x_width, 2 * x_width))  # a block may be far wider than the matrix
    kernel = widen_losslessly(
        Encoding(source.format, x_width, source.sf.dtype), Encoding(target.format, width, sf.dtype)
    )
    tasks = -(-rows // block_rows) * -(-columns // (width * TILE_BLOCKS))
    faults = call.empty((tasks,), torch.int64)
    inputs = launching.with_adjacent_columns(source.data), launching.readable_scales(source.sf, source.block)
    heights = min(x_rows, rows), min(block_rows, rows)
    with launching.writable_scales(sf) as written:
        kernel(tasks, 2 * data.nbytes, *inputs, data, written, faults, *heights, cpu.should_stream(data, columns))
    cpu.check_report(partial(_require_no_fault, columns), faults)


def _require_no_fault(columns: int, faults: Tensor) -> None:
    if (index := int(faults.max())) >= 0:
        raise ValueError(
            f"x cannot be cast losslessly: the value at {divmod(index, columns)} would change. Scales must be finite "
            "powers of two (round_sf=True); under one output block, those of non-zero blocks must be within a factor "
            "of 2^11 of the largest, which must be above 2^-121"
        )


@cpu.kernel
def widen_losslessly(source: Encoding, target: Encoding) -> V.PrimFunc:
    """A task's entry of `faults` is the index in the matrix of a value that would change, or else -1."""
    rows, columns, tasks = V.sizes("rows", "columns", "tasks")
    ratio = target.width // source.width
    # A group is input blocks under one output block, and a piece is whole groups.
    group = max(size for size in range(1, _PIECE_BLOCKS + 1) if ratio % size == 0)
    longest = _PIECE_BLOCKS // group * group
    e4m3_codes = (
        torch.tensor(elements.nibble_values(E2M1), device="cpu").to(E4M3.float_dtype).view(torch.uint8).tolist()
    )

    @T.prim_func
    def widen_losslessly(
        task: T.int64,
        x: matrix.declare("x", source),
        x_sf: scales.declare("x_sf", source),
        data: T.Tensor((rows, columns), "uint8"),
        sf: scales.declare("sf", target),
        faults: T.Tensor((tasks,), "int64"),
        x_block_rows: T.int64,
        block_rows: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            given = _Input(source, x, x_sf, x_block_rows, rows, columns)
            blocks = V.keep(V.ceil_div(columns, target.width))
            i = V.keep(V.div(task, V.ceil_div(blocks, TILE_BLOCKS)))
            first = V.keep(V.mod(task, V.ceil_div(blocks, TILE_BLOCKS)) * TILE_BLOCKS)
            across = V.keep(T.min(TILE_BLOCKS, blocks - first))
            x_across = V.keep(T.min(across * ratio, V.ceil_div(columns, source.width) - first * ratio))
            top, bottom = V.keep(i * block_rows), V.keep(T.min((i + 1) * block_rows, rows))

            out_scales = T.alloc_local((TILE_BLOCKS,), "int32")
            for j in T.serial(across):
                out_scales[j] = _HEADROOM << 23
            for start, count in V.pieces(x_across, longest):
                peaks = _highest_scales(given, _Piece(top, bottom, first * ratio + start, count))
                for k in T.serial(count, V.keep(V.ceil_div(count, group) * group)):
                    peaks[k] = 0
                for g, k in T.grid(V.keep(V.ceil_div(count, group)), group):
                    j = V.keep(V.div(V.div(start, group) + g, ratio // group))
                    out_scales[j] = T.max(out_scales[j], peaks[g * group + k])
            for j in T.serial(across):
                out_scales[j] -= _HEADROOM << 23
            is_last = bottom == rows if target.width == 1 else first + across == blocks
            scales.write_run(sf, target, i, first, across, out_scales, 0, is_last)

            fault = T.alloc_local((1,), "int64")
            fault[0] = T.int64(-1)
            table, above = elements.alloc_table(e4m3_codes, "int8"), T.alloc_local((_PIECE_BLOCKS,), "int32")
            for start, count in V.pieces(x_across, longest):
                for g, k in T.grid(V.keep(V.ceil_div(count, group)), group):
                    above[g * group + k] = out_scales[V.keep(V.div(V.div(start, group) + g, ratio // group))]
                _widen(
                    given, _Piece(top, bottom, first * ratio + start, count), above, table, data, fault, bypasses_cache
                )
            faults[task] = fault[0]

    return widen_losslessly


def _block_rows(given: _Input, piece: _Piece) -> V.Expr:
    return T.serial(V.keep(V.div(piece.top, given.block_rows)), V.keep(V.ceil_div(piece.bottom, given.block_rows)))


@T.macro
def _highest_scales(given: _Input, piece: _Piece) -> V.Buffer:
    """Return the largest exponent field in each column of input blocks."""
    run, peaks = T.alloc_local((_PIECE_BLOCKS,), "int32"), T.alloc_local((_PIECE_BLOCKS,), "int32")
    for x_i in _block_rows(given, piece):
        scales.read_run(given.sf, given.encoding, x_i, piece.first, piece.count, run)
        is_first = x_i * given.block_rows == piece.top
        for k in T.serial(piece.count):
            peaks[k] = T.max(T.if_then_else(is_first, 0, peaks[k]), run[k] & elements.EXPONENT)
    return peaks


@T.macro
def _widen(
    given: _Input,
    piece: _Piece,
    above: V.Buffer,
    table: V.Buffer,
    data: V.Buffer,
    fault: V.Buffer,
    bypasses_cache: V.Expr,
) -> None:
    """`above` has the output scale over each column of input blocks, and `table` the e4m3 code of each nibble."""
    width, lanes = given.encoding.width, V.lanes()
    left = V.keep(piece.first * width)
    shifts = T.alloc_local((_PIECE_BLOCKS + 1,), "int32")  # the last pair may reach past the piece
    doubts = T.alloc_local((1,), V.INTS)
    for x_i in _block_rows(given, piece):
        scales.read_run(given.sf, given.encoding, x_i, piece.first, piece.count, shifts)
        doubts[0] = V.splat(0)
        for vector in T.serial(V.keep(V.ceil_div(piece.count, lanes))):
            scale, out_scale = V.load(shifts[vector * lanes], lanes), V.load(above[vector * lanes], lanes)
            doubt = V.if_less(V.lane_indices(), piece.count - vector * lanes, _doubt(scale, out_scale), 0)
            doubts[0] = doubts[0] | doubt
            V.store(shifts[vector * lanes], (scale - out_scale) >> (23 - E4M3.mantissa), lanes)  # added to a code
        if V.has_bits(doubts[0]):
            for k in T.serial(piece.count):
                _inspect(given, x_i, V.keep(piece.first + k), above[k], fault)

        for row in T.serial(V.keep(x_i * given.block_rows), V.keep(T.min((x_i + 1) * given.block_rows, piece.bottom))):
            for offset, count in V.spans(V.keep(T.min(piece.count * width, given.columns - left)), 2 * lanes):
                V.prefetch(given.data[row, V.div(left + offset + _PREFETCH_COLUMNS, 2)])
                nibbles = V.load_nibble_pair(given.data[row, V.div(left + offset, 2)], count)
                if width % (2 * lanes) == 0:
                    shift = V.octets(shifts[V.div(offset, width)])
                else:
                    shift = V.pack(*scales.spread_pair(shifts, 0, width, offset, piece.count))
                unscaled, zero = V.lookup(table[0], nibbles), V.octets(0)
                codes = unscaled + V.if_equal(unscaled + unscaled, zero, zero, shift)
                V.store(data[row, left + offset], codes, count, bypasses_cache)


def _doubt(scale: V.Expr, out_scale: V.Expr) -> V.Expr:
    """Return zero in the lanes of the blocks that `_inspect` would pass without a look at their elements."""
    least = V.if_equal(out_scale, 0, elements.EXPONENT, V.maximum(out_scale - (_DEPTH << 23), 1))
    return V.if_less(scale, least, 1, V.if_less(scale, elements.EXPONENT, scale & _NOT_EXPONENT, 1))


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
