"""Dense attention. Its forward stays transformers' own, and finds our functions in place of its module's."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from cann_ops_tilelang.attention.operands import WIDEST_SPAN_HEAD
from cann_ops_tilelang.attention.span_attention import span_attention_forward
from cann_ops_tilelang.integrations.transformers.parts import products
from cann_ops_tilelang.integrations.transformers.parts.base import (
    Forward,
    Part,
    fits,
    is_on_cpu,
    is_original,
    with_globals,
)
from cann_ops_tilelang.nn.functional import rope
from cann_ops_tilelang.nn.functional.common import autocast, needs_gradient

_ROTATIONS = {"apply_rotary_pos_emb": False, "apply_rotary_pos_emb_interleave": True}
"""With whether they pair neighbours."""
_UNUSUAL = "position_bias", "s_aux", "softcap"
_FEWEST_QUERIES = 16  # they lie along a vector


class DenseAttention(Part):
    role = "RoPE and dense attention"

    @classmethod
    def forward_for(cls, plain: Forward, **options: Any) -> Forward:
        names = inspect.unwrap(plain).__globals__
        own = {name: functools.partial(_rotate, names, name) for name in _ROTATIONS if name in names}
        return with_globals(plain, **own, ALL_ATTENTION_FUNCTIONS=_Functions(names))


def _rotate(names: dict[str, Any], name: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Take `(batch, heads, tokens, D)`, and angles `(batch or 1, tokens, D)` whose halves are equal."""
    plain, half = names[name], cos.shape[-1] // 2
    is_replaced = not (is_original(plain) and is_original(names["rotate_half"]))
    if is_replaced or not (fits(q, k) and cos.ndim == 3 and q.shape[-2:] == cos.shape[1:]) or needs_gradient(cos, sin):
        return plain(q, k, cos, sin)
    table = torch.cat([cos[..., :half], sin[..., :half]], -1).float()
    rotated = [rotate(x.transpose(1, 2), table, _ROTATIONS[name]).transpose(1, 2) for x in (q, k)]
    if _ROTATIONS[name]:  # the cache holds the first of each pair, and then the second
        rotated = [x.unflatten(-1, (half, 2)).mT.flatten(-2) for x in rotated]
    return tuple(rotated)


def rotate(x: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    """Rotate `(batch, tokens, heads, R)` by a row for each token, `(batch or 1, tokens, R)`."""
    if len(table) == 1:
        return rope(x, table[0], interleaved=interleaved)
    return rope(x.flatten(0, 1), table.flatten(0, 1), interleaved=interleaved).view(x.shape)


class _Functions:
    """Stands in for transformers' registry of attention functions."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names

    def get_interface(self, name: str, _: Forward) -> Forward:
        """The default that it is given comes from a copy of the module's names, and may have been replaced since."""
        function = self._names["ALL_ATTENTION_FUNCTIONS"].get_interface(name, self._names["eager_attention_forward"])
        if name == "sdpa" and function is sdpa_attention_forward:
            return _attend
        return functools.partial(_widened, function) if name == "eager" else function


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor | None, ...]:
    """Take `(batch, heads, tokens, D)`. Our kernel skips more of what a mask hides than PyTorch's."""
    tokens = query.shape[2]
    if tokens >= _FEWEST_QUERIES and is_on_cpu(query) and not any(options.get(name) is not None for name in _UNUSUAL):
        q, k, v = (autocast(each).transpose(1, 2) for each in (query, key, value))
        is_taken = fits(q, k, v) and q.dtype == k.dtype == v.dtype and max(q.shape[3], v.shape[3]) <= WIDEST_SPAN_HEAD
        is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
        if is_taken and products.is_faster(q, tokens) and not (options["dropout"] or options.get("output_attentions")):
            spans = _spans(mask, is_causal, tokens, k.shape[1])
            if spans is not None:
                return span_attention_forward(q, k, v, spans.expand(len(q), -1, -1), scale=options["scaling"])[0], None
    return _widened(sdpa_attention_forward, module, query, key, value, mask, **options)


def _spans(mask: Tensor | None, is_causal: bool, tokens: int, rows: int) -> Tensor | None:
    """Return the span of keys that each query sees, if all see one."""
    if mask is None:
        ends = torch.arange(1, tokens + 1, dtype=torch.int32, device="cpu").clamp(
            min=0 if is_causal else rows, max=rows
        )
        return torch.stack([torch.zeros_like(ends), ends], -1)
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if mask.dtype != torch.bool or mask.shape[1:] != (1, tokens, rows) or is_traced:
        return None
    seen = mask[:, 0]
    starts = seen[..., 1:] > seen[..., :-1]
    if (starts.sum(-1, dtype=torch.int32) + seen[..., 0]).max() > 1:
        return None
    first = seen.view(torch.uint8).argmax(-1).int()
    return torch.stack([first, first + seen.sum(-1, dtype=torch.int32)], -1)


def _widened(function: Forward, module: Any, *tensors: Any, **options: Any) -> tuple[Tensor | None, ...]:
    """Attend in fp32, where the processor would emulate many products of bf16."""
    query = tensors[0]
    if query.shape[2] == 1 or not (query.is_cpu and products.is_emulated(autocast(query))):
        return function(module, *tensors, **options)
    widened = [each.float() if each is not None and each.is_floating_point() else each for each in tensors]
    with torch.autocast("cpu", enabled=False):
        results = function(module, *widened, **options)
    return tuple(None if each is None else each.bfloat16() for each in results)
