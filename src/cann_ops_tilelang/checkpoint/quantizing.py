"""The plan of a quantization."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from cann_ops_tilelang import config
from cann_ops_tilelang.checkpoint import layers
from cann_ops_tilelang.checkpoint.plan import QUANTIZATION, Plan, quantization_of, sections
from cann_ops_tilelang.checkpoint.schemes import MX_BLOCK, Mx, Scheme
from cann_ops_tilelang.checkpoint.shards import Stored
from cann_ops_tilelang.checkpoint.source import CONFIG, Source
from cann_ops_tilelang.checkpoint.steps import Copy, Encode, Step

# The linear layers of these are `Conv1D`, whose weight is [K, N].
_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


def plan_quantizing(source: Source, scheme: Scheme, skip: Sequence[str]) -> Plan:
    _require_plain(source)
    chosen = _named_by(skip, source)
    tensors = source.tensors.values()
    weights = [tensor for tensor in tensors if layers.is_linear(tensor, source) and tensor.name not in chosen]
    ragged = [weight for weight in weights if weight.shape[0] % scheme.block[0] or weight.shape[1] % scheme.block[1]]
    stacks = [tensor for tensor in tensors if layers.is_stack_of_experts(tensor)]
    warnings = []
    if ragged and isinstance(scheme, Mx):
        weights = [weight for weight in weights if weight.shape[1] % MX_BLOCK == 0]
        warnings.append(f"weights whose rows are no multiple of {MX_BLOCK} long stay as they are: {_some(ragged)}")
    elif ragged:
        warnings.append(
            f"weights have partial blocks of {scheme.block[0]} x {scheme.block[1]}, which transformers refuses or "
            f"misreads on the CPU; a block size that divides them avoids that: {_some(ragged)}"
        )
    if left := [stack for stack in stacks if stack.name not in chosen]:
        warnings.append(f"experts that are stacked in one tensor stay as they are: {_some(left)}")
    if not weights:
        raise ValueError("; ".join([f"{source.folder} has no weight of a linear layer left to quantize", *warnings]))

    steps: dict[str, Step] = {tensor.name: Copy(tensor) for tensor in tensors}
    steps |= {weight.name: Encode(weight, scheme) for weight in weights}
    _require_free_names(steps, source)
    skipped = layers.kept_modules(source, weights)
    if isinstance(scheme, Mx):
        warnings += _limits_of_transformers(scheme, weights, source)
    account = scheme.config(skipped, layers.endings(skipped, weights))
    options = {"scheme": repr(scheme), "skip": sorted(chosen), "clamp": config.get_amax_clamp_for_quant("e4m3")}
    return Plan(source, steps, source.config | {QUANTIZATION: account}, options, skipped, warnings)


def _limits_of_transformers(scheme: Mx, weights: list[Stored], source: Source) -> Iterator[str]:
    """The files are right, but its loader of compressed-tensors takes only some."""
    if wide := [weight for weight in weights if weight.dtype != "BF16"]:
        yield f"transformers reads MX weights as bf16, so load the result with dtype=torch.bfloat16: {_some(wide)}"
    names = {weight.name for weight in weights}
    experts = [tensor for tensor in source.tensors.values() if layers.experts_of(tensor) and len(tensor.shape) > 1]
    kept = [expert for expert in experts if expert.name not in names]
    if experts and (kept or scheme.bits == 8):
        yield (
            "transformers may not load this: under MX it expects all routed experts to be quantized, in mxfp4; "
            f"fp8-block has no such limit: {_some(kept or experts)}"
        )


def _require_plain(source: Source) -> None:
    if quantization_of(source.config):
        raise ValueError(
            f"{source.folder} is already quantized: its {CONFIG} has a {QUANTIZATION}; dequantize it first"
        )
    for tensor in source.tensors.values():
        if tensor.is_quantized:
            raise ValueError(f"{source.folder} is already quantized: {tensor} is {tensor.dtype}")
    for section in sections(source.config):
        if (kind := section.get("model_type")) in _TRANSPOSED_MODELS:
            raise ValueError(f"{source.folder} is a {kind} model, whose weights are transposed; no loader could use it")


def _require_free_names(steps: dict[str, Step], source: Source) -> None:
    for name, step in steps.items():
        for entry in step.outputs:
            if entry.name != name and entry.name in source.tensors:
                raise ValueError(f"{source.folder} is already quantized: it has {source.tensors[entry.name]}")


def _named_by(patterns: Sequence[str], source: Source) -> set[str]:
    """Return the tensors in whose name a pattern matches a run of whole parts."""
    chosen: set[str] = set()
    for pattern in patterns:
        names = [
            name
            for name in (*source.tensors, layers.HEAD + layers.WEIGHT)
            if fnmatchcase(f".{name}.", f"*.{pattern}.*")
        ]
        if not names:
            raise ValueError(
                f"the skip pattern {pattern!r} matches no tensor of {source.folder}; it is a glob over whole parts of "
                "a name, such as 'down_proj' or 'layers.0.*_proj'"
            )
        chosen.update(names)
    return chosen


def _some(tensors: list[Stored]) -> str:
    more = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
    return f"{tensors[0].name} {list(tensors[0].shape)}{more}"
