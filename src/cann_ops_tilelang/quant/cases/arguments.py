"""The arguments of the block, token and channel casts, from the parameters of a case."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.evaluation.case import Arguments
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.quant.cases.values import Fill, values

Block = tuple[int, int]


def _flags(scales: str) -> Arguments:
    """`scales` is `exact`, `round`, `packed`, `packed32` or `e4m3`, with `-col` after it for column-major storage."""
    flags = {
        "use_tma_aligned_col_major_sf": scales.endswith("-col"),
        "round_sf": not scales.startswith(("exact", "e4m3")),
        "use_packed_ue8m0": scales.startswith("packed"),
    }
    return flags | {"use_e4m3_sf": True} if scales.startswith("e4m3") else flags


def _pair(x: Tensor, fmt: str, block: Block, scales: str) -> QuantTensor:
    column_major, round_sf, packed, *is_e4m3 = _flags(scales).values()
    data, sf = reference.per_block_cast(x, fmt, block, round_sf=round_sf, use_e4m3_sf=bool(is_e4m3))
    word = (torch.int32 if "32" in scales else reference.scale_layout().word) if packed else None
    return data, reference.store_scales(sf, block, column_major, word)


def block_cast(
    shape: Block, fmt: str, block: Block, scales: str = "round", dtype: str = "bf16", fill: Fill = "normal"
) -> Arguments:
    return {"x": values(shape, dtype, fill), "fmt": fmt, "block_size": block, **_flags(scales)}


def block_cast_with_scales(scales: str = "round", **parameters: Any) -> Arguments:
    arguments = block_cast(scales=scales.removesuffix("-col"), **parameters)
    x = arguments["x"]
    # Scales for slightly smaller values, so that some elements saturate.
    return {
        **arguments,
        "sf": _pair(x if len(x) > 256 else x * 0.75, arguments["fmt"], arguments["block_size"], scales)[1],
    }


def cast_back(
    shape: Block, fmt: str, block: Block, scales: str = "round", dtype: str = "bf16", fill: Fill = "normal"
) -> Arguments:
    return {"x": _pair(values(shape, dtype, fill), fmt, block, scales), "fmt": dtype, "x_block_size": block}


def lossless(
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


def by_token(make: Callable[..., Arguments], block_name: str = "block_size") -> Callable[..., Arguments]:
    """Turn the arguments of a block operator into those of its twin for groups of a token's channels."""

    def arguments(group: int, **parameters: Any) -> Arguments:
        made = make(block=(1, group), **parameters)
        del made[block_name]
        return {**made, "num_per_channels": group}

    return arguments


def token_cast(source: str = "", x_block: Block = (1, 128), stochastic: bool = False, **parameters: Any) -> Arguments:
    """With `source`, a format and scale layout such as `e4m3:round`, the input is a quantized pair."""
    arguments: Arguments = by_token(block_cast)(**parameters) | {"stochastic_cast": stochastic}
    if source:
        fmt, scales = source.split(":")
        arguments |= {"x": _pair(arguments["x"], fmt, x_block, scales), "x_block_size": x_block}
    return arguments


def round_trip(**parameters: Any) -> Arguments:
    arguments = by_token(block_cast)(**parameters)
    return {
        name: arguments[name]
        for name in ("x", "fmt", "num_per_channels", "round_sf", "use_e4m3_sf")
        if name in arguments
    }


def channel_cast(height: int, fmt: str = "e4m3", source: str = "", x_group: int = 128, **parameters: Any) -> Arguments:
    arguments = token_cast(source, (1, x_group), fmt=fmt, group=1, **parameters)
    kept = {name: arguments[name] for name in ("x", "fmt", "round_sf", "use_packed_ue8m0")}
    return {**kept, "num_per_tokens": height, "num_per_channels": x_group if source else None}


def block_of(arguments: Arguments, name: str, output: Tensor, index: tuple[int, ...]) -> tuple[int, ...]:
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
