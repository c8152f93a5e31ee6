"""Computing an operator's input again in its backward, where that is cheap, instead of keeping it until then."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def recompute(result: Tensor, kept: Tensor, recipe: Callable[..., Tensor], *sources: Tensor | None) -> None:
    """Have the operator that returned `result` drop its input `kept`, and get that from `recipe(*sources)` when due.

    A compiler, `torch.func` and hooks on saved tensors, such as checkpointing's, have their own say in what is kept.
    """
    if torch.compiler.is_compiling() or result.grad_fn is None or torch._C._are_functorch_transforms_active():
        return
    node: Any = result.grad_fn
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None or type(result) is not Tensor:
        return
    versions = [None if each is None else each._version for each in sources]
    for tensor, slot in zip(node.saved_tensors, node._raw_saved_tensors, strict=True):
        if tensor is kept:
            slot.register_hooks(partial(_pack, (recipe, sources, versions)), _unpack)


def _pack(packed: Any, _: Tensor) -> Any:
    return packed


@torch.no_grad()
def _unpack(packed: Any) -> Tensor:
    recipe, sources, versions = packed
    if versions != [None if each is None else each._version for each in sources]:
        raise RuntimeError("a tensor that the backward needs has been modified by an inplace operation")
    return recipe(*sources)
