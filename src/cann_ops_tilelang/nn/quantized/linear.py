"""A linear layer over codes and scales."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.linear import quantized_linear
from cann_ops_tilelang.nn.functional.common import autocast
from cann_ops_tilelang.nn.quantized import formats
from cann_ops_tilelang.nn.quantized.decoded import Decoded
from cann_ops_tilelang.nn.quantized.formats import Block
from cann_ops_tilelang.nn.quantized.weight import QuantizedLayer, QuantizedWeight
from cann_ops_tilelang.runtime import check


class QuantizedLinear(QuantizedLayer, torch.nn.Linear):
    """A `torch.nn.Linear` whose weight stays in FP8 or FP4, and is frozen. The input and the bias get gradients.

    A new layer is zero until `load_state_dict` fills it. Its state dict has the tensors that `checkpoint.quantize`
    writes for a layer. Casts such as `.half()` change only the bias, and the dtype in which `weight` is decoded.

    Args:
        scheme: `"fp8-block"`, `"mxfp8"`, `"mxfp4"` or `"nvfp4"`. FP4 needs an even `in_features`.
        block: For `"fp8-block"`, the side of a square block, or `(rows, columns)`. By default it is the largest of 128,
            64 and 32 that divides both sizes, or else 128, with partial blocks at the edges.
        scale_fmt: For `"fp8-block"`: `"float"`, the default, or `"ue8m0"` to quantize with powers of two.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        scheme: str,
        block: int | Block | None = None,
        scale_fmt: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # that of `Linear` would allocate a plain weight
        check.count("in_features", in_features)
        check.count("out_features", out_features)
        self.in_features, self.out_features = in_features, out_features
        self._dtype = dtype or torch.get_default_dtype()
        check.one_of("dtype", self._dtype, formats.DTYPE_NAMES)
        fmt = formats.format_named(scheme, block, scale_fmt, out_features, in_features)
        self.quantized = QuantizedWeight((out_features, in_features), fmt, device=device)
        self.quantized.name_keys(lambda matrix, part: "")
        zeros = torch.nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", zeros)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, scheme: str, *, block: int | Block | None = None, scale_fmt: str | None = None
    ) -> "QuantizedLinear":
        """Return a layer with the codes that `checkpoint.quantize` would give `linear`, and a copy of its bias."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        if type(linear).forward not in (torch.nn.Linear.forward, QuantizedLinear.forward):
            raise TypeError(f"linear must compute a plain product, but a {type(linear).__name__} has its own forward")
        weight = linear.dequantize(linear._dtype) if isinstance(linear, QuantizedLinear) else linear.weight
        options: dict[str, Any] = {"scheme": scheme, "block": block, "scale_fmt": scale_fmt}
        layer = cls(linear.in_features, linear.out_features, False, **options, device=weight.device, dtype=weight.dtype)
        if not weight.is_meta:
            layer.quantized.quantize("linear.weight", weight)
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        # A module's attributes are found only after a failed look-up, which here would cost as much as a small product.
        weight: Any = self._modules["quantized"]
        held = weight._buffers
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401 (if parametrized)
        return quantized_linear(
            autocast(input), held["codes"], held["scales"], bias, block=weight.block, tensor_scale=held["tensor_scale"]
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the weight, `(out_features, in_features)`, in bf16, fp16 or fp32."""
        return self.quantized.dequantize(dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The plain weight in the layer's dtype. It is read-only, and is decoded again at each use of its values."""
        if torch.compiler.is_compiling():
            return self.dequantize(self._dtype)
        like = torch.empty(self.quantized.shape, dtype=self._dtype, device="meta")
        return Decoded(like, self.quantized.codes.device, partial(self.dequantize, self._dtype))

    def reset_parameters(self) -> None:
        self.quantized.reset_parameters()
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def _apply(self, fn: Any, recurse: bool = True) -> "QuantizedLinear":
        self._dtype = fn(self.quantized.codes.new_empty(0, dtype=self._dtype)).dtype
        return super()._apply(fn, recurse)
