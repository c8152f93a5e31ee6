"""The cases of the block, token and channel casts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import quant
from cann_ops_tilelang.evaluation import formulas
from cann_ops_tilelang.evaluation.case import Arguments, Operator, everywhere, on_cpu
from cann_ops_tilelang.evaluation.cases.values import Fill, values
from cann_ops_tilelang.quant import QuantTensor, reference

Block = tuple[int, int]


def _flags(scales: str) -> Arguments:
    """`scales` is `exact`, `round`, `packed` or `packed32`, with `-col` after it for column-major storage."""
    return {
        "use_tma_aligned_col_major_sf": scales.endswith("-col"),
        "round_sf": not scales.startswith("exact"),
        "use_packed_ue8m0": scales.startswith("packed"),
    }


def _pair(x: Tensor, fmt: str, block: Block, scales: str) -> QuantTensor:
    column_major, round_sf, packed = _flags(scales).values()
    data, sf = reference.per_block_cast(x, fmt, block, round_sf=round_sf)
    word = (torch.int32 if "32" in scales else reference.scale_layout().word) if packed else None
    return data, reference.store_scales(sf, block, column_major, word)


def _block_cast(
    shape: Block, fmt: str, block: Block, scales: str = "round", dtype: str = "bf16", fill: Fill = "normal"
) -> Arguments:
    return {"x": values(shape, dtype, fill), "fmt": fmt, "block_size": block, **_flags(scales)}


def _block_cast_with_scales(scales: str = "round", **parameters: Any) -> Arguments:
    arguments = _block_cast(scales=scales.removesuffix("-col"), **parameters)
    x = arguments["x"]
    # Scales for slightly smaller values, so that some elements saturate.
    return {
        **arguments,
        "sf": _pair(x if len(x) > 256 else x * 0.75, arguments["fmt"], arguments["block_size"], scales)[1],
    }


def _cast_back(
    shape: Block, fmt: str, block: Block, scales: str = "round", dtype: str = "bf16", fill: Fill = "normal"
) -> Arguments:
    return {"x": _pair(values(shape, dtype, fill), fmt, block, scales), "fmt": dtype, "x_block_size": block}


def _lossless(
    shape: Block,
    block: Block,
    x_block: Block = (1, 32),
    scales: str = "round",
    x_scales: str = "round",
    dtype: str = "bf16",
    fill: Fill = "normal",
) -> Arguments:
    """The fills `wide` and `special` stay within the precondition: scales that span 2^11, and all-zero blocks."""
    x = values(shape, dtype, "normal" if isinstance(fill, str) else fill)
    if fill in ("wide", "special"):
        x = x.clamp(-4, 4)
        x[:: x_block[0], :: x_block[1]] = 5  # every block's own scale is now 1
        grid = -(-shape[0] // x_block[0]), -(-shape[1] // x_block[1])
        factors = torch.exp2(torch.randint(-4, 8, grid)) * (torch.rand(grid) > (0.3 if fill == "special" else -1))
        x *= factors.repeat_interleave(x_block[0], 0).repeat_interleave(x_block[1], 1)[: shape[0], : shape[1]]
    pair = _pair(x, "e2m1", x_block, x_scales)
    return {"x": pair, "fmt": "e4m3", "x_block_size": x_block, "out_block_size": block, **_flags(scales)}


def _by_token(make: Callable[..., Arguments], block_name: str = "block_size") -> Callable[..., Arguments]:
    """Turn the arguments of a block operator into those of its twin for groups of a token's channels."""

    def arguments(group: int, **parameters: Any) -> Arguments:
        made = make(block=(1, group), **parameters)
        del made[block_name]
        return {**made, "num_per_channels": group}

    return arguments


