"""The plan of a dequantization: which tensors are codes, and which are their scales."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from cann_ops_tilelang.checkpoint.plan import QUANTIZATION, Plan, quantization_of, sections
from cann_ops_tilelang.checkpoint.schemes import MX_WEIGHTS, Fp8Block, Mx, Scheme, scale_shape
from cann_ops_tilelang.checkpoint.shards import FLOATS, Entry, Stored
from cann_ops_tilelang.checkpoint.source import CONFIG, Source
from cann_ops_tilelang.checkpoint.steps import Copy, Decode, Step

_BYTE_SCALES = ("F8_E8M0", "U8")


class _Codes(NamedTuple):
    """How to read a quantized tensor."""

    scheme: Scheme
    weight_name: str
    scale_names: list[str]


_Reader = Callable[[Stored], _Codes | None]


def plan_dequantizing(source: Source, dtype: torch.dtype) -> Plan:
    codes_of = _reader(source)
    stored_as = next(name for name, each in FLOATS.items() if each == dtype)
    decodes = {
        name: _decode(tensor, codes, source, stored_as)
        for name, tensor in source.tensors.items()
        if (codes := codes_of(tensor))
    }
    scales = {step.scales.name for step in decodes.values()}
    steps: dict[str, Step] = {**decodes}
    for name, tensor in source.tensors.items():
        if name not in decodes and name not in scales:
            _require_plain(tensor)
            steps[name] = Copy(tensor)
    if not decodes:
        raise ValueError(f"{source.folder} has a {QUANTIZATION}, but no quantized weight")
    return Plan(source, steps, _plain_config(source.config, dtype), {"dtype": stored_as}, [], [])


def _reader(source: Source) -> _Reader:
    path, config = source.folder / CONFIG, quantization_of(source.config)
    if config is None:
        raise ValueError(f"{source.folder} is not quantized: {path} has no {QUANTIZATION}")
    method = config.get("quant_method") if isinstance(config, dict) else None
    if method == "compressed-tensors":
        if unknown := _beyond_mx(config):
            raise ValueError(f"{path} has {unknown}; of compressed-tensors only MXFP8 and MXFP4 can be read")
        return _compressed_tensors
    if method != "fp8":
        raise ValueError(f"{path} has the quant_method {method!r}; only 'fp8' and 'compressed-tensors' can be read")
    block = config.get("weight_block_size", [128, 128])
    if block is None or any(name.endswith(".weight_scale") for name in source.tensors):
        raise ValueError(f"{source.folder} has FP8 with a scale for each tensor or row; only blocks can be read")
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise ValueError(f"the weight_block_size in {path} must be two positive integers, got {block}")
    return lambda tensor: _deepseek(tensor, Fp8Block((block[0], block[1])))


def _deepseek(tensor: Stored, scheme: Fp8Block) -> _Codes | None:
    """V3 names a scale `weight_scale_inv`, and V4 `scale`. The experts of V4 are MXFP4 in int8."""
    name, is_weight = tensor.name, tensor.name.endswith(".weight")
    scale_names = [f"{name}_scale_inv", *([name.removesuffix("weight") + "scale"] if is_weight else [])]
    if tensor.dtype == "I8" and (is_weight or len(tensor.shape) == 3):
        return _Codes(Mx(4), name, scale_names)
    return _Codes(scheme, name, scale_names) if tensor.dtype == "F8_E4M3" else None


def _compressed_tensors(tensor: Stored) -> _Codes | None:
    name = tensor.name.removesuffix("_packed")
    scheme = Mx(8 if name == tensor.name else 4)
    return _Codes(scheme, name, [name + scheme.scale_suffix]) if tensor.dtype == scheme.code_dtype else None


def _beyond_mx(config: dict[str, Any]) -> str:
    """Name what a config of compressed-tensors does to the weights, besides MX."""
    if config.get("transform_config"):
        return "a transform_config"
    try:
        for name, group in config["config_groups"].items():
            weights = group["weights"]
            found = {"symmetric": True} | {key: weights[key] for key in ("num_bits", *MX_WEIGHTS) if key in weights}
            if found not in [{"num_bits": bits, **MX_WEIGHTS} for bits in (8, 4)]:
                return f"the weights {found} in {name}"
    except (KeyError, TypeError, AttributeError):
        return "no config_groups that each describe their weights"
    return ""


def _decode(tensor: Stored, codes: _Codes, source: Source, dtype: str) -> Decode:
    scheme, name, scale_names = codes
    scales = next((source.tensors[each] for each in scale_names if each in source.tensors), None)
    if scales is None:
        raise ValueError(f"{tensor} has no scale: no shard holds {' or '.join(scale_names)}")
    if name != tensor.name and name in source.tensors:
        raise ValueError(f"{tensor} is also stored as {name}")
    if len(tensor.shape) < 2:
        raise ValueError(f"{tensor} is quantized, so it must be a matrix, got shape {list(tensor.shape)}")
    dtypes = (*_BYTE_SCALES, *(FLOATS if isinstance(scheme, Fp8Block) else ()))
    if scales.dtype not in dtypes:
        raise ValueError(f"{scales} must be {' or '.join(dtypes)}, got {scales.dtype}")
    shape = *tensor.shape[:-1], tensor.shape[-1] * scheme.per_byte
    if scales.shape != (grid := scale_shape(scheme, shape)):
        raise ValueError(
            f"{scales} has shape {list(scales.shape)}, which contradicts the config: blocks of {scheme.block[0]} x "
            f"{scheme.block[1]} give a weight of {list(shape)} the grid {list(grid)}"
        )
    return Decode(tensor, scales, scheme, Entry.of(name, dtype, shape))


def _require_plain(tensor: Stored) -> None:
    """Refuse what would be left over in a model whose config no longer explains it."""
    if tensor.dtype == "F8_E8M0" or tensor.name.endswith(("_scale_inv", ".weight_scale")):
        raise ValueError(f"{tensor} is a scale, but no shard holds its quantized weight")
    if tensor.is_quantized:
        raise ValueError(f"{tensor} is {tensor.dtype}, which is no type of the config's scheme")


def _plain_config(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for section in sections(config):
        for key in (QUANTIZATION, "expert_dtype"):
            section.pop(key, None)
        section.update({key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in section})
    return config
