"""What a tensor's name and shape tell. These rules hold for every model, and are all that is known of some."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from cann_ops_tilelang.checkpoint import configs
from cann_ops_tilelang.checkpoint.configs import Config
from cann_ops_tilelang.checkpoint.shards import FLOATS, Entry

WEIGHT, HEAD = ".weight", "lm_head"

# Searched for in a module's name, in lower case. Some are linear layers to transformers, but not to vLLM.
_ALWAYS_KEPT = re.compile(
    r"""
      embed | (^|[._]) (emb|wte|wpe) (\.|$) | (^|\.) shared $ | relative_attention_bias  # embeddings
    | (^|[._]) heads? (\.\d+)? $ | (^|\.) (lm_head|score|classifier|qa_outputs|pooler) (\.|$) | ^output $  # heads
    | norm [^.]* $ | (^|[._]) ln (_\w+|\d*) $  # norms
    | router | (^|\.) (gate|wg|shared_expert_gate|coefficient|block_sparse_moe\.gate\..*) $  # routers
    | (^|[._]) m?hc ([._]|$) | hyper_?connection  # mHC
    | (^|\.) compressor \. | indexer \. (\w+\.)? weights_proj $  # parts of DeepSeek's attention
    | (^|\.) (eh_proj|e_proj|h_proj) $ | (mtp|nextn) .* \. (fc|input_proj|linear_proj|main_proj) $  # MTP
    | (^|[._]) (lora_[ab]|lora_embedding) (\.|$)  # adapters
    """,
    re.VERBOSE,
)
_TOWER = re.compile(
    r"vision|visual|(^|[._])(vit|vpm|audio|speech|image|video|img|mm)([._])|projector|merger|connector|resampler|aligner"
)
# Where no model can be built: tables, and the layers whose weights the models that we know use without calling them.
_PERHAPS_NOT_CALLED = re.compile(
    r"table|lookup|codebook|ngram|(^|[._])(pos|positions?|bias)(_\w+)?$|conv|densereludense\.wo$"
    r"|(^|\.)(dt_proj|x_proj)$|(mixer|mamba)\.out_proj$"
)
_PROJECTION = re.compile(r"proj|fc|dense|lin|qkv|query|key|value|^(up|down|c_attn|w_?pack|[qkvo]|w\w{1,4})$")
_TABLE_SIZES = re.compile(r"vocab_size|max_position|n_positions|codebook_size")

FUSED = {
    "qkv_proj": (("q_proj", "k_proj", "v_proj"), ("query", "key", "value")),
    "wqkv": (("wq", "wk", "wv"),),
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3"), ("c_fc_0", "c_fc_1"), ("wi_0", "wi_1")),
    "fused_qkv_a_proj": (("q_a_proj", "kv_a_proj_with_mqa"),),
    "fused_wqa_wkv": (("wq_a", "wkv"),),
    "in_proj_qkvz": (("in_proj_qkv", "in_proj_z"),),
    "in_proj_ba": (("in_proj_b", "in_proj_a"),),
}
"""The layers that vLLM joins into one, under its name for that."""
_FUSED_INTO = {part: whole for whole, sets in FUSED.items() for parts in sets for part in parts}

# A head that is tied to the embedding is in no file. These are its other names, by a part of the architecture's.
_BERT_HEAD = "cls.predictions.decoder"
_ENCODER_HEADS = (_BERT_HEAD, "lm_head.decoder", "decoder", "generator_lm_head", "vocab_projector")
_TIED_HEADS = {
    "ForMaskedLM": _ENCODER_HEADS,
    "BertForPreTraining": _ENCODER_HEADS,
    "Whisper": ("proj_out",),
    "Moonshine": ("proj_out",),
    "BioGpt": ("output_projection",),
}
_HEADS_BY_BIAS = {
    "cls.predictions.bias": _BERT_HEAD,
    "lm_head.bias": "lm_head.decoder",
    "generator_lm_head.bias": "generator_lm_head",
}

# The sweep over architectures finds these.
_MISLEADING = (
    *("ergo", "falcon", "gpt_neox_japanese", "hrm_text", "lara_mini", "modernbert-decoder", "phimoe", "rwkv"),
    *("inkling2*", "trocr", "xlm", "zamba*"),
)
_MISLEADING_IN_FP8 = ("granitemoe*", "lfm2_moe", "nemotron_h")
_MISLEADING_OTHERWISE = (
    *("axk2", "bailing_hybrid", "blt", "ctrl", "gpt_bigcode", "kimi_linear", "llama4*", "nanochat"),
    *("deepseek_v4", "hy_v4*", "olmo_hybrid", "recurrent_gemma", "xlnet", "xlstm"),
)


def module_of(name: str) -> str:
    return name.removesuffix(WEIGHT)


def is_matrix(tensor: Entry) -> bool:
    return tensor.name.endswith(WEIGHT) and len(tensor.shape) == 2 and tensor.dtype in FLOATS and tensor.nbytes > 0


def is_stack_of_experts(tensor: Entry) -> bool:
    return len(tensor.shape) == 3 and "experts." in tensor.name and not tensor.name.endswith("bias")


def experts_of(name: str) -> str | None:
    """Return the module of all of a layer's routed experts, if `name` is in it."""
    found = re.match(r"(.*\bexperts)\.", name)
    return found[1] if found else None


