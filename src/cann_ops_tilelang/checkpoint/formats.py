"""Reading the quantized formats that people publish: which tensors are codes, and which are their scales.

One checkpoint may mix several. So each weight's own tensors say what it is, and the config only which sizes of block
may occur. Nothing here writes.
"""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from cann_ops_tilelang.checkpoint import configs
from cann_ops_tilelang.checkpoint.configs import CONFIG, QUANTIZATION, Config
from cann_ops_tilelang.checkpoint.shards import FLOATS, Entry, Stored
from cann_ops_tilelang.checkpoint.source import Source
from cann_ops_tilelang.checkpoint.weights import MX_BLOCK, NVFP4_BLOCK, Block, Quantized, grid

MODELOPT_CONFIG = "hf_quant_config.json"

_METHODS = ("fp8", "mxfp8", "mxfp4", "fbgemm_fp8", "compressed-tensors", "modelopt")
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"),
)
_USUAL_BLOCK = [128, 128]
_E8M0, _PACKED = ("F8_E8M0", "U8"), ("U8", "I8", "F4")

# What a scheme stores beside a quantized weight and its scales, after the weight's or the module's name.
_COMPANIONS = (
    *("input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("activation_scale", "qscale_act", "weight_shape", "weight_zero_point"),
)
_CACHE_SCALE = re.compile(r"\.((q|k|v|kv|prob|prob_output)_(scale|zero_point|global_scale)|[kv]_proj\.[kv]_bias)$")
_WEIGHT_SCALE = re.compile(r"(_scale_inv|[._]weight_scale(_2)?|\.weight_global_scale|\.qscale_weight)$")
_UNREADABLE = re.compile(r"\.(_?pre_quant_scale|weight_g_idx|svdquant_lora_[ab]|bitmask)$")


@dataclass
class _Blocks:
    """What a config allows of FP8."""

    sizes: list[Block] = field(default_factory=list)
    has_rows: bool = False
    """Whether a weight may have one scale, or one for each row."""


def is_quantized(source: Source) -> bool:
    return bool(configs.quantizations(source.config)) or MODELOPT_CONFIG in source.other_files


def read_weights(source: Source, dtype: str) -> dict[str, Stored | Quantized]:
    """Return the tensors of the plain model by their names there. Those that are quantized decode to `dtype`."""
    blocks = _allowed_blocks(source)
    found = {name: _recognize(tensor, source.tensors, blocks, dtype) for name, tensor in source.tensors.items()}
    quantized = [weight for weight in found.values() if weight]
    used = {tensor.name for weight in quantized for tensor in weight.inputs}
    for weight in quantized:
        stem = weight.name.removesuffix("weight") if weight.name.endswith(".weight") else f"{weight.name}_"
        used.update(stem + name for name in _COMPANIONS)
    has_cache_scheme = any(each.get("kv_cache_scheme") for each in configs.quantizations(source.config))
    weights: dict[str, Stored | Quantized] = {}
    for name, tensor in source.tensors.items():
        if decoded := found[name]:
            weights[decoded.name] = decoded
        elif name not in used and not _is_for_the_cache(tensor, has_cache_scheme):
            _require_plain(tensor)
            weights[name] = tensor
    if not quantized:
        raise ValueError(f"{source.folder} has a {QUANTIZATION}, but no quantized weight")
    return weights


def _is_for_the_cache(tensor: Stored, has_cache_scheme: bool) -> bool:
    """A model may have a learnt vector of such a name, and only a config that says so has a scale for each head."""
    is_possible = has_cache_scheme or math.prod(tensor.shape) == 1 or "_proj." in tensor.name
    return is_possible and _CACHE_SCALE.search(tensor.name) is not None


def _allowed_blocks(source: Source) -> _Blocks:
    path, accounts = source.folder / CONFIG, configs.quantizations(source.config)
    if not accounts and MODELOPT_CONFIG in source.other_files:
        path = source.folder / MODELOPT_CONFIG
        accounts = [configs.read_object(path) | {"quant_method": "modelopt"}]
    if not accounts:
        raise ValueError(f"{source.folder} is not quantized: {path} has no {QUANTIZATION}")
    blocks = _Blocks()
    for account in accounts:
        try:
            _allow(account, blocks)
        except ValueError as error:
            raise ValueError(f"{path} has {error}") from None
    return blocks


def _allow(account: Any, blocks: _Blocks) -> None:
    """Add what one `quantization_config` allows. An error names what it has that cannot be read."""
    account = account if isinstance(account, dict) else {}
    method = account.get("quant_method", "modelopt" if "quant_algo" in account else None)
    if method not in _METHODS:
        raise ValueError(f"the quant_method {method!r}; only {', '.join(map(repr, _METHODS))} can be read")
    if method == "compressed-tensors":
        _allow_compressed_tensors(account, blocks)
        return
    details = account["quantization"] if isinstance(account.get("quantization"), dict) else account
    layers = details.get("quantized_layers")
    for each in (details, *(layers.values() if isinstance(layers, dict) else ())):
        algorithm = each.get("quant_algo") if isinstance(each, dict) else each
        if algorithm is not None and str(algorithm).upper() not in _MODELOPT_ALGORITHMS:
            raise ValueError(f"the quant_algo {algorithm!r}; only {', '.join(_MODELOPT_ALGORITHMS)} can be read")
    size = account.get("weight_block_size", _USUAL_BLOCK)
    blocks.sizes += [] if size is None else [_block(size, "weight_block_size")]
    blocks.has_rows |= account.get("weight_block_size") is None or "quant_algo" in details


def _allow_compressed_tensors(account: Config, blocks: _Blocks) -> None:
    if account.get("transform_config"):
        raise ValueError("a transform_config, whose rotations cannot be undone")
    try:
        groups = {name: dict(group["weights"] or {}) for name, group in account["config_groups"].items()}
    except (KeyError, TypeError, AttributeError, ValueError):
        raise ValueError("no config_groups that each describe their weights") from None
    for name, weights in groups.items():
        found = {key: weights.get(key) for key in ("type", "num_bits", "strategy", "group_size", "symmetric")}
        kind = found["num_bits"], found["strategy"], found["group_size"]
        is_float = found["type"] == "float" and found["symmetric"] is not False
        if is_float and kind[:2] in ((8, "tensor"), (8, "channel")):
            blocks.has_rows = True
        elif is_float and kind[:2] == (8, "block"):
            size = weights.get("block_structure")
            is_text = isinstance(size, str) and re.fullmatch(r"\d+x\d+", size)
            blocks.sizes.append(_block(list(map(int, str(size).split("x"))) if is_text else size, "block_structure"))
        elif weights and not (is_float and kind in ((8, "group", 32), (4, "group", 32), (4, "tensor_group", 16))):
            raise ValueError(f"the weights {found} in {name}; only FP8, MXFP8, MXFP4 and NVFP4 can be read")


def _block(size: Any, key: str) -> Block:
    if not (isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)):
        raise ValueError(f"a {key} that is not two positive integers: {size}")
    return size[0], size[1]


