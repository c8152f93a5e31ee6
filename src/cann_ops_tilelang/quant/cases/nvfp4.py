"""The NVFP4 operators' cases."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.evaluation.case import Arguments, Operator, everywhere, smoke
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.quant.cases import arguments, declarations, formulas
from cann_ops_tilelang.quant.cases.values import Fill, values
from cann_ops_tilelang.quant.common import nvfp4_tensor_scale
from cann_ops_tilelang.quant.nvfp4_cast import nvfp4_cast, nvfp4_cast_back


def _cast(
    shape: tuple[int, int],
    dtype: str = "bf16",
    fill: Fill = "normal",
    search: bool = True,
    tensor_scale: float = 0,
    importance: bool = True,
) -> Arguments:
    """Without a `tensor_scale` it is that of the values."""
    x = values(shape, dtype, fill)
    scale = torch.tensor(tensor_scale, dtype=torch.float32) if tensor_scale else nvfp4_tensor_scale(x)
    factors = torch.randn(shape[1]).exp() if search and importance else None
    return {"x": x, "tensor_scale": scale.view(1), "search": search, "importance": factors}


def _cast_back(dtype: str = "bf16", **parameters: Any) -> Arguments:
    given = _cast(dtype=dtype, **{**parameters, "search": False})
    return {"x": reference.nvfp4_cast(**given), "fmt": dtype, "tensor_scale": given["tensor_scale"]}


def _block_of(_: Arguments, name: str, output: Tensor, index: tuple[int, ...]) -> tuple[int, ...]:
    return arguments.block_of({"num_per_channels": 16}, name, output, index)


_CHECKS = [
    smoke(everywhere(shape=(0, 64))),
    everywhere(shape=(1, 7168)),
    everywhere(shape=(9, 6)),
    everywhere(shape=(75, 600), fill="graded"),
    everywhere(shape=(75, 600), fill="wide"),
    everywhere(shape=(75, 600), fill="special"),
    smoke(everywhere(shape=(75, 602), fill="special", tensor_scale=0.003)),
    everywhere("spaced", shape=(9, 96)),
    everywhere("transposed", shape=(9, 96)),
    everywhere(shape=(37, 4200), fill="graded", dtype="fp32", tensor_scale=0.7),  # scales saturate at both ends
    everywhere(shape=(37, 200), fill="graded", dtype="fp16"),
]

OPERATORS = [
    Operator(
        nvfp4_cast,
        reference.nvfp4_cast,
        _cast,
        formula=formulas.nvfp4_cast,
        results=["data", "sf"],
        block=_block_of,
        free={"importance": ["none"]},
        checks=[
            *_CHECKS,
            everywhere(shape=(75, 600), fill="graded", importance=False),
            everywhere(shape=(75, 600), fill="graded", search=False, tensor_scale=0.7),
        ],
        benchmarks=[everywhere(shape=(2048, 1024)), everywhere(shape=(4096, 7168), search=False)],
        warmup=partial(declarations.warmup, "nvfp4_cast"),
    ),
    Operator(
        nvfp4_cast_back,
        reference.nvfp4_cast_back,
        _cast_back,
        formula=formulas.nvfp4_cast_back,
        results=["values"],
        decodes=True,
        streaming=True,
        block=_block_of,
        checks=_CHECKS,
        benchmarks=[everywhere(shape=(4096, 7168)), everywhere(shape=(1, 7168))],
        warmup=partial(declarations.warmup, "nvfp4_cast_back"),
    ),
]
