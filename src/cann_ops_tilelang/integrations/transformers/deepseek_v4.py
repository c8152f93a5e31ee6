"""DeepSeek-V4 of Hugging Face transformers, 5.8.1 or later, on this library's hyper-connections.

A patched module keeps its identity, parameters and hooks, and only changes its class for a subclass. The subclasses
keep the names too, by which transformers, accelerate and FSDP find the modules that must not be split.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as plain

from cann_ops_tilelang.nn import functional

_Model = TypeVar("_Model", bound=torch.nn.Module)


def patch(model: _Model) -> _Model:
    """Switch the DeepSeek-V4 layers of `model` to this library's kernels, in place, and return it.

    Its state dict and other models stay as they are, and a second call changes nothing. The model runs in bf16 or fp32.

    Raises:
        ValueError: The model has no such layer, or something else has replaced one's `forward`. Nothing is changed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    kinds = tuple(_PATCHED)
    found: dict[str, Any] = {name: module for name, module in model.named_modules() if isinstance(module, kinds)}
    if not found:
        raise ValueError(f"{type(model).__name__} has no DeepseekV4 layer or hyper-connection to patch")
    for name, module in found.items():
        is_known = type(module) in (*_PATCHED, *_PATCHED.values())
        if not is_known or ("forward" in vars(module) and not hasattr(module, "_old_forward")):
            raise ValueError(f"{name or 'the model'} is subclassed or has its own forward; patch before wrapping it")
    for module in found.values():
        module.__class__ = _PATCHED.get(type(module), type(module))
        if hasattr(module, "_old_forward"):  # accelerate's hook calls this, which is bound to the old class's function
            module._old_forward = MethodType(type(module).forward, module)
    return model


class DeepseekV4HyperConnection(plain.DeepseekV4HyperConnection):
    def forward(self, hidden_streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return functional.mhc_pre(
            hidden_streams,
            self.fn,
            self.scale,
            self.base,
            sinkhorn_iters=self.hc_sinkhorn_iters,
            eps=self.hc_eps,
            norm_eps=_eps(self.input_norm),
        )


class DeepseekV4HyperHead(plain.DeepseekV4HyperHead):
    def forward(self, x: Tensor) -> Tensor:
        norm_eps = _eps(self.input_norm)
        return functional.mhc_head(x, self.hc_fn, self.hc_scale, self.hc_base, eps=self.eps, norm_eps=norm_eps)


class DeepseekV4DecoderLayer(plain.DeepseekV4DecoderLayer):
    """The plain layer does the final mixes itself, as `comb.mT @ residual`, which is the order of `mhc_post`."""

    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None, **kwargs: Any) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return self.self_attn(hidden_states=self.input_layernorm(x), **kwargs)[0]

        def feed_forward(x: Tensor) -> Tensor:
            return self.mlp(self.post_attention_layernorm(x), input_ids=input_ids)

        return _connect(self.ffn_hc, feed_forward, _connect(self.attn_hc, attend, hidden_states))


_PATCHED: dict[type, type] = {
    plain.DeepseekV4HyperConnection: DeepseekV4HyperConnection,
    plain.DeepseekV4HyperHead: DeepseekV4HyperHead,
    plain.DeepseekV4DecoderLayer: DeepseekV4DecoderLayer,
}


def _connect(connection: torch.nn.Module, sublayer: Callable[[Tensor], Tensor], residual: Tensor) -> Tensor:
    post, comb, x = connection(residual)
    return functional.mhc_post(sublayer(x), residual, post, comb)


def _eps(norm: Any) -> float:
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon  # its name in later releases
