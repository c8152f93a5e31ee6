"""What a quantized layer gives to code that asks for its `weight`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_VIEWS = (_aten.detach, _aten.alias, _aten.select, _aten.slice, _aten.t, _aten.transpose, _aten.permute, _aten.view)


class Decoded(Tensor):
    """A read-only tensor that is computed whenever its values are used.

    Most callers, peft among them, want only a weight's dtype, device or shape, which cost nothing.
    """

    compute: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, device: torch.device, compute: Callable[[], Tensor]) -> "Decoded":
        self = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        self.compute = compute
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for position, argument in enumerate(func._schema.arguments):
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(isinstance(each, cls) for each in tree_leaves(value)):
                _refuse_change()
        if func.overloadpacket in _VIEWS:  # a write through a plain view would be lost without a word
            whole, *others = args
            like = torch.empty_strided(whole.shape, whole.stride(), dtype=whole.dtype, device="meta")
            return cls(func(like, *others, **kwargs), whole.device, lambda: func(whole.compute(), *others, **kwargs))
        args, kwargs = tree_map_only(cls, lambda each: each.compute(), (args, kwargs))
        return func(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        _refuse_change()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Decoded(shape={tuple(self.shape)}, dtype={self.dtype})"


def _refuse_change() -> NoReturn:
    raise RuntimeError(
        "a quantized weight cannot be changed, and so no adapter can be merged into it; keep the adapter apart, or "
        "dequantize the model first"
    )
