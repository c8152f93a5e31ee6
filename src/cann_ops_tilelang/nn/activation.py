"""SwiGLU as a module."""

from torch import Tensor, nn

from cann_ops_tilelang.nn import functional
from cann_ops_tilelang.runtime import check


class SwiGLU(nn.Module):
    """`functional.swiglu` with a fixed clamp. It has no parameters: the products around it are the model's."""

    def __init__(self, clamp_value: float | None = None) -> None:
        super().__init__()
        if clamp_value is not None:
            check.positive("clamp_value", clamp_value)
        self.clamp_value = clamp_value

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """Turn `(..., 2 * hidden)` into `(..., hidden)`."""
        return functional.swiglu(x, weights, clamp_value=self.clamp_value)

    def extra_repr(self) -> str:
        return f"clamp_value={self.clamp_value}"
