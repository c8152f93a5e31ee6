"""The sliding window as indices, in place of a mask over all pairs of tokens.

transformers still decides who sees whom, from the padding, the cache and packed positions. It hands that rule to a
function in its registry of masks, and ours asks it only about the pairs within the window.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as plain

from cann_ops_tilelang.integrations.transformers.parts.base import DEVICES, has_foreign, is_original, is_wrapped
from cann_ops_tilelang.runtime import check

INDICES, DENSE = "sliding_indices", "sliding_attention"
_KEYS = "sliding_keys"
_NAME = "cann_ops_tilelang_window"
# The functions of transformers' module whose work sparse attention does.
_BYPASSED = (
    *("eager_attention_forward", "repeat_kv", "apply_rotary_pos_emb", "rotate_half", "build_selection_mask"),
    *("compress_kv", "prepare_compression_groups", "select_compression_indices", "select_topk_indices"),
    *("create_sliding_window_causal_mask", "create_compression_mask"),
)
_PARAMETERS = list(inspect.signature(plain.DeepseekV4Model.forward).parameters)[1:]


class Masks(dict[str, Tensor]):
    """The masks of one forward. Whoever asks for the dense one gets it, and attention then heeds that instead."""

    def __missing__(self, name: str) -> Tensor:
        if name != DENSE:
            raise KeyError(name)
        indices, keys = self[INDICES], self[_KEYS]
        mask = keys.new_full((*indices.shape[:2], len(keys) + 1), torch.finfo(keys.dtype).min)
        self[name] = mask.scatter_(2, indices.long() + 1, 0)[:, None, :, 1:]
        return self[name]


class _Rule:
    """Stands in for the model's config, which other models may share, and names our function in the registry."""

    _attn_implementation = _NAME

    def __init__(self, sliding_window: int) -> None:
        self.sliding_window = sliding_window


def hindrance(model: Any) -> str:
    """Say why a model needs transformers' own masks, whatever its arguments."""
    if model.config._attn_implementation != "eager" or "eager" in plain.ALL_ATTENTION_FUNCTIONS:
        return "the model has its own attention function"
    for name in _BYPASSED:
        if not is_original(getattr(plain, name)):
            return f"{name} has been replaced"
    if is_wrapped(model) or has_foreign([*model._forward_pre_hooks.values(), *model._forward_hooks.values()]):
        return "a hook or a wrapper on the base model may use the masks"
    if any(map(_shows_keywords, model.layers)):
        return "a hook or a wrapper on a layer may use the masks"
    return ""


def _shows_keywords(module: Any) -> bool:
    """Tell whether a user's code sees the keywords of a layer or of its attention."""
    hooks = [module._forward_pre_hooks[key] for key in module._forward_pre_hooks_with_kwargs]
    hooks += [module._forward_hooks[key] for key in module._forward_hooks_with_kwargs]
    attention = module._modules.get("self_attn")
    return has_foreign(hooks) or is_wrapped(module) or (attention is not None and _shows_keywords(attention))


def replace_mask(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Before a model's forward, give it `Masks` for its `attention_mask`, if sparse attention can honour the call."""
    given, config = dict(zip(_PARAMETERS, arguments, strict=False)) | keywords, model.config
    padding, embeddings, ids = given.get("attention_mask"), given.get("inputs_embeds"), given.get("input_ids")
    source: Any = ids if embeddings is None else embeddings
    dtype = (model if embeddings is None else embeddings).dtype
    cache, positions = given.get("cache", given.get("past_key_values")), given.get("position_ids")
    if not (
        (padding is None or (isinstance(padding, Tensor) and padding.ndim == 2))
        and (ids is None) != (embeddings is None)
        and source.device.type in DEVICES
        and dtype in check.ACTIVATIONS
        and (padding is None or cache is not None or padding.shape == source.shape[:2])
        and given.get("is_causal", getattr(config, "is_causal", True)) in (True, None)
        and not given.get("output_attentions", config.output_attentions)
        and not hindrance(model)
    ):
        return None

    wants_cache = config.use_cache if given.get("use_cache") is None else given["use_cache"]
    if wants_cache and not (model.gradient_checkpointing and model.training and torch.is_grad_enabled()):
        positions = None  # transformers looks for packed sequences only where there is no cache
    tokens = source.new_empty(*source.shape[:2], 0, dtype=dtype)
    rule = _Rule(config.sliding_window)
    masks = masking_utils.create_sliding_window_causal_mask(rule, tokens, padding, cache, positions)
    if masks is None:  # a paged cache
        return None
    if set(config.layer_types) != {DENSE}:
        masks["compression"] = masking_utils.create_compression_mask(config, tokens, padding, cache)
    if len(arguments) > 1:
        return (arguments[0], masks, *arguments[2:]), keywords
    return arguments, keywords | {"attention_mask": masks}


def _indices(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None,
    local_size: int,
    dtype: torch.dtype,
    device: torch.device,
    **_: Any,
) -> Masks:
    """For each query, list the last `local_size` keys as the cache will return them, or -1 for those not seen."""
    sequences = torch.arange(batch_size, device=device)[:, None, None]
    queries = torch.arange(q_length, device=device)[None, :, None] + q_offset
    wanted = queries + torch.arange(1 - local_size, 1, device=device)
    keys = wanted.clamp(kv_offset, kv_offset + kv_length - 1)
    is_seen = (keys == wanted) & mask_function(sequences, 0, queries, keys)
    if attention_mask is not None:
        is_seen = is_seen & masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)[sequences, keys]
    indices = (keys - kv_offset).int().where(is_seen, -1).expand(batch_size, -1, -1)
    return Masks({INDICES: indices.contiguous(), _KEYS: torch.empty(kv_length, 0, dtype=dtype, device=device)})


masking_utils.AttentionMaskInterface.register(_NAME, _indices)