def fused_module(name: str) -> str:
    """Return the module into which vLLM loads a weight."""
    parent, dot, leaf = module_of(name).rpartition(".")
    return parent + dot + _FUSED_INTO.get(leaf, leaf)


def within_its_layer(name: str) -> str | None:
    """Return a module's name within a numbered layer, if it is in one, with any further number left out."""
    found = re.search(r"(?:^|\.)\d+\.(.+)", module_of(name))
    return re.sub(r"\b\d+\b", "#", found[1]) if found else None


def candidates(tensors: Iterable[Entry]) -> list[str]:
    """Name the matrices that belong to the layers of the main model, and are of no kind that always stays."""
    matrices = [
        each.name for each in tensors if is_matrix(each) and not _ALWAYS_KEPT.search(module_of(each.name).lower())
    ]
    layered = [name for name in matrices if within_its_layer(name)] or matrices
    # In a model that only sees or hears, that is the main model.
    return [name for name in layered if not _TOWER.search(name.lower())] or layered


def surely_linear(names: list[str], tensors: Mapping[str, Entry], config: Config, is_strict: bool) -> list[str]:
    """Leave out what may be a table or be used without a call. If strict, that is all that is no projection by name."""
    sizes = [value for each in configs.sections(config) for key, value in each.items() if _TABLE_SIZES.search(key)]
    widths = {tensors[name].shape[1] for name in names}

    def may_be_a_table(name: str) -> bool:
        rows = tensors[name].shape[0]
        is_suspect = is_strict or (rows in sizes and rows not in widths)
        return is_suspect and not _PROJECTION.search(module_of(name).rpartition(".")[2].lower())

    return [name for name in names if not (_PERHAPS_NOT_CALLED.search(module_of(name).lower()) or may_be_a_table(name))]


def is_transposed(name: str, tensors: Mapping[str, Entry]) -> bool:
    """Tell by its bias whether a matrix is `[K, N]`, as in GPT-2."""
    bias, (rows, columns) = tensors.get(module_of(name) + ".bias"), tensors[name].shape
    return bias is not None and rows != columns and bias.shape == (columns,)


def continuing(further: Iterable[str], quantized: list[str]) -> list[str]:
    """Choose, of weights that the model itself does not load, those of further layers like its own.

    Servers build the layers of multi-token prediction as they build the others.
    """
    kinds = set(map(within_its_layer, quantized))
    lists = {re.split(r"\d+\.", name)[0] for name in quantized}
    return [
        name
        for name in further
        if within_its_layer(name.replace(".mtp_block.", ".")) in kinds
        and (re.search("mtp|nextn", name) or re.split(r"\d+\.", name)[0] in lists)
    ]


def kept_modules(tensors: Iterable[Entry], quantized: set[str]) -> set[str]:
    """Name the weights and matrices that are not quantized: by their module, if they are all of it."""
    names, quantized_experts = {HEAD}, set(map(experts_of, quantized))
    for tensor in tensors:
        if tensor.name in quantized or not (tensor.name.endswith(WEIGHT) or len(tensor.shape) > 1):
            continue
        if (experts := experts_of(tensor.name)) and experts not in quantized_experts:
            names.add(experts)
        if not (experts and is_stack_of_experts(tensor)):
            names.add(module_of(tensor.name))
    return names


def tied_heads(config: Config, tensors: Mapping[str, Entry]) -> list[str]:
    architectures = str(config.get("architectures"))
    heads = [head for part, heads in _TIED_HEADS.items() if part in architectures for head in heads]
    return heads + [head for bias, head in _HEADS_BY_BIAS.items() if bias in tensors]


def mislead(config: Config, is_fp8: bool) -> bool:
    """Tell whether this is one of the architectures of transformers for which names are known not to suffice."""
    kinds = (*_MISLEADING, *(_MISLEADING_IN_FP8 if is_fp8 else _MISLEADING_OTHERWISE))
    return any(fnmatchcase(kind, pattern) for kind in configs.model_types(config) for pattern in kinds)


def endings(modules: Iterable[str], others: Iterable[str]) -> list[str]:
    """Return, of each module, the fewest last parts that tell it from all the others.

    Loaders move the first parts of many names, such as `vision_tower` to `model.vision_tower`.
    """
    taken = {ending for other in others for ending in _endings(other)}
    free = ([ending for ending in _endings(name) if ending not in taken] for name in modules)
    return sorted({own[0] for own in free if own})


def _endings(name: str) -> list[str]:
    """The shortest comes first. A number alone says nothing."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts))) if not parts[start].isdigit()]
