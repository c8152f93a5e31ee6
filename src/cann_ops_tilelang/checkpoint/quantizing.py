"""The plan of a quantization: which tensors are the weights of linear layers.

No model is built, so that any architecture can be converted. The names and shapes decide.
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from cann_ops_tilelang import config
from cann_ops_tilelang.checkpoint.plan import QUANTIZATION, Plan, quantization_of, sections
from cann_ops_tilelang.checkpoint.schemes import MX_BLOCK, Mx, Scheme
from cann_ops_tilelang.checkpoint.shards import FLOATS, Stored
from cann_ops_tilelang.checkpoint.source import CONFIG, Source
from cann_ops_tilelang.checkpoint.steps import Copy, Encode, Step

_WEIGHT, _HEAD = ".weight", "lm_head"

# Searched for in a module's name, in lower case.
_KEPT = re.compile(
    r"""
      embed | (^|[._]) (emb|wte|wpe) (\.|$) | (^|\.) shared $ | relative_attention_bias  # embeddings
    | (^|[._]) head $ | (^|\.) (lm_head|score|classifier|qa_outputs|pooler) (\.|$) | ^output $  # output heads
    | norm [^.]* $ | (^|[._]) ln (_\w+|\d*) $  # norms
    | router | (^|\.) (gate|wg|shared_expert_gate) $  # routers
    | (^|[._]) m?hc ([._]|$) | hyper_?connection  # mHC
    """,
    re.VERBOSE,
)

# The linear layers of these are `Conv1D`, whose weight is [K, N].
_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


def plan_quantizing(source: Source, scheme: Scheme, skip: Sequence[str]) -> Plan:
    _require_plain(source)
    chosen = _named_by(skip, source)
    tensors = source.tensors.values()
    weights = [tensor for tensor in tensors if _is_linear(tensor, source) and tensor.name not in chosen]
    ragged = [weight for weight in weights if weight.shape[0] % scheme.block[0] or weight.shape[1] % scheme.block[1]]
    stacks = [tensor for tensor in tensors if _is_stack_of_experts(tensor)]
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
    skipped = _listed([step.tensor for step in steps.values() if isinstance(step, Copy)])
    options = {"scheme": repr(scheme), "skip": sorted(chosen), "clamp": config.get_amax_clamp_for_quant("e4m3")}
    return Plan(source, steps, source.config | {QUANTIZATION: scheme.config(skipped)}, options, skipped, warnings)


def _listed(kept: list[Stored]) -> list[str]:
    """Name the weights and matrices that stay, as loaders know them: by their module, if they are all of it."""
    names = {_HEAD}  # one that is tied to the embedding is in no file
    for tensor in kept:
        if _is_stack_of_experts(tensor):
            names.add(tensor.name.rpartition("experts.")[0] + "experts")
        elif tensor.name.endswith(_WEIGHT) or len(tensor.shape) > 1:
            names.add(tensor.name.removesuffix(_WEIGHT))
    return sorted(names)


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
        names = [name for name in (*source.tensors, _HEAD + _WEIGHT) if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not names:
            raise ValueError(
                f"the skip pattern {pattern!r} matches no tensor of {source.folder}; it is a glob over whole parts of "
                "a name, such as 'down_proj' or 'layers.0.*_proj'"
            )
        chosen.update(names)
    return chosen


def _is_linear(tensor: Stored, source: Source) -> bool:
    if not (tensor.name.endswith(_WEIGHT) and len(tensor.shape) == 2 and tensor.dtype in FLOATS and tensor.nbytes):
        return False
    module = tensor.name.removesuffix(_WEIGHT)
    is_in_a_layer = any(part.isdigit() for part in module.split("."))
    has_a_row_per_token = any(section.get("vocab_size") == tensor.shape[0] for section in sections(source.config))
    return not _KEPT.search(module.lower()) and (is_in_a_layer or not has_a_row_per_token)


def _is_stack_of_experts(tensor: Stored) -> bool:
    return len(tensor.shape) == 3 and "experts." in tensor.name


def _some(tensors: list[Stored]) -> str:
    more = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
    return f"{tensors[0].name} {list(tensors[0].shape)}{more}"