def _token_cast(source: str = "", x_block: Block = (1, 128), stochastic: bool = False, **parameters: Any) -> Arguments:
    """With `source`, a format and scale layout such as `e4m3:round`, the input is a quantized pair."""
    arguments: Arguments = _by_token(_block_cast)(**parameters) | {"stochastic_cast": stochastic}
    if source:
        fmt, scales = source.split(":")
        arguments |= {"x": _pair(arguments["x"], fmt, x_block, scales), "x_block_size": x_block}
    return arguments


def _round_trip(**parameters: Any) -> Arguments:
    arguments = _by_token(_block_cast)(**parameters)
    return {name: arguments[name] for name in ("x", "fmt", "num_per_channels", "round_sf")}


def _channel_cast(height: int, fmt: str = "e4m3", source: str = "", x_group: int = 128, **parameters: Any) -> Arguments:
    arguments = _token_cast(source, (1, x_group), fmt=fmt, group=1, **parameters)
    kept = {name: arguments[name] for name in ("x", "fmt", "round_sf", "use_packed_ue8m0")}
    return {**kept, "num_per_tokens": height, "num_per_channels": x_group if source else None}


def _block_of(arguments: Arguments, name: str, output: Tensor, index: tuple[int, ...]) -> tuple[int, ...]:
    """Return the block of an output's element. For a byte or word that holds several, it is that of the first."""
    if "num_per_tokens" in arguments or "num_per_channels" in arguments:
        block = (
            (arguments["num_per_tokens"], 1) if "num_per_tokens" in arguments else (1, arguments["num_per_channels"])
        )
    else:
        block = arguments.get("out_block_size") or arguments.get("block_size") or arguments["x_block_size"]
    row, column = index
    if name != "sf":
        return row // block[0], column * (2 if output.dtype == torch.int8 else 1) // block[1]
    packing = 1 if output.dtype == torch.float32 else output.itemsize
    return (row * packing, column) if block[1] == 1 else (row, column * packing)


def _operator(function: Callable[..., Any], arguments: Callable[..., Arguments], **fields: Any) -> Operator:
    name = function.__name__
    rivals = {"reference": getattr(reference, name), "formula": getattr(formulas, name)}
    return Operator(function, arguments=arguments, streaming=True, block=_block_of, **rivals, **fields)


_MODEL, _LARGE, _DECODE = (2048, 4096), (4096, 7168), (1, 7168)
_SQUARE, _SMALL = (128, 128), (32, 32)

_BLOCK_BASICS = [
    *(everywhere(shape=(tokens, 256), fmt="e4m3", block=_SQUARE) for tokens in (0, 1)),
    *(everywhere(shape=(300, 256), fmt="e4m3", block=_SQUARE, fill=fill) for fill in ("wide", "special")),
    everywhere("spaced", shape=(40, 256), fmt="e4m3", block=_SQUARE),
    everywhere("transposed", shape=(40, 256), fmt="e4m3", block=_SQUARE),
    everywhere(shape=(70, 384), fmt="e2m1", block=_SMALL, scales="exact", dtype="fp32", fill="special"),
    on_cpu(shape=(200, 577), fmt="e4m3", block=_SQUARE, fill="special"),  # partial blocks on both edges
    on_cpu(shape=(37, 102), fmt="e2m1", block=(5, 7), scales="packed-col", dtype="fp16", fill="special"),
    on_cpu(shape=(37, 2110), fmt="e4m3", block=(8, 1), scales="packed-col", fill="special"),
]
_BLOCK_CHECKS = [
    *_BLOCK_BASICS,
    everywhere(shape=(129, 7168), fmt="e4m3", block=_SQUARE),  # several tiles to a row
    everywhere(shape=(70, 384), fmt="e2m1", block=_SMALL, scales="exact", dtype="fp32", fill="wide"),
    everywhere(shape=(300, 384), fmt="e4m3", block=_SQUARE, scales="exact-col", fill="wide"),
    everywhere(shape=(300, 384), fmt="e2m1", block=_SQUARE, scales="packed", fill="special"),  # an odd block count
    everywhere(shape=(300, 384), fmt="e2m1", block=_SQUARE, scales="packed-col", fill="wide"),
    everywhere(shape=(150, 256), fmt="e4m3", block=(128, 32), scales="packed-col", dtype="fp32", fill="wide"),
    on_cpu(shape=(33, 1001), fmt="e4m3", block=(2**40, 2**40), scales="exact"),  # one scale for the matrix
]
_BLOCK_BENCHMARKS = [
    everywhere(shape=_MODEL, fmt="e4m3", block=_SQUARE),
    everywhere(shape=_LARGE, fmt="e2m1", block=_SMALL),
    everywhere(shape=_DECODE, fmt="e4m3", block=_SQUARE),
]

