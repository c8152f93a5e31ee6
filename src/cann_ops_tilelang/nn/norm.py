"""RMSNorm as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from cann_ops_tilelang.nn import functional
from cann_ops_tilelang.nn.functional.common import shape_of
from cann_ops_tilelang.runtime import check


class RMSNorm(nn.Module):
    """`functional.rms_norm` with a weight that starts at one. Its state is that of `torch.nn.RMSNorm`."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check.count("hidden_size", hidden_size)
        check.not_negative("eps", eps)
        self.hidden_size, self.eps = hidden_size, eps
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype)) if elementwise_affine else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        """Return the norm of `x`. With a residual, return that of their sum, and the sum."""
        if shape_of("x", x)[-1:] != (self.hidden_size,):
            raise ValueError(f"x must have shape (..., {self.hidden_size}), got {tuple(x.shape)}")
        if residual is None:
            return functional.rms_norm(x, self.weight, self.eps)
        return functional.add_rms_norm(x, residual, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, elementwise_affine={self.weight is not None}"
