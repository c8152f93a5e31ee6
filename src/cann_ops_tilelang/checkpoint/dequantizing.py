"""The plan of a dequantization."""

import torch

from cann_ops_tilelang.checkpoint import configs, formats
from cann_ops_tilelang.checkpoint.plan import Plan
from cann_ops_tilelang.checkpoint.shards import FLOATS
from cann_ops_tilelang.checkpoint.source import Source
from cann_ops_tilelang.checkpoint.steps import unquantized


def plan_dequantizing(source: Source, dtype: torch.dtype) -> Plan:
    stored_as = next(name for name, each in FLOATS.items() if each == dtype)
    steps = [unquantized(weight) for weight in formats.read_weights(source, stored_as).values()]
    plain = {
        name: configs.with_dtype(configs.without_quantization(config), dtype) for name, config in source.configs.items()
    }
    return Plan(source, steps, plain, {"dtype": stored_as})
