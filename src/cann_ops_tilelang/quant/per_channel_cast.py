"""Quantization with one scale for each channel of a group of tokens."""

from torch import Tensor

from cann_ops_tilelang.codec import layout, recipes
from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.quant import blockwise
from cann_ops_tilelang.runtime import Call, operator


def per_channel_cast(
    x: Tensor | QuantTensor,
    fmt: str,
    num_per_tokens: int,
    round_sf: bool = False,
    num_per_channels: int | None = None,
    use_packed_ue8m0: bool = False,
) -> QuantTensor:
    """Quantize as `per_block_cast` does with blocks of `(num_per_tokens, 1)`. The data is not transposed.

    Args:
        x: `(tokens, hidden)` in bf16, fp16 or fp32; or a pair from `per_token_cast`, which is read as its fp32 values.
        num_per_channels: The group size of `x`, given exactly when it is a pair.

    Returns:
        `(data, sf)`. `sf` is row-major, `(ceil(tokens / num_per_tokens), hidden)`. Packed, it has fewer rows: the bytes
        of a word are successive groups of tokens. Neither result carries a gradient.
    """
    data, x_sf = layout.split_pair(x) if isinstance(x, (tuple, list)) else (x, None)
    clamp = recipes.clamp_for(fmt)
    return _per_channel_cast(data, x_sf, fmt, num_per_tokens, round_sf, num_per_channels, use_packed_ue8m0, clamp)


@operator()
def _per_channel_cast(
    call: Call,
    x: Tensor,
    x_sf: Tensor | None,
    fmt: str,
    num_per_tokens: int,
    round_sf: bool,
    num_per_channels: int | None,
    use_packed_ue8m0: bool,
    clamp: float,
) -> tuple[Tensor, Tensor]:
    x_block = None if num_per_channels is None else (1, layout.group_size("num_per_channels", num_per_channels))
    source = blockwise.source(x, x_sf, "num_per_channels", x_block)
    element, block = layout.element_format(fmt), (layout.group_size("num_per_tokens", num_per_tokens), 1)
    return blockwise.cast(call, source, element, block, recipes.from_values(round_sf, clamp), False, use_packed_ue8m0)
