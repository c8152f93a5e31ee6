"""The rotary embedding's cases."""

from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.attention import reference
from cann_ops_tilelang.attention.rope import HEAD_SIZE, apply_rotary, rotary_embedding
from cann_ops_tilelang.evaluation.case import DTYPES, FEW_TOKENS, Arguments, Operator, at_most, everywhere, grid, smoke

_HEAD_SIZES = 64, 128  # for a warm-up, since a model's width does not tell


def _positions(tokens: int, index: str) -> Tensor:
    return torch.randperm(tokens, dtype=getattr(torch, index))


def _rotary_embedding(
    tokens: int,
    heads: int = 3,
    key_heads: int = 1,
    size: int = 128,
    rotated: int = 0,
    neox: bool = True,
    conjugate: bool = False,
    flat: bool = False,
    index: str = "int64",
    dtype: str = "bf16",
) -> Arguments:
    query, key = (torch.randn(tokens, count, size, dtype=DTYPES[dtype]) for count in (heads, key_heads))
    query = query.flatten(1) if flat else query
    return {
        "positions": _positions(tokens, index),
        "query": query,
        "key": key,
        "query_out": torch.zeros_like(query),
        "key_out": torch.zeros_like(key),
        "head_size": size,
        "cos_sin_cache": torch.randn(tokens, rotated or size),
        "is_neox": neox,
        "conjugate": conjugate,
    }


def _apply_rotary(
    tokens: int,
    batch: int = 0,
    heads: int = 3,
    key_heads: int = 1,
    size: int = 64,
    neox: bool = False,
    conjugate: bool = False,
    offset: int = 0,
    index: str = "int64",
    dtype: str = "bf16",
) -> Arguments:
    """Without a `batch` there is no such axis, and with an `index` of `"none"` there are no positions."""
    leading = (batch, tokens) if batch else (tokens,)
    query, key = (torch.randn(*leading, count, size, dtype=DTYPES[dtype]) for count in (heads, key_heads))
    rows = [_positions(tokens, index) for _ in range(batch or 1)] if index != "none" else []
    return {
        "query": query,
        "cos_sin_cache": torch.randn(tokens + offset, size),
        "key": key,
        "positions": torch.stack(rows).view(leading) if rows else None,
        "interleaved": not neox,
        "conjugate": conjugate,
        "seqlen_offset": offset,
    }


_operator = partial(Operator, limits=at_most("size", HEAD_SIZE, tokens=3), tolerance=1e-8, streaming=True)

OPERATORS = [
    _operator(
        rotary_embedding,
        reference.rotary_embedding,
        _rotary_embedding,
        formula=partial(reference.rotary_embedding, precision=torch.float32),
        writes=["query_out", "key_out"],
        free={"query_out": ["none"], "key_out": ["none"]},
        row_indices=["positions"],
        checks=[
            smoke(everywhere(tokens=0)),
            everywhere(tokens=1, heads=131, conjugate=True),  # more heads than a tile has
            smoke(everywhere(tokens=157, heads=5, flat=True)),
            everywhere(tokens=9, size=108, rotated=48),
            everywhere(tokens=9, size=96, rotated=16, neox=False),
            everywhere("spaced", tokens=9),
            everywhere("transposed", tokens=9),
            everywhere(tokens=9, size=77, rotated=70, index="int32", dtype="fp32"),
            everywhere(tokens=9, size=77, rotated=70, neox=False, conjugate=True, index="int32", dtype="fp32"),
        ],
        benchmarks=[
            everywhere(tokens=2048, heads=32, key_heads=32),
            everywhere(tokens=2048, heads=128, key_heads=128),
        ],
        warmup=lambda model: grid(tokens=FEW_TOKENS, size=_HEAD_SIZES, neox=(True, False), dtype=model.activations),
        at_width=lambda width: {"tokens": 3, "size": width, "rotated": width // 6 * 4},
    ),
    _operator(
        apply_rotary,
        reference.apply_rotary,
        _apply_rotary,
        formula=partial(reference.apply_rotary, precision=torch.float32),
        updates=["query", "key"],
        free={"key": ["none"], "positions": ["none"]},
        row_indices=["positions"],
        tile_kernels="transform.apply_rotary",
        checks=[
            smoke(everywhere(tokens=0)),
            everywhere(tokens=1, heads=131, conjugate=True),
            smoke(everywhere(tokens=157, batch=2, heads=5, offset=7)),
            everywhere(tokens=9, size=128, neox=True, key_heads=0),
            everywhere("spaced", tokens=9, batch=2),
            everywhere("transposed", tokens=9, batch=2),
            everywhere(tokens=9, batch=3, offset=5, index="none"),
            everywhere(tokens=9, size=6, neox=True, index="int32", dtype="fp32"),
        ],
        benchmarks=[everywhere(tokens=2048, heads=128), everywhere(tokens=8192, heads=64)],
        warmup=lambda model: grid(
            tokens=FEW_TOKENS, size=_HEAD_SIZES, neox=(True, False), index=("int64", "none"), dtype=model.activations
        ),
        at_width=lambda width: {"tokens": 3, "size": width},
    ),
]
