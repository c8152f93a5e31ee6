"""What autograd sees of an operator. A derivative is right, or asking for it raises.

`torch.library.register_autograd` will not do. It drops forward-mode tangents without a word, leaves second derivatives
to the formula, does not work under `torch.func`, and costs a call without gradients a second trip through Python.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from cann_ops_tilelang import config
from cann_ops_tilelang.runtime.final_gradient import FinalGradient, may_be_differentiated
from cann_ops_tilelang.runtime.parameters import listed

_Function = TypeVar("_Function", bound=Callable[..., Any])

_DEVICE_KEYS = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.PrivateUse1)


def hide_from_dynamo(function: _Function) -> _Function:
    """Keep Dynamo out of a function that the dispatcher calls, and of all that this calls.

    Where `torch.compile` gives up on a function, it still compiles each one called from there, a kernel's launcher too.
    `torch.compiler.disable` would import Dynamo, and slow every call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    )
    return function


class AutogradKernel:
    """What the dispatcher runs for an operator at its key `Autograd`."""

    def __init__(
        self, registered: Any, real: Callable[..., Any], positions: dict[str, int], tensors: dict[str, int]
    ) -> None:
        """`real` is the operator's kernel for devices. `positions` are those of all its own parameters."""
        self.registered, self.real, self.positions, self.tensors = registered, real, positions, tensors
        self.name = registered.name().partition("::")[2]
        self.gradient: Gradient | None = None

    @hide_from_dynamo
    def run(self, keys: DispatchKeySet, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            self._refuse_tangents(arguments)
        if self.gradient and torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return self.gradient.record(keys, arguments)
        if _leads_to_device(keys.raw_repr()):
            return self.real(*arguments)
        return self.redispatch(keys, arguments)

    def redispatch(self, keys: DispatchKeySet, arguments: Sequence[Any]) -> Any:
        """Go on to what lies below autograd: a dispatch mode, a tensor subclass or a further transform."""
        with torch._C._AutoDispatchBelowAutograd():
            return self.registered.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def _refuse_tangents(self, arguments: Sequence[Any]) -> None:
        tangents = (forward_ad.unpack_dual(tensor).tangent for tensor in listed(self.tensors, arguments))
        # A compiler's stand-ins for dual tensors have no tangents.
        if torch.compiler.is_compiling() or any(tangent is not None for tangent in tangents):
            raise NotImplementedError(f"{self.name} has no forward-mode derivative")


@functools.cache
def _leads_to_device(raw_keys: int) -> bool:
    return (DispatchKeySet.from_raw_repr(raw_keys) & torch._C._after_autograd_keyset).highestPriorityTypeId() in (
        _DEVICE_KEYS
    )


class Gradient:
    """An operator's formula, as `gradient_of` describes it."""

    def __init__(self, kernel: AutogradKernel, formula: Callable[..., Any], results: Sequence[str]) -> None:
        parameters = inspect.signature(formula).parameters.values()
        self._kernel, self._formula, self._results = kernel, formula, results
        self._saved = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        takes_all = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        self._differentiable = sys.maxsize if takes_all else len(parameters) - len(self._saved)
        if unknown := set(self._saved) - {*kernel.positions, *results}:
            raise ValueError(f"{kernel.name} has no argument or result named {unknown.pop()}")
        # Like the nodes of PyTorch's own operators, this one serves one level of `torch.func`'s transforms at a time.
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self._function: Any = type(kernel.name, (_SingleLevelFunction,), methods)

    def record(self, keys: DispatchKeySet, arguments: Sequence[Any]) -> Any:
        """Run the operator, and put it into the graph."""
        with enable_single_level_autograd_function():
            outputs = self._function.apply(*arguments, keys)
        is_list = isinstance(self._kernel.registered._schema.returns[0].type, torch.ListType)
        return list(outputs) if is_list else outputs

    def _forward(self, ctx: Any, *passed: Any) -> Any:
        *arguments, keys = passed
        if _leads_to_device(keys.raw_repr()):
            returned = self._kernel.real(*arguments)
        else:
            # A transform further out must see the call too.
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
                returned = self._kernel.redispatch(keys, arguments)
        outputs = (returned,) if isinstance(returned, Tensor) else tuple(returned)
        ctx.mark_non_differentiable(*outputs[self._differentiable :])
        ctx._materialize_non_diff_grads = False  # the backward would get zeros of each statistic's size

        values = dict(zip(self._kernel.positions, arguments, strict=False))
        values |= zip(self._results, outputs, strict=False)
        saved = {name: values.get(name) for name in self._saved}
        ctx.names = [name for name, value in saved.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*map(saved.pop, ctx.names))
        ctx.scalars = saved
        ctx.simulated = arguments[-2] if arguments[0].is_cpu and arguments[-2] != "cpu" else None
        return returned if isinstance(returned, Tensor) else outputs

    @hide_from_dynamo
    def _backward(self, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grads, saved = grads[: self._differentiable], ctx.saved_tensors
        with torch.no_grad(), _simulating(ctx.simulated):
            found = self._formula(*grads, **dict(zip(ctx.names, saved, strict=True)), **ctx.scalars)
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for position, gradient in zip(self._kernel.tensors.values(), _as_tuple(found), strict=True):
            if gradient is not None and ctx.needs_input_grad[position]:
                if may_be_differentiated():
                    given = [grad for grad in grads if grad is not None]  # a result of integers has none
                    gradient = FinalGradient.apply(self._kernel.name, gradient, *given, *saved)
                gradients[position] = gradient
        return tuple(gradients)


def _as_tuple(found: Tensor | Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    return (found,) if isinstance(found, Tensor) else found


@contextmanager
def _simulating(backend: str | None) -> Iterator[None]:
    outer, config.thread_state.simulated = config.thread_state.simulated, backend
    try:
        yield
    finally:
        config.thread_state.simulated = outer
