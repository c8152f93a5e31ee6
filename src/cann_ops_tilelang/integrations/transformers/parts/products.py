"""Linear layers. They take our product where PyTorch's is slow: for few rows, and for bf16 without its instructions."""

from collections.abc import Callable

import torch
from torch import Tensor

from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.integrations.transformers.parts.base import Part, fits, is_on_cpu
from cann_ops_tilelang.linear import grouped_linear
from cann_ops_tilelang.linear.plain_linear import plain_linear
from cann_ops_tilelang.nn.functional.common import autocast

_EMULATES_BFLOAT = isa.bfloat_unit() == "fp32"

# With AVX2 our fp32 product is as fast as PyTorch's, and its results come from the pool, without page faults.
_TAKES_FP32 = isa.current() is isa.AVX2
_FEW_ROWS = 8


def can_multiply(x: Tensor, weight: Tensor) -> bool:
    """Tell whether our products take these, once `x` has been through `autocast`. They take a weight as it is."""
    if not (fits(x, weight) and x.device == weight.device and weight.numel() > 0):
        return False
    return x.dtype == weight.dtype or torch.is_autocast_enabled(x.device.type)


def is_emulated(x: Tensor) -> bool:
    """Tell whether a product would run on a processor that has no instructions for this dtype."""
    return _EMULATES_BFLOAT and x.dtype == torch.bfloat16 and is_on_cpu(x)


def is_faster(x: Tensor, rows: int) -> bool:
    """Tell whether our product with one plain weight beats PyTorch's. On an accelerator, that is the vendor's."""
    takes_many = _EMULATES_BFLOAT if x.dtype == torch.bfloat16 else _TAKES_FP32
    return is_on_cpu(x) and (takes_many or (rows <= _FEW_ROWS and not torch.is_grad_enabled()))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do what `torch.nn.functional.linear` does."""
    cast = autocast(x) if x.is_cpu else x
    if can_multiply(cast, weight) and is_faster(cast, x.numel() // weight.shape[1]):
        return plain_linear(cast, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


def linear_again(shape: torch.Size, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Repeat a call of `linear` whose result had this dtype, with autocast as it was then."""
    with torch.autocast(x.device.type, dtype, enabled=not dtype == x.dtype == weight.dtype):
        return linear(x, weight, bias).view(shape)


def by_group(x: Tensor, groups: int, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Multiply `(..., groups, K)` by one weight for each group. `product` takes rows and ends as the experts' do."""
    rows = x.reshape(-1, groups, x.shape[-1]).transpose(0, 1)
    ends = torch.arange(1, groups + 1, dtype=torch.int32, device=x.device) * rows.shape[1]
    y = product(rows.flatten(0, 1), ends)
    return y.view(*rows.shape[:2], y.shape[1]).transpose(0, 1).reshape(*x.shape[:-1], y.shape[1])


class Products(Part):
    role, is_cpu_only = "products", True


class Linear(Products, torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class BlockDiagonal(Products):
    """Each group of heads has its own run of the weight's rows."""

    def forward(self, x: Tensor) -> Tensor:
        cast, weight, groups = autocast(x) if x.is_cpu else x, self.weight, self.n_groups
        rows = x.numel() // (groups * weight.shape[1])
        # Ours needs the rows sorted by group, and that copy pays only where PyTorch's product is slow.
        if not (can_multiply(cast, weight) and is_faster(cast, rows)) or (rows > _FEW_ROWS and cast.itemsize == 4):
            return super().forward(x)
        stack = weight.view(groups, -1, weight.shape[1])
        return by_group(cast, groups, lambda rows, ends: grouped_linear(rows, stack, ends))
