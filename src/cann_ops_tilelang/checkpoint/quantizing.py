"""The plan of a quantization."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.checkpoint import accounts, configs, formats, names
from cann_ops_tilelang.checkpoint.configs import Config
from cann_ops_tilelang.checkpoint.encodings import Encoding
from cann_ops_tilelang.checkpoint.plan import Plan
from cann_ops_tilelang.checkpoint.schemes import SCHEMES, Scheme, scheme_named
from cann_ops_tilelang.checkpoint.selection import Model, Refusal, Selection
from cann_ops_tilelang.checkpoint.shards import FLOATS, Entry, Stored
from cann_ops_tilelang.checkpoint.source import Source
from cann_ops_tilelang.checkpoint.steps import Cast, Encode, Step, unquantized
from cann_ops_tilelang.checkpoint.weights import Part, Quantized, Weight


def plan_quantizing(source: Source, scheme: Scheme, skip: Sequence[str]) -> Plan:
    plain = {name: configs.without_quantization(each) for name, each in source.configs.items()}
    weights: Mapping[str, Stored | Quantized] = source.tensors
    if formats.is_quantized(source):
        weights = formats.read_weights(source, "BF16")
        plain = {name: configs.with_dtype(each, torch.bfloat16) for name, each in plain.items()}
    elif found := next((tensor for tensor in source.tensors.values() if tensor.is_quantized), None):
        raise ValueError(
            f"{source.folder} is already quantized: {found} is {found.dtype}, but its config has no scheme"
        )

    skipped = _named_by(skip, weights, source)
    unlisted = {source.folder / name for name, shard in source.shards.items() if not shard.is_listed}
    model = Model(
        plain[configs.CONFIG], weights, {name for name, each in weights.items() if each.inputs[0].path in unlisted}
    )
    try:
        selection = model.select(scheme, skipped)
    except Refusal as cause:
        advice = _advice(model, scheme, skipped)
        raise ValueError(f"{source.folder} cannot be converted to {scheme.name}: {cause}. {advice}") from None

    steps = _steps(weights, model, selection)
    outputs = Counter(entry.name for step in steps for entry in step.outputs)
    if taken := [name for name, count in outputs.items() if count > 1]:
        raise ValueError(f"{source.folder} is already quantized: it has {weights[taken[0]]}")
    fields, listed = accounts.describe(model, selection)
    new = {name: _with_loading_dtype(each, model, selection) | fields for name, each in plain.items()}
    options = scheme.options() | {"skip": sorted(skipped), "clamp": config.get_amax_clamp_for_quant("e4m3")}
    return Plan(source, steps, new, options, listed, list(_notes(model, selection)))


def _named_by(patterns: Sequence[str], weights: Mapping[str, Entry], source: Source) -> set[str]:
    """Return the tensors in whose name a pattern matches a run of whole parts."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = [name for name in (*weights, names.HEAD + names.WEIGHT) if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not found:
            raise ValueError(
                f"the skip pattern {pattern!r} matches no tensor of {source.folder}; it is a glob over whole parts of "
                "a name, such as 'down_proj' or 'layers.0.*_proj'"
            )
        chosen.update(found)
    return chosen


def _advice(model: Model, refused: Scheme, skipped: set[str]) -> str:
    """Name the options under which the model does convert."""

    def working(name: str, skipped: set[str]) -> list[str]:
        try:
            block = model.select(scheme_named(name, None, None, None), skipped).scheme.block
        except Refusal:
            return []
        return [f"--scheme {name}" + (f" --block {block}" if block and name == refused.name else "")]

    options = [each for name in sorted(SCHEMES, key=refused.name.__ne__) for each in working(name, skipped)]
    if skipped:
        options += [f"{each} without --skip" for each in working(refused.name, set())]
    return f"It converts with {', or '.join(options)}" if options else "No other scheme can take it either"


def _steps(weights: Mapping[str, Stored | Quantized], model: Model, selection: Selection) -> list[Step]:
    pairs: list[tuple[Weight, Encoding | None]] = []
    for name, weight in weights.items():
        encoding = selection.encodings.get(name)
        parts: list[Weight] = list(_experts(weight, model.expert_names(name))) if encoding else []
        pairs += [(each, encoding) for each in parts or [weight]]
    # vLLM has one scale for a fused layer's tensor.
    peers = defaultdict(list)
    for each, encoding in pairs:
        if encoding and encoding.has_tensor_scale:
            peers[names.fused_module(each.name)].append(each)
    return [
        Encode(each, encoding, tuple(peers[names.fused_module(each.name)]))
        if encoding
        else _kept(weights[each.name], model, selection)
        for each, encoding in pairs
    ]


def _kept(weight: Stored | Quantized, model: Model, selection: Selection) -> Step:
    """In a quantized model, transformers does not cast to the model's dtype what it joins or reorders."""
    architecture = model.architecture
    if (
        architecture
        and isinstance(weight, Stored)
        and weight.dtype in FLOATS
        and architecture.is_converted(weight.name)
    ):
        usual = weight.dtype if selection.scheme.is_fp8 else "BF16"
        if (dtype := "F32" if architecture.is_always_fp32(weight.name) else usual) != weight.dtype:
            return Cast(weight, dtype)
    return unquantized(weight)


def _experts(stack: Stored | Quantized, parts: tuple[str, ...]) -> Iterator[Part]:
    """Take a stack apart: loaders find the scales of experts only beside each one's own matrices."""
    for number in range(stack.shape[0] * len(parts) if parts else 0):
        expert, part = divmod(number, len(parts))
        name = f"{names.experts_of(stack.name)}.{expert}.{parts[part]}{names.WEIGHT}"
        entry = Entry.of(name, stack.dtype, (stack.shape[1] // len(parts), stack.shape[2]))
        yield Part(name, entry.dtype, entry.shape, entry.nbytes, stack, number * entry.shape[0])


def _with_loading_dtype(plain: Config, model: Model, selection: Selection) -> Config:
    """compressed-tensors decodes only to bf16. And where a config names no dtype, transformers would take a scale's."""
    if not model.is_for_transformers:
        return plain
    is_named = plain.get("dtype") or plain.get("torch_dtype")
    if selection.scheme.is_fp8 and is_named:
        return plain
    own = FLOATS[model.tensors[next(iter(selection.encodings))].dtype]
    return configs.with_dtype(
        plain if is_named else plain | {"dtype": None}, own if selection.scheme.is_fp8 else torch.bfloat16
    )


def _notes(model: Model, selection: Selection) -> Iterator[str]:
    """Say what was decided for the user."""
    scheme = selection.scheme
    if not model.architecture:
        yield "names and shapes decided what is quantized, since no model of transformers was built"
    if scheme.is_fp8:
        yield f"the blocks are {scheme.block} x {scheme.block}"
    experts = {encoding for name, encoding in selection.encodings.items() if names.experts_of(name)}
    if not scheme.is_fp8 and experts - {scheme.dense}:
        own = "MXFP4" if scheme.dense.bits == 4 else "FP8 with a scale for each row"
        yield f"the routed experts are {own}, since transformers misreads them in {scheme.name}"
    causes = defaultdict(list)
    for name, cause in selection.kept.items():
        causes[cause].append(name)
    total = sum(math.prod(model.tensors[name].shape) for name in (*selection.kept, *selection.encodings))
    for cause, kept in causes.items():
        share = sum(math.prod(model.tensors[name].shape) for name in kept) / total
        more = f" and {len(kept) - 1} more" if len(kept) > 1 else ""
        yield f"{share:.1%} of the layers' weights stay, since {cause}: {kept[0]}{more}"
