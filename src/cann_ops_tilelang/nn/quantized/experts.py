"""The experts of a mixture, over codes and scales."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.linear import grouped_linear
from cann_ops_tilelang.nn.functional import moe_combine, moe_dispatch, swiglu
from cann_ops_tilelang.nn.functional.common import autocast
from cann_ops_tilelang.nn.quantized import formats
from cann_ops_tilelang.nn.quantized.formats import Block
from cann_ops_tilelang.nn.quantized.weight import QuantizedLayer, QuantizedWeight
from cann_ops_tilelang.runtime import check

_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")


class QuantizedExperts(QuantizedLayer):
    """The gated MLPs of a layer's experts, whose weights stay in FP8 or FP4, and are frozen.

        y[t] = Σ_j top_k_weights[t, j] · down_e(activation(gate_up_e(hidden_states[t])))      e = top_k_index[t, j]

    It is called as the experts of transformers are. An index of `num_experts` or -1 stands for none. An expert that
    no token chooses is not read. The input, the routing weights and the biases get gradients.

    A new layer is zero until `load_state_dict` fills it. Its state dict has each expert's matrices as a checkpoint
    does, from `0.gate_proj`, `0.up_proj` and `0.down_proj` on, and the biases `gate_up_proj_bias` and `down_proj_bias`.

    Args:
        scheme: With `block` and `scale_fmt`, as in `QuantizedLinear`.
        activation: Takes `(rows, 2 * intermediate_size)`, the gate and then up, to `(rows, intermediate_size)`.
            By default it is `silu(gate) * up`.
        gated: With `False` there is no gate, and `activation` takes `(rows, intermediate_size)`.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        scheme: str,
        block: int | Block | None = None,
        scale_fmt: str | None = None,
        activation: Callable[[Tensor], Tensor] | None = None,
        gated: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check.count("num_experts", num_experts)
        check.count("hidden_size", hidden_size)
        check.count("intermediate_size", intermediate_size)
        if activation is None and not gated:
            raise ValueError("experts without a gate need an activation")
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.activation = activation
        self.output_norm: Callable[[Tensor, Tensor], Tensor] | None = None

        parts = ("gate_proj", "up_proj") if gated else ("up_proj",)
        fmt = formats.format_named(scheme, block, scale_fmt, intermediate_size, hidden_size)
        self.up = QuantizedWeight((num_experts, len(parts) * intermediate_size, hidden_size), fmt, len(parts), device)
        self.up.name_keys(lambda expert, part: f"{expert}.{parts[part]}.")
        fmt = formats.format_named(scheme, block, scale_fmt, hidden_size, intermediate_size)
        self.down = QuantizedWeight((num_experts, hidden_size, intermediate_size), fmt, 1, device)
        self.down.name_keys(lambda expert, part: f"{expert}.down_proj.")

        self._biases = tuple(f"{name}_bias" for name in weight_names(gated))
        for name, weight in zip(self._biases, (self.up, self.down), strict=True):
            zeros = torch.nn.Parameter(torch.zeros(weight.shape[:2], device=device, dtype=dtype)) if bias else None
            self.register_parameter(name, zeros)

    @classmethod
    def from_experts(
        cls, experts: Any, scheme: str, *, block: int | Block | None = None, scale_fmt: str | None = None
    ) -> "QuantizedExperts":
        """Quantize an experts module of transformers. The result has its activation, and copies of its other tensors.

        Raises:
            TypeError: The module does not follow transformers' interface for experts, so its arithmetic is unknown.
        """
        if cause := obstacle(experts):
            raise TypeError(f"experts cannot be quantized, since {cause}")
        names = weight_names(experts.has_gate)
        up, down = (getattr(experts, name).mT if experts.is_transposed else getattr(experts, name) for name in names)
        options: dict[str, Any] = {"scheme": scheme, "block": block, "scale_fmt": scale_fmt, "device": up.device}
        layer = cls(*down.shape, **options, activation=torch.nn.Identity(), gated=experts.has_gate)
        if not experts.is_concatenated:  # its gate and up take turns, so they are one matrix
            layer.up = QuantizedWeight(up.shape, layer.up.format, 1, up.device)
            layer.up.name_keys(lambda expert, part: f"{expert}.{names[0]}.")
        if not up.is_meta:
            layer.up.quantize(f"experts.{names[0]}", up)
            layer.down.quantize(f"experts.{names[1]}", down)
        rest = copy.copy(experts)
        rest._parameters = {name: each for name, each in experts._parameters.items() if name not in names}
        layer.adopt(copy.deepcopy(rest))
        return layer.train(experts.training)

    def adopt(self, experts: Any) -> None:
        """Take over all but the weights of a module of transformers: its activation, its biases and its children."""
        del self.activation
        is_usual = experts._apply_gate.__name__ == "_default_apply_gate" and experts.has_gate
        is_swiglu = is_usual and type(experts.act_fn).__name__ in ("SiLU", "SiLUActivation")
        self.activation = None if is_swiglu else _Method(experts, "_apply_gate" if experts.has_gate else "act_fn")
        if getattr(experts, "has_post_expert_norm", False):
            self.output_norm = _Method(experts, "_apply_post_expert_norm")
        for name in self._biases if experts.has_bias else ():
            self.register_parameter(name, getattr(experts, name))
        for name, child in experts.named_children():
            self.add_module(name, child)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Take `(..., hidden_size)`, and each token's experts and their weights as `(..., top_k)`."""
        chosen = top_k_index.masked_fill(top_k_index == self.num_experts, -1)
        rows, positions, ends = moe_dispatch(autocast(hidden_states), chosen.long(), self.num_experts)
        rows = _product(rows, self.up, ends, getattr(self, self._biases[0]))
        rows = _swiglu(rows) if self.activation is None else self.activation(rows)
        rows = _product(rows, self.down, ends, getattr(self, self._biases[1]))
        if self.output_norm is not None:
            numbers = torch.arange(len(rows), dtype=ends.dtype, device=ends.device)
            rows = self.output_norm(rows, torch.searchsorted(ends[:-1], numbers, right=True))
        return moe_combine(rows, positions, top_k_weights).to(hidden_states.dtype)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """Return gate and up as `(experts, 2 * intermediate_size, hidden_size)`, and the down projections."""
        return self.up.dequantize(dtype), self.down.dequantize(dtype)

    def extra_repr(self) -> str:
        return f"{self.num_experts}, hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}"