_TOKEN_BASICS = [
    *(everywhere(shape=(tokens, 576), fmt="e4m3", group=128) for tokens in (0, 1)),
    *(everywhere(shape=(157, 576), fmt="e4m3", group=128, fill=fill) for fill in ("wide", "special")),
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
        quant.per_block_cast,
        _block_cast,
        results=["data", "sf"],
        checks=_BLOCK_CHECKS,
        benchmarks=[
            *_BLOCK_BENCHMARKS,
            everywhere(shape=_LARGE, fmt="e4m3", block=_SQUARE, scales="exact", dtype="fp32"),
        ],
    ),
    _operator(
        quant.per_block_cast_with_sf_only,
        _block_cast,
        results=["sf"],
        checks=_BLOCK_BASICS,
        benchmarks=_BLOCK_BENCHMARKS,
    ),
    _operator(
        quant.per_block_cast_with_precomputed_sf,
        _block_cast_with_scales,
        results=["data"],
        checks=[*_BLOCK_BASICS, on_cpu(shape=(70, 704), fmt="e4m3", block=_SQUARE, scales="packed32")],
        benchmarks=_BLOCK_BENCHMARKS,
    ),
    _operator(
        quant.per_block_cast_lossless,
        _lossless,
        results=["data", "sf"],
        checks=[
            *(everywhere(shape=(tokens, 256), block=(1, 128)) for tokens in (0, 1)),
            *(everywhere(shape=(150, 256), block=_SQUARE, fill=fill) for fill in ("wide", "special")),
            everywhere(shape=(70, 576), block=_SMALL, scales="packed-col", x_scales="packed-col", fill="special"),
            everywhere(shape=(33, 7168), block=(1, 128), scales="packed", x_scales="packed", fill="wide"),
            everywhere("spaced", shape=(9, 256), block=(1, 128)),
            everywhere("transposed", shape=(9, 256), block=(1, 128)),
            on_cpu(shape=(150, 590), block=_SQUARE, scales="round-col", fill="special"),
            on_cpu(
                shape=(37, 4002), block=(4, 9), x_block=(2, 3), scales="packed", x_scales="packed32", fill="special"
            ),
            on_cpu(shape=(37, 70), block=(8, 1), x_block=(4, 1), scales="packed", x_scales="packed", fill="wide"),
        ],
        benchmarks=[
            everywhere(shape=_MODEL, block=_SQUARE),
            everywhere(shape=_LARGE, block=(1, 128)),
            everywhere(shape=_DECODE, block=(1, 128)),
        ],
    ),
    _operator(
        quant.cast_back,
        _cast_back,
        results=["values"],
        decodes=True,
        checks=[
            *_BLOCK_CHECKS,
            everywhere(shape=(70, 576), fmt="e4m3", block=(32, 1), scales="packed", fill="special"),
            everywhere(shape=(300, 192), fmt="e2m1", block=(128, 1), scales="exact-col", dtype="fp32", fill="wide"),
            on_cpu(shape=(170, 70), fmt="e4m3", block=(32, 1), scales="packed32", fill="wide"),
            on_cpu(shape=(70, 704), fmt="e4m3", block=_SQUARE, scales="packed32-col", fill="special"),
        ],
        benchmarks=[*_BLOCK_BENCHMARKS, everywhere(shape=_LARGE, fmt="e4m3", block=(32, 1), scales="packed")],
    ),
    _operator(
        quant.per_token_cast,
        _token_cast,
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
            on_cpu(shape=(37, 202), fmt="e4m3", group=7, source="e2m1:round", x_block=(3, 48), fill="special"),
        ],
        benchmarks=[
            *_TOKEN_BENCHMARKS,
            everywhere(shape=_LARGE, fmt="e4m3", group=128, source="e2m1:packed", x_block=(1, 32)),
        ],
    ),
    _operator(
        quant.per_token_cast_with_sf_only,
        _by_token(_block_cast),
        results=["sf"],
        checks=_TOKEN_BASICS,
        benchmarks=_TOKEN_BENCHMARKS,
    ),
    _operator(
        quant.per_token_cast_with_precomputed_sf,
        _by_token(_block_cast_with_scales),
        results=["data"],
        checks=[*_TOKEN_BASICS, everywhere(shape=(75, 576), fmt="e4m3", group=32, scales="exact-col", fill="wide")],
        benchmarks=_TOKEN_BENCHMARKS,
    ),
    _operator(
        quant.per_token_cast_back,
        _by_token(_cast_back, "x_block_size"),
        results=["values"],
        decodes=True,
        checks=[
            *_TOKEN_BASICS[:-1],
            everywhere(shape=(75, 576), fmt="e2m1", group=32, scales="packed-col", dtype="fp32", fill="special"),
            on_cpu(shape=(75, 176), fmt="e2m1", group=16, scales="packed-col", fill="special"),
        ],
        benchmarks=_TOKEN_BENCHMARKS,
    ),
    _operator(
        quant.per_token_cast_and_cast_back,
        _round_trip,
        updates=["x"],
        decodes=True,
        checks=[
            *(everywhere(shape=(tokens, 512), fmt="e4m3", group=128) for tokens in (0, 1)),
            *(everywhere(shape=(157, 512), fmt="e4m3", group=128, fill=fill) for fill in ("wide", "special")),
            everywhere(shape=(75, 576), fmt="e2m1", group=32, scales="exact", dtype="fp16", fill="wide"),
            everywhere(shape=(75, 576), fmt="e4m3", group=64, scales="exact", dtype="fp32", fill="special"),
            on_cpu(shape=(37, 101), fmt="e2m1", group=24, fill="special"),
            on_cpu(shape=(37, 101), fmt="e4m3", group=1, fill="wide"),
        ],
        benchmarks=[
            everywhere(shape=_MODEL, fmt="e4m3", group=128),
            everywhere(shape=_LARGE, fmt="e2m1", group=32),
            everywhere(shape=_DECODE, fmt="e4m3", group=128),
        ],
    ),
    _operator(
        quant.per_channel_cast,
        _channel_cast,
        results=["data", "sf"],
        checks=[
            *(everywhere(shape=(tokens, 256), height=32, scales="packed") for tokens in (0, 1)),
            *(everywhere(shape=(150, 256), height=32, scales="packed", fill=fill) for fill in ("wide", "special")),
            everywhere(shape=(300, 7168), height=128, scales="exact"),
            everywhere("spaced", shape=(40, 256), height=32, scales="packed"),
            everywhere("transposed", shape=(40, 256), height=32, scales="packed"),
            everywhere(shape=(300, 256), height=128, source="e4m3:packed-col", fill="special"),
            everywhere(shape=(70, 256), height=32, scales="packed", source="e4m3:exact", x_group=32, fill="wide"),
            on_cpu(shape=(37, 102), height=5, fmt="e2m1", scales="exact", dtype="fp16", fill="special"),
        ],
        benchmarks=[
            everywhere(shape=_MODEL, height=32, scales="packed"),
            everywhere(shape=_LARGE, height=128, scales="packed"),
            everywhere(shape=_LARGE, height=128, scales="packed", source="e4m3:round"),
            everywhere(shape=_DECODE, height=32, scales="packed"),
        ],
    ),
]
