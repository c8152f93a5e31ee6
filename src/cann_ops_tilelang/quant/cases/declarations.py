"""The warm-ups and limits that the casts' entries declare."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from cann_ops_tilelang.codec.ascend.tiling import LARGEST_BLOCK_SIDE, LONGEST_WHOLE_ROW, SPAN
from cann_ops_tilelang.codec.limits import BLOCK_WIDTH
from cann_ops_tilelang.evaluation.case import FEW_TOKENS, Bound, Model, Parameters
from cann_ops_tilelang.quant.ascend.per_block_cast_lossless import HEIGHTS, WIDTHS
from cann_ops_tilelang.runtime.call import BACKENDS

Block = tuple[int, int]
Blocks = Callable[[int, int], Parameters]
"""Gives an operator's parameters for blocks of a height and a width."""


def warmup(name: str, model: Model) -> Iterator[Parameters]:
    """Yield an operator's calls for each of the model's casts in which it takes part."""
    for cast, width, dtype in itertools.product(model.casts, model.widths, model.dtypes):
        if (options := cast.get(name)) is None:
            continue
        formats = options.get("fmt", "e2m1"), options.get("source", "")[:4]  # the lossless and NVFP4 casts name none
        if width % 2 and not {"e2m1", "e1m2"}.isdisjoint(formats):
            raise ValueError(f"{name} needs an even width for 4-bit codes, got {width}")
        # Column-major scales differ from row-major ones only from the second row of blocks on.
        two_rows = [options[key][0] + 1 for key in ("block", "x_block") if key in options]
        for tokens in (*FEW_TOKENS, *two_rows):
            yield {"shape": (tokens, width), "dtype": dtype, **options}


def _block(parameters: Parameters) -> Block:
    return parameters.get("block") or (parameters.get("height", 1), parameters.get("group", 1))


def _pair_block(parameters: Parameters) -> Block:
    return parameters.get("x_block") or (1, parameters.get("x_group", 128))


def width_limits(blocks: Blocks, edges_on: tuple[str, ...] = ("cpu", "cuda"), **others: Any) -> list[Bound]:
    """Return the limit that every back end has. Ascend's casts have a lower one too, so no call at this one's edge."""

    def on(backend: str) -> Bound:
        most = BLOCK_WIDTH.on(backend)

        def refuses(shape: Block, **given: Any) -> bool:
            return any(most < width < shape[1] for _, width in (_block(given), _pair_block(given)))

        last, first = ({"shape": (1, most + 64), **blocks(1, width), **others} for width in (most, most + 32))
        text = f"a block width of at most {most}, unless the block spans its row"
        return Bound(backend, text, refuses, (last, first) if backend in edges_on else None)

    return list(map(on, BACKENDS))


def cast_limits(blocks: Blocks, has_height: bool, writes_codes: bool = True) -> list[Bound]:
    """Return the limits of a cast from values, whose blocks may be wider than one column."""

    def edge(last: Block, first: Block) -> tuple[Parameters, Parameters]:
        others = {"shape": (3, 1100), "fmt": "e4m3"}
        return {**others, **blocks(*last)}, {**others, **blocks(*first)}

    side = LARGEST_BLOCK_SIDE
    limits = [
        *width_limits(blocks, fmt="e4m3"),
        Bound(
            "ascend",
            f"a block width of 1, of a multiple of {SPAN} up to {side}, or of a whole row of up to {LONGEST_WHOLE_ROW}",
            _is_untiled,
            edge((1, side), (1, side + SPAN)),
        ),
    ]
    if has_height:
        limits.append(height_limit(edge((side, SPAN), (side + 1, SPAN))))
    if writes_codes:
        limits.append(Bound("cuda", "4-bit codes in blocks that are 1 or an even number wide, or a row", _splits_bytes))
    return limits


def height_limit(edge: tuple[Parameters, Parameters]) -> Bound:
    """Return Ascend's limit on the height of a cast's blocks."""
    text = f"a block height of at most {LARGEST_BLOCK_SIDE}"
    return Bound("ascend", text, lambda **given: _block(given)[0] > LARGEST_BLOCK_SIDE, edge)


def _is_untiled(shape: Block, **given: Any) -> bool:
    width = _block(given)[1]
    if width >= shape[1]:
        return shape[1] > LONGEST_WHOLE_ROW
    return width > 1 and (width % SPAN != 0 or width > LARGEST_BLOCK_SIDE)


def _splits_bytes(shape: Block, fmt: str, source: str = "", **given: Any) -> bool:
    width = _block(given)[1]
    return 1 < width < shape[1] and width % 2 == 1 and "e2m1" in (fmt, source[:4])


def _is_odd_pair(source: str = "", **given: Any) -> bool:
    height, width = _pair_block(given)
    return bool(source) and (height.bit_count() > 1 or width % SPAN != 0)


PAIR_LIMIT = Bound(
    "ascend", f"a pair whose blocks have a power of two of rows and a multiple of {SPAN} columns", _is_odd_pair
)

LOSSLESS_LIMITS = [
    *width_limits(lambda height, width: {"block": (height, width)}),
    Bound(
        "ascend",
        f"block widths among {WIDTHS}, and block heights of 1 in the input and among {HEIGHTS} in the output",
        lambda block, x_block=(1, 32), **_: (
            not (x_block[0] == 1 and block[0] in HEIGHTS and {block[1], x_block[1]} <= {*WIDTHS})
        ),
        ({"shape": (3, 640), "block": (128, 256)}, {"shape": (3, 640), "block": (128, 512)}),
    ),
    Bound("cuda", "input blocks of an even width", lambda x_block=(1, 32), **_: x_block[1] % 2 == 1),
]
