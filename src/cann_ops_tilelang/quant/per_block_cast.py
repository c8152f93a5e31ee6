"""Quantization with one scale for each rectangular block."""

from torch import Tensor

from cann_ops_tilelang.codec import layout, recipes
from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.quant import blockwise
from cann_ops_tilelang.runtime import Call, operator


def per_block_cast(
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out: QuantTensor | None = None,
) -> QuantTensor:
    """Quantize a matrix to FP8 or FP4, so that `x ≈ data * sf` block by block.

    With Q the format's largest value and a the block's largest magnitude, but at least
    `config.get_amax_clamp_for_quant(fmt)`, in fp32:

        sf   = a / Q
        data = x * (Q / a)        rounded to nearest, ties to even; saturating; zero keeps its sign

    A block that holds a NaN or an infinity gets a NaN scale and zero codes.

    Args:
        x: `(tokens, hidden)`, bf16, fp16 or fp32.
        fmt: `"e4m3"` (Q = 448) or `"e2m1"` (Q = 6), which needs an even `hidden`.
        block_size: `(rows, columns)`. Blocks at the edges may be partial.
        use_tma_aligned_col_major_sf: Store `sf` column by column. Only its strides change.
        round_sf: Round `sf` up to a power of two, and divide by that.
        use_packed_ue8m0: Store each scale's biased exponent as a byte, two to an int16 (on CUDA four to an int32),
            low byte first and padded with zero. The bytes run along a row, but down a column if blocks are one wide.
            It needs `round_sf`.
        out: Contiguous `(data, sf)` to fill and return, so the scales cannot be column-major.

    Returns:
        `(data, sf)`. `data` is `float8_e4m3fn` of the shape of `x`, or for e2m1 `(tokens, hidden / 2)` int8 with the
        even column in the low nibble. Unless packed, `sf` is fp32 with one entry a block. Codes and scales carry
        no gradient, here and in every cast and inverse; `nn.fake_quantize` passes one straight through.
    """
    arguments = x, fmt, block_size, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, recipes.clamp_for(fmt)
    if out is None:
        return _per_block_cast(*arguments)
    out = layout.split_pair(out, "out")
    _per_block_cast_out(*arguments, *out)
    return out


def per_block_cast_with_sf_only(
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out_sf: Tensor | None = None,
) -> Tensor:
    """Return only the `sf` of `per_block_cast`, in `out_sf` if that is given."""
    arguments = x, fmt, block_size, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, recipes.clamp_for(fmt)
    if out_sf is None:
        return _per_block_cast_with_sf_only(*arguments)
    _per_block_cast_with_sf_only_out(*arguments, out_sf)
    return out_sf


def per_block_cast_with_precomputed_sf(
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    sf: Tensor,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return the `data` of `per_block_cast` under the caller's scales: `x * (1 / sf)`, rounded and saturated.

    `sf` has the shape that `per_block_cast` returns, with any strides, and its dtype shows whether it is packed. So the
    two layout flags need not be set. With `round_sf` only its exponent is read. Only then is the result sure to equal
    that of the cast that made `sf`. No maximum is taken, so an infinite element saturates, and a NaN element or scale
    gives code 0. A contiguous `out` is filled and returned.
    """
    arguments = x, fmt, block_size, sf, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    if out is None:
        return _per_block_cast_with_precomputed_sf(*arguments)
    _per_block_cast_with_precomputed_sf_out(*arguments, out)
    return out


@operator()
def _per_block_cast(
    call: Call,
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    clamp: float,
) -> tuple[Tensor, Tensor]:
    element, block = layout.element_format(fmt), layout.block_size("block_size", block_size)
    how = recipes.from_values(round_sf, clamp)
    return blockwise.cast(call, x, element, block, how, use_tma_aligned_col_major_sf, use_packed_ue8m0)


@operator("out", "out_sf")
def _per_block_cast_out(
    call: Call,
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    clamp: float,
    out: Tensor,
    out_sf: Tensor,
) -> None:
    element, block = layout.element_format(fmt), layout.block_size("block_size", block_size)
    how = recipes.from_values(round_sf, clamp)
    blockwise.cast(call, x, element, block, how, use_tma_aligned_col_major_sf, use_packed_ue8m0, (out, out_sf))


@operator()
def _per_block_cast_with_sf_only(
    call: Call,
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    clamp: float,
) -> Tensor:
    element, block = layout.element_format(fmt), layout.block_size("block_size", block_size)
    how = recipes.from_values(round_sf, clamp)
    return blockwise.scales_only(call, x, element, block, how, use_tma_aligned_col_major_sf, use_packed_ue8m0)


@operator("out_sf")
def _per_block_cast_with_sf_only_out(
    call: Call,
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    clamp: float,
    out_sf: Tensor,
) -> None:
    element, block = layout.element_format(fmt), layout.block_size("block_size", block_size)
    how = recipes.from_values(round_sf, clamp)
    blockwise.scales_only(call, x, element, block, how, use_tma_aligned_col_major_sf, use_packed_ue8m0, out_sf)


@operator()
def _per_block_cast_with_precomputed_sf(
    call: Call,
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    sf: Tensor,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
) -> Tensor:
    element, block = layout.element_format(fmt), layout.block_size("block_size", block_size)
    return blockwise.cast_with_scales(call, x, element, block, sf, round_sf, use_packed_ue8m0)


@operator("out")
def _per_block_cast_with_precomputed_sf_out(
    call: Call,
    x: Tensor,
    fmt: str,
    block_size: tuple[int, int],
    sf: Tensor,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    out: Tensor,
) -> None:
    element, block = layout.element_format(fmt), layout.block_size("block_size", block_size)
    blockwise.cast_with_scales(call, x, element, block, sf, round_sf, use_packed_ue8m0, out)