def _recognize(tensor: Stored, tensors: dict[str, Stored], blocks: _Blocks, dtype: str) -> Quantized | None:
    """Describe the weight of which `tensor` holds the codes, if it does."""
    name, codes, is_packed = tensor.name.removesuffix("_packed"), tensor, tensor.dtype in _PACKED
    if is_gpt_oss := tensor.dtype == "U8" and name.endswith("_blocks") and len(tensor.shape) == 4:
        name = name.removesuffix("_blocks")
        codes = replace(tensor, shape=(*tensor.shape[:2], math.prod(tensor.shape[2:])))
    elif tensor.dtype == "F4" and tensor.shape:  # its header counts the codes, and not the bytes
        codes = replace(tensor, shape=(*tensor.shape[:-1], tensor.shape[-1] // 2))
    scale_names = [f"{name}_scales"] if is_gpt_oss else _scale_names(name)
    scales = next((tensors[each] for each in scale_names if each in tensors), None)
    if _WEIGHT_SCALE.search(name) or name.endswith(("_scale", "_scales", ".scale")):
        return None
    if not (tensor.dtype == "F8_E4M3" or (is_packed and (scales or is_gpt_oss or name.endswith(".weight")))):
        return None
    if scales is None:
        raise ValueError(f"{tensor} has no scale: no shard holds {' or '.join(scale_names)}")
    if name != tensor.name and name in tensors:
        raise ValueError(f"{tensor} is also stored as {name}")
    if len(codes.shape) < 2:
        raise ValueError(f"{tensor} is quantized, so it must be a matrix, got shape {list(tensor.shape)}")

    shape = *codes.shape[:-1], codes.shape[-1] * (2 if is_packed else 1)
    tensor_scale, divides = None, False
    if is_packed and scales.dtype == "F8_E4M3":
        scales, block = _fitted(scales, shape, _Blocks([NVFP4_BLOCK]))
        tensor_scale, divides = _tensor_scale(codes, name, tensors)
    elif scales.dtype in _E8M0:
        scales, block = _fitted(scales, shape, _Blocks([MX_BLOCK] if is_packed else [*blocks.sizes, MX_BLOCK]))
    elif not is_packed and scales.dtype in FLOATS and (blocks.sizes or blocks.has_rows):
        scales, block = _fitted(scales, shape, blocks)
    else:
        raise ValueError(f"{scales} must be F8_E8M0 or U8 for MX, or F8_E4M3 for NVFP4, got {scales.dtype}")
    plain = Entry.of(name, dtype, (shape[0], shape[2], shape[1]) if is_gpt_oss else shape)
    return Quantized(name, dtype, plain.shape, plain.nbytes, codes, scales, block, tensor_scale, divides, is_gpt_oss)


def _scale_names(name: str) -> list[str]:
    """Those of DeepSeek-V3; of compressed-tensors and ModelOpt; of DeepSeek-V4; of Mistral; of a table in parts."""
    names = [f"{name}_scale_inv", f"{name}_scale"]
    if name.endswith(".weight"):
        names += [name.removesuffix("weight") + leaf for leaf in ("scale", "qscale_weight")]
    if table := re.fullmatch(r"(.*)\.shard_\d+\.weight", name):
        names.append(f"{table[1]}.weight_scale")
    return names


def _fitted(scales: Stored, shape: tuple[int, ...], blocks: _Blocks) -> tuple[Stored, Block]:
    """Find the block that gives a weight these scales, and give them the shape of its grid."""
    *stack, rows, columns = shape
    whole = max(rows, 1), max(columns, 1)
    for block in blocks.sizes:
        *_, down, across = own = grid(shape, block)
        if scales.shape in (own, (*stack, down, 1, across, 1)):  # the second is ModelOpt's
            return replace(scales, shape=own), block
    if scales.dtype in FLOATS:
        if scales.shape in ((), (1,)):
            return replace(scales, shape=(1, 1)), whole
        if blocks.has_rows and scales.shape in ((*stack,), (*stack, 1), (*stack, 1, 1)):
            return replace(scales, shape=(*stack, 1, 1)), whole
        if blocks.has_rows and scales.shape in ((*stack, rows), (*stack, rows, 1)):
            return replace(scales, shape=(*stack, rows, 1)), (1, whole[1])
    allowed = [f"{list(grid(shape, block))} in blocks of {block[0]} x {block[1]}" for block in blocks.sizes]
    raise ValueError(
        f"{scales} has shape {list(scales.shape)}, which contradicts the config: a weight of {list(shape)} has "
        + " or ".join([*dict.fromkeys(allowed), *(["one scale or one for each row"] if blocks.has_rows else [])])
    )


def _tensor_scale(codes: Stored, name: str, tensors: dict[str, Stored]) -> tuple[Stored, bool]:
    """Find NVFP4's second scale. ModelOpt stores a factor, and compressed-tensors a divisor."""
    names = {f"{name}_scale_2": False, f"{name}_global_scale": True}
    if table := re.fullmatch(r"(.*)\.shard_\d+\.weight", name):
        names[f"{table[1]}.weight_scale_2"] = False
    scale = next((tensors[each] for each in names if each in tensors), None)
    if scale is None:
        raise ValueError(f"{codes} is NVFP4, but has no scale for the tensor: no shard holds {' or '.join(names)}")
    if scale.dtype not in FLOATS or (count := math.prod(scale.shape)) not in (1, math.prod(codes.shape[:-2])):
        raise ValueError(f"{scale} must be one float for each NVFP4 matrix, got {scale.dtype} {list(scale.shape)}")
    return replace(scale, shape=(count, 1)), names[scale.name]


def _require_plain(tensor: Stored) -> None:
    """Refuse what would be left over in a model whose config no longer explains it."""
    if _UNREADABLE.search(tensor.name):
        raise ValueError(f"{tensor} belongs to a scheme that smooths, reorders or prunes weights, which cannot be read")
    if tensor.dtype == "F8_E8M0" or _WEIGHT_SCALE.search(tensor.name):
        raise ValueError(f"{tensor} is a scale, but no shard holds its quantized weight")
    if tensor.is_quantized:
        raise ValueError(f"{tensor} is {tensor.dtype}, which is no type of the config's scheme")
