"""Makes a second derivative raise.

`once_differentiable` does so only when the incoming gradient needs one, which is not so in a gradient penalty.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from cann_ops_tilelang.runtime.namespace import NAMESPACE, library

_NAME = f"{NAMESPACE}::final_gradient"


def may_be_differentiated() -> bool:
    """Tell whether autograd records this backward, or a tracer does, whose graph autograd may record later."""
    if torch.is_grad_enabled() or torch.jit.is_tracing():
        return True
    # The graphs of `torch.compile` refuse a second derivative by themselves.
    is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return is_traced and not torch.compiler.is_compiling()


class FinalGradient(torch.autograd.Function):
    """Ties a copy of an operator's gradient to all that it was computed from, and raises if that is differentiated.

    The function is for `torch.func`. The operator inside it does the same in a traced graph, which keeps no function.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(operator: str, gradient: Tensor, *sources: Tensor) -> Tensor:
        return torch.ops.cann_ops_tilelang.final_gradient(operator, gradient, sources)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.operator = inputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise NotImplementedError(f"{ctx.operator} has no second derivative")


def _copy(operator: str, gradient: Tensor, sources: Sequence[Tensor]) -> Tensor:
    return gradient.clone()  # a view could not be written to, as clipping does


def _batched(
    info: Any, axes: Sequence[Any], operator: str, gradient: Tensor, sources: Sequence[Tensor]
) -> tuple[Tensor, Any]:
    return torch.ops.cann_ops_tilelang.final_gradient(operator, gradient, sources), axes[1]


library.define(
    "final_gradient(str operator, Tensor gradient, Tensor[] sources) -> Tensor", tags=torch.Tag.pt2_compliant_tag
)
library.impl("final_gradient", _copy, "CompositeExplicitAutograd")
torch.library.register_fake(_NAME, _copy, lib=library)
torch.library.register_vmap(_NAME, _batched, lib=library)
torch.library.register_autograd(_NAME, FinalGradient.backward, setup_context=FinalGradient.setup_context, lib=library)
