"""The steps that a stand-in takes. Between them they need every kernel that the model does at any token count."""

import inspect
from typing import Any, NamedTuple

import torch

from cann_ops_tilelang import config

# Launchers choose between kernels for few rows and for many.
_FEW_TOKENS, _MANY_TOKENS, _MOST_TOKENS = 2, 256, 1 << 15
_MANY_ROWS = 64
# An indexer has nothing to choose until there are more compressed entries than it takes.
_TOKENS_FOR_EACH_CHOICE = 8


class Use(NamedTuple):
    """How a model is called."""

    trains: bool
    autocast: torch.dtype | None = None


def run(model: Any, use: Use, *, evaluates: bool = False) -> None:
    """Take training steps, or else prefill and decode. With `evaluates`, the latter also computes a loss."""
    for tokens in (_FEW_TOKENS, _many_tokens(model)):
        ids = torch.zeros(1, tokens, dtype=torch.int64, device="cpu")
        labels = {"labels": ids} if (use.trains or evaluates) and _takes_token_labels(model) else {}
        with torch.set_grad_enabled(use.trains), torch.autocast("cpu", use.autocast, use.autocast is not None):
            outputs = model(input_ids=ids, **labels, use_cache=not use.trains, return_dict=True)
            name = next((name for name in ("cache", "past_key_values") if name in list(outputs)), None)
            if name and not (use.trains or model.config.is_encoder_decoder):
                model(input_ids=ids[:, :1], **{name: outputs[name]}, use_cache=True)
        if use.trains and outputs[0].requires_grad:
            outputs[0].sum().backward()


def _many_tokens(model: Any) -> int:
    settings = model.config.get_text_config()
    wanted = [_MANY_TOKENS, _TOKENS_FOR_EACH_CHOICE * (getattr(settings, "index_topk", None) or 0)]
    if config.thread_state.simulated:  # an accelerator's launchers go by the rows of the average expert
        experts = max(getattr(module, "num_experts", None) or 0 for module in model.modules())
        wanted.append(_MANY_ROWS * experts // (getattr(settings, "num_experts_per_tok", None) or 1))
    return min(max(wanted), _MOST_TOKENS)


def _takes_token_labels(model: Any) -> bool:
    return model.can_generate() and "labels" in inspect.signature(model.forward).parameters
