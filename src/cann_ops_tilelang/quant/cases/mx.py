"""The MX operators' cases."""

from functools import partial
from typing import Any

from torch import Tensor

from cann_ops_tilelang.evaluation.case import DTYPES, Arguments, Operator, everywhere, smoke
from cann_ops_tilelang.quant import mx_arguments, reference
from cann_ops_tilelang.quant.cases import declarations, formulas
from cann_ops_tilelang.quant.cases.values import Fill, values
from cann_ops_tilelang.quant.dynamic_mx_quant import dynamic_mx_dequant, dynamic_mx_quant

TYPE_NUMBERS = {"e4m3": 292, "e5m2": 291, "e2m1": 296, "e1m2": 297}


def _quantize(
    shape: tuple[int, ...], fmt: str, dtype: str = "bf16", fill: Fill = "normal", **options: Any
) -> Arguments:
    """Every argument is spelled out, so that none can reach one side of a comparison as a default."""
    defaults = {"axis": -1, "round_mode": "rint", "block_size": 32, "scale_alg": 0, "dst_type_max": 0.0}
    return {"x": values(shape, dtype, fill), "dst_type": TYPE_NUMBERS[fmt], **defaults, **options}


def _dequantize(dtype: str = "bf16", **parameters: Any) -> Arguments:
    arguments = _quantize(dtype=dtype, **parameters)
    y, mxscale = reference.dynamic_mx_quant(**arguments)
    kept = {name: arguments[name] for name in ("axis", "block_size")}
    return {"y": y, "mxscale": mxscale, "src_type": arguments["dst_type"], "out_dtype": DTYPES[dtype], **kept}


def _block_of(arguments: Arguments, name: str, output: Tensor, index: tuple[int, ...]) -> tuple[int, ...]:
    """Return an element's index with that along the axis replaced by its block's."""
    position = list(index[:-1] if name == "mxscale" else index)
    axis = arguments["axis"] % len(position)
    if name == "mxscale":
        position[axis] = 2 * position[axis] + index[-1]
        return tuple(position)
    if name == "y":
        position[-1] *= mx_arguments.element_format("dst_type", arguments["dst_type"]).per_byte
    position[axis] //= arguments["block_size"]
    return tuple(position)


_SHAPES = [
    smoke(everywhere(shape=(0, 64), fmt="e4m3")),
    everywhere(shape=(4, 0), fmt="e4m3"),
    everywhere(shape=(1, 7168), fmt="e4m3"),
    everywhere(shape=(98,), fmt="e2m1"),
    everywhere(shape=(75, 96), fmt="e4m3", fill="wide"),  # an odd block count, so a padding byte
    smoke(everywhere(shape=(75, 333), fmt="e4m3", fill="special")),
    everywhere(shape=(3, 5, 8704), fmt="e2m1", fill="wide"),
    everywhere(shape=(96, 4), fmt="e4m3", axis=0, fill="wide"),
    everywhere(shape=(3, 65, 2, 35), fmt="e4m3", axis=1, fill="special"),
    everywhere(shape=(2, 130, 2200), fmt="e2m1", axis=-2, fill="wide"),
    everywhere(shape=(5, 70, 1), fmt="e4m3", axis=1),
    everywhere("spaced", shape=(9, 96), fmt="e4m3"),
    everywhere("transposed", shape=(2, 40, 6), fmt="e2m1", axis=1),
    everywhere(shape=(19, 1000), fmt="e5m2", block_size=96, dtype="fp16", fill="wide"),
    everywhere(shape=(19, 2100), fmt="e1m2", block_size=1024, dtype="fp32", fill="special"),
    everywhere(shape=(1100, 70), fmt="e5m2", axis=0, block_size=1024, dtype="fp32", fill="wide"),
    everywhere(shape=(200, 70), fmt="e1m2", axis=0, block_size=64, dtype="fp16", fill="special"),
]
_RULES = [
    everywhere(shape=(70, 198), axis=axis, fill="wide", **rule)
    for axis in (0, 1)
    for rule in (
        {"fmt": "e4m3", "scale_alg": 1},
        {"fmt": "e5m2", "scale_alg": 1, "dtype": "fp32"},
        {"fmt": "e2m1", "scale_alg": 2, "round_mode": "round", "dtype": "fp16"},
        {"fmt": "e2m1", "scale_alg": 2, "dst_type_max": 7.3, "round_mode": "floor", "dtype": "fp32"},
        {"fmt": "e1m2", "round_mode": "floor"},
    )
]
_BENCHMARKS = [
    *(everywhere(shape=(4096, 7168), fmt=fmt, axis=axis) for fmt in ("e4m3", "e2m1") for axis in (1, 0)),
    everywhere(shape=(1, 7168), fmt="e4m3", axis=1),
]

OPERATORS = [
    Operator(
        dynamic_mx_quant,
        reference.dynamic_mx_quant,
        _quantize,
        formula=formulas.dynamic_mx_quant,
        results=["y", "mxscale"],
        streaming=True,
        block=_block_of,
        warmup=partial(declarations.warmup, "dynamic_mx_quant"),
        checks=[*_SHAPES, *_RULES],
        benchmarks=_BENCHMARKS,
    ),
    Operator(
        dynamic_mx_dequant,
        reference.dynamic_mx_dequant,
        _dequantize,
        formula=formulas.dynamic_mx_dequant,
        results=["values"],
        decodes=True,
        streaming=True,
        block=_block_of,
        warmup=partial(declarations.warmup, "dynamic_mx_dequant"),
        checks=_SHAPES,
        benchmarks=_BENCHMARKS,
    ),
]
