"""Dense attention. Its forward stays transformers' own, and finds our rotation in place of its module's."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cann_ops_tilelang.integrations.transformers.parts import products
from cann_ops_tilelang.integrations.transformers.parts.base import Forward, Part, fits, plain_class, with_globals
from cann_ops_tilelang.nn.functional import rope
from cann_ops_tilelang.nn.functional.common import needs_gradient

_ROTATIONS = {"apply_rotary_pos_emb": False, "apply_rotary_pos_emb_interleave": True}
"""With whether they pair neighbours."""


class DenseAttention(Part):
    role = "RoPE"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        forward = plain_class(cls).forward
        names = inspect.unwrap(forward).__globals__
        own = {name: functools.partial(_rotate, names, name) for name in _ROTATIONS if name in names}
        cls.forward = with_globals(forward, **own, ALL_ATTENTION_FUNCTIONS=_Functions())


def _rotate(names: dict[str, Any], name: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Take `(batch, heads, tokens, D)`, and angles `(batch or 1, tokens, D)` whose halves are equal."""
    plain, half = names[name], cos.shape[-1] // 2
    is_replaced = not plain.__module__.startswith("transformers.")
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

    def get_interface(self, name: str, default: Forward) -> Forward:
        function = ALL_ATTENTION_FUNCTIONS.get_interface(name, default)
        is_usual = name in ("sdpa", "eager")
        return functools.partial(_widened, function) if is_usual and products.EMULATES_BFLOAT else function


def _widened(function: Forward, module: Any, *tensors: Any, **options: Any) -> tuple[Tensor | None, ...]:
    """Attend in fp32, where the processor would emulate many products of bf16."""
    query = tensors[0]
    if not query.is_cpu or products.autocast(query).dtype != torch.bfloat16 or query.shape[2] == 1:
        return function(module, *tensors, **options)
    widened = [each.float() if each is not None and each.is_floating_point() else each for each in tensors]
    with torch.autocast("cpu", enabled=False):
        results = function(module, *widened, **options)
    return tuple(None if each is None else each.bfloat16() for each in results)