@dataclass(frozen=True)
class _Method:
    """A bound method would not do: it is pickled by its function's name, which transformers' are not found under."""

    owner: Any
    name: str

    def __call__(self, *arguments: Tensor) -> Tensor:
        return getattr(self.owner, self.name)(*arguments)


def weight_names(gated: bool) -> tuple[str, str]:
    """Return transformers' names for the two stacks."""
    return "gate_up_proj" if gated else "up_proj", "down_proj"


def obstacle(experts: Any) -> str:
    """Say why `QuantizedExperts` cannot stand in for a module."""
    kind = type(experts).__name__
    if not (all(hasattr(experts, flag) for flag in _FLAGS)):
        return f"a {kind} does not follow transformers' interface for experts"
    names = weight_names(experts.has_gate)
    known = {*names, *(f"{name}_bias" for name in names if experts.has_bias)}
    own = {name for name, each in (experts._parameters | experts._buffers).items() if each is not None}
    if own != known:
        return f"a {kind} has the tensors {', '.join(sorted(own))}, and not {', '.join(sorted(known))}"
    return ""


def _product(rows: Tensor, weight: QuantizedWeight, ends: Tensor, bias: Tensor | None) -> Tensor:
    held: dict[str, Any] = weight._buffers
    return grouped_linear(
        rows, held["codes"], ends, held["scales"], bias, block=weight.block, tensor_scale=held["tensor_scale"]
    )


def _swiglu(gate_up: Tensor) -> Tensor:
    return swiglu(gate_up.float()).half() if gate_up.dtype == torch.float16 else swiglu(gate_up)
