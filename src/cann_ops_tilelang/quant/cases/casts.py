"""The cases of the block, token and channel casts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cann_ops_tilelang.codec.ascend.tiling import LARGEST_BLOCK_SIDE
from cann_ops_tilelang.evaluation.case import Arguments, Operator, Parameters, everywhere, smoke, within_limits
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.quant.cases import arguments, declarations, formulas
from cann_ops_tilelang.quant.cast_back import cast_back, per_token_cast_back
from cann_ops_tilelang.quant.per_block_cast import (
    per_block_cast,
    per_block_cast_with_precomputed_sf,
    per_block_cast_with_sf_only,
)
from cann_ops_tilelang.quant.per_block_cast_lossless import per_block_cast_lossless
from cann_ops_tilelang.quant.per_channel_cast import per_channel_cast
from cann_ops_tilelang.quant.per_token_cast import (
    per_token_cast,
    per_token_cast_with_precomputed_sf,
    per_token_cast_with_sf_only,
)
from cann_ops_tilelang.quant.per_token_cast_and_cast_back import per_token_cast_and_cast_back
from cann_ops_tilelang.runtime.call import BACKENDS


def _operator(function: Callable[..., Any], make: Callable[..., Arguments], **fields: Any) -> Operator:
    """TileKernels has each of these casts, under the same name."""
    name = function.__name__
    return Operator(
        function,
        getattr(reference, name),
        make,
        formula=getattr(formulas, name),
        streaming=True,
        block=arguments.block_of,
        warmup=partial(declarations.warmup, name),
        tile_kernels=name,
        **fields,
    )


def _blocks(height: int, width: int) -> Parameters:
    return {"block": (height, width)}


def _groups(_: int, width: int) -> Parameters:
    return {"group": width}


_MODEL, _LARGE, _DECODE = (2048, 4096), (4096, 7168), (1, 7168)
_SQUARE, _SMALL = (128, 128), (32, 32)

_BLOCK_BASICS = [
    smoke(everywhere(shape=(0, 256), fmt="e4m3", block=_SQUARE)),
    everywhere(shape=(1, 256), fmt="e4m3", block=_SQUARE),
    everywhere(shape=(300, 256), fmt="e4m3", block=_SQUARE, fill="wide"),
    smoke(everywhere(shape=(300, 256), fmt="e4m3", block=_SQUARE, fill="special")),
    everywhere("spaced", shape=(40, 256), fmt="e4m3", block=_SQUARE),
    everywhere("transposed", shape=(40, 256), fmt="e4m3", block=_SQUARE),
    everywhere(shape=(70, 384), fmt="e2m1", block=_SMALL, scales="exact", dtype="fp32", fill="special"),
    within_limits(shape=(200, 577), fmt="e4m3", block=_SQUARE, fill="special"),  # partial blocks on both edges
    within_limits(shape=(37, 102), fmt="e2m1", block=(5, 7), scales="packed-col", dtype="fp16", fill="special"),
    within_limits(shape=(37, 2110), fmt="e4m3", block=(8, 1), scales="packed-col", fill="special"),
]
_BLOCK_CHECKS = [
    *_BLOCK_BASICS,
    everywhere(shape=(129, 7168), fmt="e4m3", block=_SQUARE),  # several tiles to a row
    everywhere(shape=(70, 384), fmt="e2m1", block=_SMALL, scales="exact", dtype="fp32", fill="wide"),
    everywhere(shape=(300, 384), fmt="e4m3", block=_SQUARE, scales="exact-col", fill="wide"),
    everywhere(shape=(300, 384), fmt="e2m1", block=_SQUARE, scales="packed", fill="special"),  # an odd block count
    everywhere(shape=(300, 384), fmt="e2m1", block=_SQUARE, scales="packed-col", fill="wide"),
    everywhere(shape=(150, 256), fmt="e4m3", block=(128, 32), scales="packed-col", dtype="fp32", fill="wide"),
    within_limits(shape=(33, 1001), fmt="e4m3", block=(2**40, 2**40), scales="exact"),  # one scale for the matrix
]
_BLOCK_BENCHMARKS = [
    everywhere(shape=_MODEL, fmt="e4m3", block=_SQUARE),
    everywhere(shape=_LARGE, fmt="e2m1", block=_SMALL),
    everywhere(shape=_DECODE, fmt="e4m3", block=_SQUARE),
]

_TOKEN_BASICS = [
    smoke(everywhere(shape=(0, 576), fmt="e4m3", group=128)),
    everywhere(shape=(1, 576), fmt="e4m3", group=128),
    everywhere(shape=(157, 576), fmt="e4m3", group=128, fill="wide"),
    smoke(everywhere(shape=(157, 576), fmt="e4m3", group=128, fill="special")),
    everywhere("spaced", shape=(9, 576), fmt="e4m3", group=128),
    everywhere("transposed", shape=(9, 576), fmt="e4m3", group=128),
    everywhere(shape=(75, 176), fmt="e2m1", group=16, scales="packed-col", fill="special"),
]
_TOKEN_BENCHMARKS = [
    everywhere(shape=_MODEL, fmt="e4m3", group=128),
    everywhere(shape=_LARGE, fmt="e2m1", group=32, scales="packed-col"),
    everywhere(shape=_DECODE, fmt="e4m3", group=128),
]

OPERATORS = [
    _operator(
        per_block_cast,
        arguments.block_cast,
        limits=declarations.cast_limits(_blocks, has_height=True),
        results=["data", "sf"],
        checks=_BLOCK_CHECKS,
        benchmarks=[
            *_BLOCK_BENCHMARKS,
            everywhere(shape=_LARGE, fmt="e4m3", block=_SQUARE, scales="exact", dtype="fp32"),
        ],
    ),
    _operator(
        per_block_cast_with_sf_only,
        arguments.block_cast,
        limits=declarations.cast_limits(_blocks, has_height=True, writes_codes=False),
        results=["sf"],
        checks=_BLOCK_BASICS,
        benchmarks=_BLOCK_BENCHMARKS,
    ),
    _operator(
        per_block_cast_with_precomputed_sf,
        arguments.block_cast_with_scales,
        limits=declarations.cast_limits(_blocks, has_height=True),
        results=["data"],
        checks=[*_BLOCK_BASICS, within_limits(shape=(70, 704), fmt="e4m3", block=_SQUARE, scales="packed32")],
        benchmarks=_BLOCK_BENCHMARKS,
    ),
    _operator(
        per_block_cast_lossless,
        arguments.lossless,
        limits=declarations.LOSSLESS_LIMITS,
        results=["data", "sf"],
        checks=[
            smoke(everywhere(shape=(0, 256), block=(1, 128))),
            everywhere(shape=(1, 256), block=(1, 128)),
            everywhere(shape=(150, 256), block=_SQUARE, fill="wide"),
            smoke(everywhere(shape=(150, 256), block=_SQUARE, fill="special")),
            everywhere(shape=(70, 576), block=_SMALL, scales="packed-col", x_scales="packed-col", fill="special"),
            everywhere(shape=(33, 7168), block=(1, 128), scales="packed", x_scales="packed", fill="wide"),
            everywhere("spaced", shape=(9, 256), block=(1, 128)),
            everywhere("transposed", shape=(9, 256), block=(1, 128)),
            within_limits(shape=(150, 590), block=_SQUARE, scales="round-col", fill="special"),
            within_limits(
                shape=(37, 4002), block=(4, 9), x_block=(2, 3), scales="packed", x_scales="packed32", fill="special"
            ),
            within_limits(
                shape=(37, 70), block=(8, 1), x_block=(4, 1), scales="packed", x_scales="packed", fill="wide"
            ),
        ],
        benchmarks=[
            everywhere(shape=_MODEL, block=_SQUARE),
            everywhere(shape=_LARGE, block=(1, 128)),
            everywhere(shape=_DECODE, block=(1, 128)),
        ],
    ),
    _operator(
        cast_back,
        arguments.cast_back,
        limits=declarations.width_limits(_blocks, tuple(BACKENDS), fmt="e4m3"),
        results=["values"],
        decodes=True,
        checks=[
            *_BLOCK_CHECKS,
            everywhere(shape=(70, 576), fmt="e4m3", block=(32, 1), scales="packed", fill="special"),
            everywhere(shape=(300, 192), fmt="e2m1", block=(128, 1), scales="exact-col", dtype="fp32", fill="wide"),
            within_limits(shape=(170, 70), fmt="e4m3", block=(32, 1), scales="packed32", fill="wide"),
            within_limits(shape=(70, 704), fmt="e4m3", block=_SQUARE, scales="packed32-col", fill="special"),
        ],
        benchmarks=[*_BLOCK_BENCHMARKS, everywhere(shape=_LARGE, fmt="e4m3", block=(32, 1), scales="packed")],
    ),
    _operator(
        per_token_cast,
        arguments.token_cast,
        limits=[*declarations.cast_limits(_groups, has_height=False), declarations.PAIR_LIMIT],
        results=["data", "sf"],
        checks=[
            *_TOKEN_BASICS,
            everywhere(shape=(19, 16384), fmt="e4m3", group=32, scales="packed-col"),
            everywhere(shape=(75, 576), fmt="e2m1", group=64, scales="exact", dtype="fp32", fill="wide"),
            everywhere(shape=(19, 3072), fmt="e4m3", group=3072, scales="exact", fill="special"),
            everywhere(shape=(75, 576), fmt="e4m3", group=128, stochastic=True, fill="wide"),
            everywhere(shape=(75, 576), fmt="e2m1", group=32, scales="exact", stochastic=True, fill="special"),
            everywhere(shape=(150, 512), fmt="e2m1", group=32, source="e4m3:exact", x_block=_SQUARE, fill="special"),
            everywhere(shape=(75, 576), fmt="e4m3", group=128, source="e2m1:packed-col", x_block=(1, 32), fill="wide"),
            everywhere(shape=(75, 600), fmt="e2m1", group=16, scales="e4m3-col", fill="graded"),
            everywhere(
                shape=(75, 576),
                fmt="e4m3",
                group=32,
                scales="e4m3",
                source="e2m1:e4m3",
                x_block=(1, 16),
                fill="special",
            ),
            within_limits(shape=(37, 202), fmt="e4m3", group=7, source="e2m1:round", x_block=(3, 48), fill="special"),
        ],
        benchmarks=[
            *_TOKEN_BENCHMARKS,
            everywhere(shape=_LARGE, fmt="e4m3", group=128, source="e2m1:packed", x_block=(1, 32)),
        ],
    ),
    _operator(
        per_token_cast_with_sf_only,
        arguments.by_token(arguments.block_cast),
        limits=declarations.cast_limits(_groups, has_height=False, writes_codes=False),
        results=["sf"],
        checks=_TOKEN_BASICS,
        benchmarks=_TOKEN_BENCHMARKS,
    ),
    _operator(
        per_token_cast_with_precomputed_sf,
        arguments.by_token(arguments.block_cast_with_scales),
        limits=declarations.cast_limits(_groups, has_height=False),
        results=["data"],
        checks=[
            *_TOKEN_BASICS,
            everywhere(shape=(75, 576), fmt="e4m3", group=32, scales="exact-col", fill="wide"),
            everywhere(shape=(75, 600), fmt="e2m1", group=16, scales="e4m3", fill="graded"),
        ],
        benchmarks=_TOKEN_BENCHMARKS,
    ),
    _operator(
        per_token_cast_back,
        arguments.by_token(arguments.cast_back, "x_block_size"),
        limits=declarations.width_limits(_groups, tuple(BACKENDS), fmt="e4m3"),
        results=["values"],
        decodes=True,
        checks=[
            *_TOKEN_BASICS[:-1],
            everywhere(shape=(75, 576), fmt="e2m1", group=32, scales="packed-col", dtype="fp32", fill="special"),
            everywhere(shape=(75, 600), fmt="e2m1", group=16, scales="e4m3-col", fill="graded"),
            within_limits(shape=(75, 176), fmt="e2m1", group=16, scales="packed-col", fill="special"),
        ],
        benchmarks=_TOKEN_BENCHMARKS,
    ),
    _operator(
        per_token_cast_and_cast_back,
        arguments.round_trip,
        limits=declarations.cast_limits(_groups, has_height=False, writes_codes=False),
        updates=["x"],
        decodes=True,
        checks=[
            smoke(everywhere(shape=(0, 512), fmt="e4m3", group=128)),
            everywhere(shape=(1, 512), fmt="e4m3", group=128),
            everywhere(shape=(157, 512), fmt="e4m3", group=128, fill="wide"),
            smoke(everywhere(shape=(157, 512), fmt="e4m3", group=128, fill="special")),
            everywhere(shape=(75, 576), fmt="e2m1", group=32, scales="exact", dtype="fp16", fill="wide"),
            everywhere(shape=(75, 576), fmt="e4m3", group=64, scales="exact", dtype="fp32", fill="special"),
            everywhere(shape=(75, 576), fmt="e2m1", group=16, scales="e4m3", fill="graded"),
            within_limits(shape=(37, 101), fmt="e2m1", group=24, fill="special"),
            within_limits(shape=(37, 101), fmt="e4m3", group=1, fill="wide"),
        ],
        benchmarks=[
            everywhere(shape=_MODEL, fmt="e4m3", group=128),
            everywhere(shape=_LARGE, fmt="e2m1", group=32),
            everywhere(shape=_DECODE, fmt="e4m3", group=128),
        ],
    ),
    _operator(
        per_channel_cast,
        arguments.channel_cast,
        limits=[
            *declarations.width_limits(lambda _, width: {"x_group": width}, height=32, source="e4m3:round"),
            declarations.height_limit(
                ({"shape": (3, 64), "height": LARGEST_BLOCK_SIDE}, {"shape": (3, 64), "height": LARGEST_BLOCK_SIDE + 1})
            ),
            declarations.PAIR_LIMIT,
        ],
        results=["data", "sf"],
        checks=[
            smoke(everywhere(shape=(0, 256), height=32, scales="packed")),
            everywhere(shape=(1, 256), height=32, scales="packed"),
            everywhere(shape=(150, 256), height=32, scales="packed", fill="wide"),
            smoke(everywhere(shape=(150, 256), height=32, scales="packed", fill="special")),
            everywhere(shape=(300, 7168), height=128, scales="exact"),
            everywhere("spaced", shape=(40, 256), height=32, scales="packed"),
            everywhere("transposed", shape=(40, 256), height=32, scales="packed"),
            everywhere(shape=(300, 256), height=128, source="e4m3:packed-col", fill="special"),
            everywhere(shape=(70, 256), height=32, scales="packed", source="e4m3:exact", x_group=32, fill="wide"),
            within_limits(shape=(37, 102), height=5, fmt="e2m1", scales="exact", dtype="fp16", fill="special"),
        ],
        benchmarks=[
            everywhere(shape=_MODEL, height=32, scales="packed"),
            everywhere(shape=_LARGE, height=128, scales="packed"),
            everywhere(shape=_LARGE, height=128, scales="packed", source="e4m3:round"),
            everywhere(shape=_DECODE, height=32, scales="packed"),
        ],
    ),
]
