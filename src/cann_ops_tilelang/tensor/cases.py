"""The cases of `gather` and `unbind`."""

import torch
from torch import Tensor

from cann_ops_tilelang.evaluation.case import (
    DTYPES,
    FEW_TOKENS,
    Arguments,
    Bound,
    Freedom,
    Operator,
    everywhere,
    grid,
    smoke,
)
from cann_ops_tilelang.tensor import reference
from cann_ops_tilelang.tensor.ascend.gather import LONGEST_ROW
from cann_ops_tilelang.tensor.gather import gather
from cann_ops_tilelang.tensor.unbind import unbind

_ANY: list[Freedom] = ["dtype", "rank", "last size"]


def _values(dtype: str, *shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8) if dtype == "uint8" else torch.randn(shape, dtype=DTYPES[dtype])


def _gather(tokens: int, hidden: int, rows: int | None = None, index: str = "int64", dtype: str = "bf16") -> Arguments:
    """Without `rows` it is a permutation. With it, entries repeat, and some are no rows."""
    entries = torch.randperm(tokens) if rows is None else torch.randint(-2, rows + 2, (tokens,))
    return {"x": _values(dtype, tokens if rows is None else rows, hidden), "index": entries.to(getattr(torch, index))}


def _unbind(tokens: int, hidden: int, rows: int = 4, dtype: str = "bf16") -> Arguments:
    return {"from_": _values(dtype, rows, tokens, hidden)}


def _row_limit(elements: str) -> list[Bound]:
    def refuses(hidden: int, tokens: int, dtype: str = "bf16", **_: object) -> bool:
        return (tokens if elements == "matrix" else 1) * hidden * _values(dtype, 0).itemsize > LONGEST_ROW

    return [Bound("ascend", f"rows of at most {LONGEST_ROW} bytes", refuses)]


OPERATORS = [
    Operator(
        gather,
        reference.gather,
        _gather,
        formula=lambda x, index: x.index_select(0, index),
        results=["result"],
        differentiable=["x"],
        free={"x": _ANY, "index": ["last size"]},
        row_indices=["index"],
        limits=_row_limit("row"),
        streaming=True,
        checks=[
            smoke(everywhere(tokens=0, hidden=2056)),
            smoke(everywhere(tokens=157, hidden=2056, rows=9)),
            everywhere(tokens=5, hidden=2056, rows=0),
            everywhere(tokens=5, hidden=0),
            everywhere("spaced", tokens=9, hidden=2056),
            everywhere("transposed", tokens=9, hidden=2056),
            everywhere(tokens=3001, hidden=7, rows=50, index="int32", dtype="uint8"),
            everywhere(tokens=5, hidden=35001, rows=7, dtype="fp32"),  # a row has several pieces
        ],
        benchmarks=[everywhere(tokens=4096, hidden=7168), everywhere(tokens=16384, hidden=1312, dtype="fp32")],
        warmup=lambda model: grid(tokens=FEW_TOKENS, hidden=model.widths, index=("int32", "int64"), dtype=model.dtypes),
    ),
    Operator(
        unbind,
        reference.unbind,
        _unbind,
        results=["rows"],
        differentiable=["from_"],
        free={"from_": _ANY},
        limits=_row_limit("matrix"),
        checks=[
            smoke(everywhere(tokens=0, hidden=8)),
            smoke(everywhere(tokens=3, hidden=8, rows=37)),  # more rows than one launch takes
            everywhere(tokens=70, hidden=1000, rows=1),
            everywhere("spaced", tokens=9, hidden=8),
            everywhere("transposed", tokens=9, hidden=8),
            everywhere(tokens=1, hidden=7, rows=3, dtype="uint8"),
        ],
        benchmarks=[everywhere(tokens=2048, hidden=1024, rows=8), everywhere(tokens=1, hidden=2048, rows=256)],
        warmup=lambda model: grid(tokens=FEW_TOKENS, hidden=model.widths, dtype=model.dtypes),
    ),
]
