"""Quantization and its inverse in one pass, in place."""

from torch import Tensor

from cann_ops_tilelang.codec import layout, recipes
from cann_ops_tilelang.codec.quantized import Target
from cann_ops_tilelang.quant import blockwise
from cann_ops_tilelang.runtime import Call, operator


def per_token_cast_and_cast_back(
    x: Tensor, fmt: str, num_per_channels: int, round_sf: bool = False, *, use_e4m3_sf: bool = False
) -> None:
    """Replace `x` by what `per_token_cast` and then `per_token_cast_back` make of it, bit for bit.

    Autograd does not see the rounding, so the gradient of `x` passes straight through it.

    Args:
        x: `(tokens, hidden)`, bf16, fp16 or fp32. Each row is contiguous; the rows may be spaced apart.
        fmt: `"e4m3"` or `"e2m1"`.
        num_per_channels: The size of a group. The last of a row may be short.
        round_sf: Round each scale up to a power of two.
        use_e4m3_sf: Round it to e4m3 instead, as `per_token_cast` does.
    """
    _per_token_cast_and_cast_back(x, fmt, num_per_channels, round_sf, use_e4m3_sf, recipes.clamp_for(fmt, use_e4m3_sf))


@operator("x")
def _per_token_cast_and_cast_back(
    call: Call, x: Tensor, fmt: str, num_per_channels: int, round_sf: bool, use_e4m3_sf: bool, clamp: float
) -> None:
    rows, columns = layout.values(x)
    element, group = layout.element_format(fmt), layout.group_size("num_per_channels", num_per_channels)
    if not x.is_contiguous() and ((columns > 1 and x.stride(1) != 1) or (rows > 1 and x.stride(0) < columns)):
        raise ValueError(f"x is written, so its rows must be contiguous and apart, got strides {x.stride()}")
    target = Target((rows, columns), element, (1, group), rows, x, None)
    blockwise.quantize(call, x, target, recipes.from_values(round_sf, clamp, False, use_e4m3_sf))
