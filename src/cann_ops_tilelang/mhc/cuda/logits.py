"""The projection of a bf16 residual onto a few logits, on tensor cores. It reads the residual once.

Each fp32 weight is cut into three bf16 pieces that add up to it, so every product is exact.
"""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.cuda.tensor_cores import PIECES, QUAD, WORDS, cut
from cann_ops_tilelang.runtime import Call

PACK = 8
_HIGH_HALF = 0xFFFF0000

_SLICE_COLUMNS, _MOST_SLICES = 1024, 32
_TILES = 2  # of 16 tokens for each warp, which share the work of cutting the weights
_DEPTH = 2  # packs of a row for each lane in a turn: a quad then reads a whole cache line
_WARPS = 4
_LEAST_BLOCKS = 2


def forward(call: Call, *, x: Tensor, fn: Tensor, out_mul: Tensor, sqrsum: Tensor) -> None:
    """The slices depend on the width alone, so a token's sums have the same bits in any batch."""
    (tokens, width), logits = x.shape, len(fn)
    slices = min(-(-width // _SLICE_COLUMNS), _MOST_SLICES)
    partials = call.empty((slices, tokens, logits + 1), torch.float32)
    project_slices(width, logits, slices)(x, fn, partials)
    add_slices(logits, slices)(partials, out_mul, sqrsum)


@T.macro
def _fetch(packs: C.Buffer, matrix: C.Buffer, top: C.Expr, turn: C.Expr, is_ragged: bool) -> None:
    """Load this lane's packs of every eighth row. Rows beyond the end repeat the last, and columns there are zero."""
    rows = int(packs.shape[0]) // (_DEPTH * PACK)
    if is_ragged:
        T.clear(packs)
    for step in T.unroll(_DEPTH):
        pack = C.keep((turn * _DEPTH + step) * QUAD + C.thread() % QUAD)
        if pack < matrix.shape[1] // PACK if is_ragged else True:
            for row in T.unroll(rows):
                place = C.keep(T.min(top + 8 * row + C.thread() % C.WARP // QUAD, matrix.shape[0] - 1))
                C.move(packs[(step * rows + row) * PACK], matrix[place, pack * PACK], PACK)


@cuda.kernel
def project_slices(width: int, logits: int, slices: int) -> C.PrimFunc:
    """A warp multiplies its tokens by the weights over one slice of the columns, with the logits in groups of eight.

    The slices take the columns in turns, so that blocks which run together read neighbouring memory. Any order of the
    columns gives the product, so packs go to the tensor cores as they are loaded. In `partials` a token's sum of
    squares follows its logits.
    """
    (tokens,) = C.sizes("tokens")
    groups, rows, span = -(-logits // 8), 2 * _TILES, slices * _DEPTH * QUAD * PACK
    turns, is_ragged = -(-width // span), width % span > 0
    # Tensor cores truncate each sum, so the two small pieces have sums of their own, from this one on.
    small = _TILES * groups * 4

    @T.macro
    def multiply(sums: C.Buffer, tiles: C.Buffer, weights: C.Buffer) -> None:
        pieces = T.alloc_local((groups * PIECES * WORDS,), "uint32")
        for step in T.unroll(_DEPTH):
            for group in T.unroll(groups):
                cut(pieces, group * PIECES * WORDS, weights, (step * groups + group) * PACK)
            for half in T.unroll(2):
                for piece in T.unroll(PIECES):
                    for tile in T.unroll(_TILES):
                        for group in T.unroll(groups):
                            C.multiply_tiles(
                                sums[T.min(piece, 1) * small + (tile * groups + group) * 4],
                                tiles[(step * _TILES + tile) * 8 + 4 * half],
                                pieces[(group * PIECES + piece) * WORDS + 2 * half],
                            )

    @T.macro
    def store(partials: C.Buffer, own: C.Expr, top: C.Expr, sums: C.Buffer, squares: C.Buffer) -> None:
        for row in T.unroll(rows):
            for step in T.unroll(2):
                squares[row] += T.shfl_xor(squares[row], 1 << step)
            token = top + 8 * row + C.thread() % C.WARP // QUAD
            if token < tokens:
                if C.thread() % QUAD == 0:
                    partials[own, token, logits] = squares[row]
                for group in T.unroll(groups):
                    for i in T.unroll(2):
                        j, k = 8 * group + C.thread() % QUAD * 2 + i, (row // 2 * groups + group) * 4 + row % 2 * 2 + i
                        if j < logits:
                            partials[own, token, j] = sums[k] + sums[small + k]

    @T.prim_func
    def project_slices(
        x: T.Tensor((tokens, width), "bfloat16"),
        fn: T.Tensor((logits, width), "float32"),
        partials: T.Tensor((slices, tokens, logits + 1), "float32"),
    ) -> None:
        with T.Kernel(C.blocks(tokens, _WARPS * _TILES * 16) * slices, threads=_WARPS * C.WARP) as block:
            T.annotate_min_blocks_per_sm(_LEAST_BLOCKS)
            own = C.keep(block % slices)
            top = C.keep((C.wide(block // slices) * _WARPS + C.thread() // C.WARP) * (_TILES * 16))
            packs, weights = T.alloc_local((_DEPTH * rows * PACK,), "bfloat16"), C.floats(_DEPTH * groups * PACK)
            words, tiles = C.words(packs), T.alloc_local((_DEPTH * rows * WORDS,), "uint32")
            sums, squares = C.floats(2 * small), C.floats(rows)
            if top < tokens:
                T.clear(sums)
                T.clear(squares)
                _fetch(packs, x, top, own, is_ragged)
                for turn in T.serial(turns):
                    # A tile's words come from two rows by turns. Moving them frees `packs` for the next turn's loads.
                    for word in T.unroll(tiles.shape[0]):
                        tiles[word] = words[word // 8 * 8 + word % 2 * WORDS + word % 8 // 2]
                    _fetch(weights, fn, 0, turn * slices + own, is_ragged)
                    if turn + 1 < turns:
                        _fetch(packs, x, top, (turn + 1) * slices + own, is_ragged)
                    multiply(sums, tiles, weights)
                    for word in T.unroll(tiles.shape[0]):
                        low, high = C.from_bits(tiles[word] << 16), C.from_bits(tiles[word] & T.uint32(_HIGH_HALF))
                        row = word // 8 % _TILES * 2 + word % 2
                        squares[row] = C.fma(high, high, C.fma(low, low, squares[row]))
                store(partials, own, top, sums, squares)

    return project_slices


@cuda.kernel
def add_slices(logits: int, slices: int) -> C.PrimFunc:
    """A thread adds the slices of one sum, in their order."""
    (tokens,) = C.sizes("tokens")

    @T.prim_func
    def add_slices(
        partials: T.Tensor((slices, tokens, logits + 1), "float32"),
        out_mul: T.Tensor((tokens, logits), "float32"),
        sqrsum: T.Tensor((tokens,), "float32"),
    ) -> None:
        with T.Kernel(C.blocks(tokens * (logits + 1)), threads=C.THREADS) as block:
            t, j, total = C.item(block) // (logits + 1), C.item(block) % (logits + 1), C.floats(1)
            if t < tokens:
                total[0] = 0
                for own in T.unroll(slices):
                    total[0] += partials[own, t, j]
                if j < logits:
                    out_mul[t, j] = total[0]
                else:
                    sqrsum[t] = total[0]

    return add_slices
