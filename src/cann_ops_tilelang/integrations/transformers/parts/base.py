"""What a patched class is, and what it may assume about its tensors and its children."""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as every_module

from cann_ops_tilelang import config
from cann_ops_tilelang.runtime import check

Forward = Callable[..., Any]

DEVICES = "cpu", "cuda", "npu"
"""The types of device that have kernels."""

FORWARDS = "forward", "_old_forward"
"""Where an instance may hold its class's forward. accelerate's hooks call the second."""

# transformers decorates with `kernels`, if that is installed.
_AUTHORS = "transformers", "torch", "accelerate", "kernels", "cann_ops_tilelang"
_GLOBAL_HOOKS = (
    every_module._global_forward_hooks,
    every_module._global_forward_pre_hooks,
    every_module._global_backward_hooks,
    every_module._global_backward_pre_hooks,
)


class Part(torch.nn.Module):
    """A patched module keeps its identity, parameters and hooks, and only changes its class for a subclass.

    That has a part as its first base and the plain class as its last. It keeps the plain name, by which transformers,
    accelerate and FSDP find modules. For a call that the kernels cannot take, it runs the plain forward.
    """

    role: ClassVar[str]
    """What the report calls it."""
    is_cpu_only: ClassVar[bool] = False
    original_forward: ClassVar[Forward | None]
    """That of the plain class, unless somebody had replaced it. Only this one do we stand in for."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__()
        plain = plain_class(cls)
        # FSDP, parametrizations and users subclass patched classes in turn.
        if not (issubclass(plain, Part) or hasattr(cls, "original_forward")):
            cls.original_forward = plain.forward if is_original(plain.forward) else None
            own = cls.forward_for(plain.forward, **options) if cls.original_forward else cls.forward
            cls.forward = _unless_replaced(own, plain, cls.original_forward)

    @classmethod
    def forward_for(cls, plain: Forward, **options: Any) -> Forward:
        """Return the forward of a patched class, for a part that makes it from the plain one."""
        return cls.forward

    @classmethod
    def obstacle(cls, module: Any) -> str:
        """Say why a plain module must stay as it is."""
        return ""

    def hindrance(self) -> str:
        """Say why a patched module runs the plain way for now."""
        return ""


class PreHook(NamedTuple):
    """What a model gets whose class must stay."""

    function: Forward
    reader: type
    """The class of the modules within, which must all be patched to understand its result."""
    hindrance: Callable[[Any], str]
    """Says why it does nothing for a model."""


def _unless_replaced(own: Forward, plain: Any, original: Forward | None) -> Forward:
    """Return a forward that gives way to one which is put into the plain class, whenever that happens."""

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        current = plain.forward
        return (own if current is original else current)(self, *arguments, **keywords)

    # Dynamo compiles one piece of code only a few times.
    forward.__code__ = forward.__code__.replace(co_name=plain.__name__)
    return functools.update_wrapper(forward, own)


def plain_class(patched: type) -> Any:
    """Return the class of transformers that a part stands in for."""
    return patched.__bases__[-1]


def fits(*tensors: Tensor) -> bool:
    """Tell whether the kernels take these. A subclass that wraps others, such as a DTensor, has its own arithmetic."""
    for tensor in tensors:
        if tensor.dtype not in check.ACTIVATIONS or hasattr(tensor, "__tensor_flatten__"):
            return False
    return tensors[0].is_cpu or tensors[0].device.type in DEVICES


def is_on_cpu(tensor: Tensor) -> bool:
    """Tell whether a call would reach the CPU's kernels, and not a simulator's."""
    return tensor.is_cpu and config.thread_state.simulated is None


def is_original(function: Any) -> bool:
    """Tell whether nobody has replaced or decorated a function or a method of transformers."""
    if isinstance(function, torch.nn.Module):  # what `kernels` makes of a function
        function = type(function).forward
    if not isinstance(function, FunctionType) or not _is_known(function.__globals__.get("__name__")):
        return False
    return not hasattr(function, "__wrapped__") or is_original(function.__wrapped__)


def _is_known(module_name: str | None) -> bool:
    return module_name is not None and module_name.partition(".")[0] in _AUTHORS


def has_foreign(hooks: Iterable[Any]) -> bool:
    """Tell whether any hook is a user's. FSDP's, a profiler's and those that record outputs need nothing from us."""
    return not all(_is_known(getattr(hook, "__module__", None)) for hook in hooks)


def is_wrapped(module: Any) -> bool:
    """Tell whether a user's code, other than a hook of PyTorch's kind, sees a module's arguments and results."""
    if (hook := module.__dict__.get("_hf_hook")) is not None and has_foreign([hook, *getattr(hook, "hooks", ())]):
        return True
    return not (reaches_class(module) and is_original(type(module).forward))


def is_bare(module: Any, kind: type) -> bool:
    """Tell whether a child is of this class and nobody watches it, so that its parent may do its work unseen."""
    own = type(module)
    if not (own is kind or (isinstance(module, Part) and plain_class(own) is kind)):
        return False
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    if not is_original(kind.forward) or any(hooks and has_foreign(hooks.values()) for hooks in _GLOBAL_HOOKS):
        return False
    if "forward" not in module.__dict__ or holds_class_forward(module, "forward"):
        return True
    # accelerate's hook only fetches a module's own tensors.
    is_hook = getattr(getattr(module.forward, "func", None), "__module__", "") == "accelerate.hooks"
    is_idle = is_hook and type(module._hf_hook).__name__ == "AlignDevicesHook" and not module.state_dict()
    return is_idle and holds_class_forward(module, "_old_forward")


def holds_class_forward(module: Any, name: str) -> bool:
    """Tell whether an attribute of the instance is its class's forward, bound to it."""
    return module.__dict__.get(name) == MethodType(type(module).forward, module)


def reaches_class(module: Any) -> bool:
    """Tell whether a call would follow a change of class. A wrapper that captured the bound forward would not."""
    return "forward" not in module.__dict__ or any(holds_class_forward(module, name) for name in FORWARDS)


def called_like(plain: Forward) -> Callable[[Forward], Forward]:
    """Give a forward the signature of `plain`. It gets all arguments by keyword."""
    parameters = list(inspect.signature(plain).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    # The cache may come under an older name, which a default would displace.
    defaults = {
        each.name: each.default for each in parameters if each.default is not each.empty and each.name != "cache"
    }

    def decorate(forward: Forward) -> Forward:
        @functools.wraps(plain)
        def by_keyword(self: Any, *arguments: Any, **keywords: Any) -> Any:
            return forward(
                self, **{**defaults, **dict(zip(names[: len(arguments)], arguments, strict=True)), **keywords}
            )

        return by_keyword

    return decorate


def with_globals(method: Any, **replaced: Any) -> Forward:
    """Return a copy of a method of transformers, under its decorators, that finds these names instead of its own."""
    names, cells = method.__globals__, method.__closure__
    if inner := getattr(method, "__wrapped__", None):
        cell = type(cells[0])(with_globals(inner, **replaced))
        cells = tuple(cell if each.cell_contents is inner else each for each in cells)
    else:
        # With the module's name among them, Dynamo would look the others up in the module.
        names = {name: value for name, value in (names | replaced).items() if name != "__name__"}
    copy = FunctionType(method.__code__, names, method.__name__, method.__defaults__, cells)
    copy.__kwdefaults__ = method.__kwdefaults__
    return functools.update_wrapper(copy, method)
