"""Which tensors are the weights of linear layers, and what loaders call the others.

No model is built, so that any architecture can be converted. The names and shapes decide.
"""

import re
from collections.abc import Iterable

from cann_ops_tilelang.checkpoint.plan import sections
from cann_ops_tilelang.checkpoint.shards import FLOATS, Stored
from cann_ops_tilelang.checkpoint.source import Source

WEIGHT, HEAD = ".weight", "lm_head"

# Searched for in a module's name, in lower case.
_KEPT = re.compile(
    r"""
      embed | (^|[._]) (emb|wte|wpe) (\.|$) | (^|\.) shared $ | relative_attention_bias  # embeddings
    | (^|[._]) head $ | (^|\.) (lm_head|score|classifier|qa_outputs|pooler) (\.|$) | ^output $  # output heads
    | norm [^.]* $ | (^|[._]) ln (_\w+|\d*) $  # norms
    | router | (^|\.) (gate|wg|shared_expert_gate) $  # routers
    | (^|[._]) m?hc ([._]|$) | hyper_?connection  # mHC
    | (^|\.) compressor \. | indexer \. (\w+\.)? weights_proj $ | densereludense\.wo $  # transformers has them in fp32
    """,
    re.VERBOSE,
)

# A head that is tied to the embedding is in no file. These are its other names, by a part of the architecture's.
_ENCODER_HEADS = ("cls.predictions.decoder", "lm_head.decoder", "decoder", "generator_lm_head", "vocab_projector")
_TIED_HEADS = {
    "ForMaskedLM": _ENCODER_HEADS,
    "BertForPreTraining": _ENCODER_HEADS,
    "Whisper": ("proj_out",),
    "Moonshine": ("proj_out",),
    "BioGpt": ("output_projection",),
}


def is_linear(tensor: Stored, source: Source) -> bool:
    if not (tensor.name.endswith(WEIGHT) and len(tensor.shape) == 2 and tensor.dtype in FLOATS and tensor.nbytes):
        return False
    module = tensor.name.removesuffix(WEIGHT)
    is_in_a_layer = any(part.isdigit() for part in module.split("."))
    has_a_row_per_token = any(section.get("vocab_size") == tensor.shape[0] for section in sections(source.config))
    return not _KEPT.search(module.lower()) and (is_in_a_layer or not has_a_row_per_token)


def is_stack_of_experts(tensor: Stored) -> bool:
    return len(tensor.shape) == 3 and "experts." in tensor.name


def experts_of(tensor: Stored) -> str | None:
    """Return the module of all of a layer's routed experts, which transformers has as one, if `tensor` is in it."""
    found = re.match(r"(.*\bexperts)\.", tensor.name)
    return found[1] if found else None


def kept_modules(source: Source, weights: list[Stored]) -> list[str]:
    """Name the weights and matrices that are not among `weights`: by their module, if they are all of it."""
    architectures, quantized = str(source.config.get("architectures")), {weight.name for weight in weights}
    names = {HEAD, *(head for part, heads in _TIED_HEADS.items() if part in architectures for head in heads)}
    quantized_experts = set(map(experts_of, weights))
    for tensor in source.tensors.values():
        if tensor.name in quantized or not (tensor.name.endswith(WEIGHT) or len(tensor.shape) > 1):
            continue
        if (experts := experts_of(tensor)) and experts not in quantized_experts:
            names.add(experts)
        if not (experts and is_stack_of_experts(tensor)):
            names.add(tensor.name.removesuffix(WEIGHT))
    return sorted(names)


def endings(kept: Iterable[str], weights: list[Stored]) -> list[str]:
    """Return, of each kept module, the fewest last parts that tell it from the modules of `weights`.

    transformers moves the first parts of many names as it loads, such as `vision_tower` to `model.vision_tower`.
    """
    taken = {ending for weight in weights for ending in _endings(weight.name.removesuffix(WEIGHT))}
    free = ([ending for ending in _endings(name) if ending not in taken] for name in kept)
    return sorted({own[0] for own in free if own})


def _endings(name: str) -> list[str]:
    """The shortest comes first. A number alone says nothing."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts))) if not parts[start].isdigit()]
