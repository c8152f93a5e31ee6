"""Computing an operator's input again in its backward, where that is cheap, instead of keeping it until then."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def recompute(
    result: Tensor, kept: Tensor, recipe: Callable[..., Tensor], *sources: Tensor | None, only_if_edited: bool = False
) -> None:
    """Have the operator that returned `result` drop its input `kept`, and get that from `recipe(*sources)` when due.

    With `only_if_edited` it is kept, and the recipe serves only if somebody has since written to it.
    """
    if not can_recompute() or result.grad_fn is None or type(result) is not Tensor:
        return
    node: Any = result.grad_fn
    packed = recipe, sources, _versions(sources), kept.detach() if only_if_edited else None, kept._version
    for tensor, slot in zip(node.saved_tensors, node._raw_saved_tensors, strict=True):
        if tensor is kept:
            slot.register_hooks(partial(_pack, packed), _unpack)


def can_recompute() -> bool:
    """A compiler, `torch.func` and hooks on saved tensors, such as checkpointing's, have their say in what is kept."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def _versions(sources: tuple[Tensor | None, ...]) -> list[int | None]:
    return [None if each is None else each._version for each in sources]


def _pack(packed: Any, _: Tensor) -> Any:
    return packed


@torch.no_grad()
def _unpack(packed: Any) -> Tensor:
    recipe, sources, versions, kept, version = packed
    if kept is not None and kept._version == version:
        return kept
    if versions != _versions(sources):
        raise RuntimeError("a tensor that the backward needs has been modified by an inplace operation")
    return recipe(*sources)
