"""Quantization with one scale for each group of a token's channels."""

import torch
from torch import Tensor

from cann_ops_tilelang.codec import layout, recipes
from cann_ops_tilelang.codec.formats import Format
from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.quant import blockwise
from cann_ops_tilelang.runtime import Call, check, operator
from cann_ops_tilelang.runtime.call import choose_backend


def per_token_cast(
    x: Tensor | QuantTensor,
    fmt: str,
    num_per_channels: int,
    x_block_size: tuple[int, int] | None = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    stochastic_cast: bool = False,
    out: QuantTensor | None = None,
    *,
    use_e4m3_sf: bool = False,
) -> QuantTensor:
    """Quantize as `per_block_cast` does with blocks of `(1, num_per_channels)`. The last group may be short.

    Codes and scales carry no gradient.

    Args:
        x: `(tokens, hidden)` in bf16, fp16 or fp32; or a quantized pair, which is read as its fp32 values.
        x_block_size: The blocks of `x`, given exactly when it is a pair.
        stochastic_cast: Round each magnitude up with a probability equal to its distance from the value below, in
            steps. The random number is a hash of the element's position and of all values in its group. So a call
            repeats, and over calls in which anything in the group changes, each element is unbiased.
        out: Contiguous `(data, sf)` to fill and return, so the scales cannot be column-major. Packed scales may be
            given as their bytes in uint8; they are returned as words.
        use_e4m3_sf: Round each scale to the nearest `float8_e4m3fn` above zero, store it so, and multiply by its
            reciprocal. A scale that was rounded down makes the largest values saturate. It excludes `round_sf`. With
            `"e2m1"` and groups of 16 this is NVFP4 without a tensor scale; `nvfp4_cast` has one.
    """
    data, x_sf = layout.split_pair(x) if isinstance(x, (tuple, list)) else (x, None)
    flags = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, stochastic_cast
    arguments = (
        data,
        x_sf,
        fmt,
        num_per_channels,
        x_block_size,
        *flags,
        use_e4m3_sf,
        recipes.clamp_for(fmt, use_e4m3_sf),
    )
    if out is None:
        return _per_token_cast(*arguments)
    out_data, out_sf = layout.split_pair(out, "out")
    out_sf = _as_words("out[1]", out_sf, use_packed_ue8m0)
    _per_token_cast_out(*arguments, out_data, out_sf)
    return out_data, out_sf


def per_token_cast_with_sf_only(
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out_sf: Tensor | None = None,
    *,
    use_e4m3_sf: bool = False,
) -> Tensor:
    """Return only the `sf` of `per_token_cast`, in `out_sf` if that is given."""
    flags = use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    arguments = x, fmt, num_per_channels, *flags, use_e4m3_sf, recipes.clamp_for(fmt, use_e4m3_sf)
    if out_sf is None:
        return _per_token_cast_with_sf_only(*arguments)
    out_sf = _as_words("out_sf", out_sf, use_packed_ue8m0)
    _per_token_cast_with_sf_only_out(*arguments, out_sf)
    return out_sf


def per_token_cast_with_precomputed_sf(
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    sf: Tensor,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    out: Tensor | None = None,
    *,
    use_e4m3_sf: bool = False,
) -> Tensor:
    """Quantize under the caller's scales as `per_block_cast_with_precomputed_sf` does, into `out` if that is given.

    `sf` has the shape that `per_token_cast` returns, with any strides. It may also be in the storage form that the
    flags describe: transposed if column-major, then viewed as uint8 if packed. Square fp32 scales have the same shape
    in both forms, and are always taken as `sf[token, group]`; what may be `sf.T` is then a `ValueError`. Their dtype
    shows e4m3 scales; `use_e4m3_sf` requires it.
    """
    if use_tma_aligned_col_major_sf and isinstance(sf, Tensor) and sf.dtype != torch.uint8 and _may_be_transposed(sf):
        raise ValueError(
            "sf is square, so its transpose cannot be told from it; pass it as per_token_cast returned it, or pass "
            "use_tma_aligned_col_major_sf=False for scales that are indexed [token, group]"
        )
    if use_e4m3_sf and isinstance(sf, Tensor):
        check.dtype("sf with use_e4m3_sf=True", sf, (torch.float8_e4m3fn,))
    arguments = x, fmt, num_per_channels, sf, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    if out is None:
        return _per_token_cast_with_precomputed_sf(*arguments)
    _per_token_cast_with_precomputed_sf_out(*arguments, out)
    return out


@operator()
def _per_token_cast(
    call: Call,
    x: Tensor,
    x_sf: Tensor | None,
    fmt: str,
    num_per_channels: int,
    x_block_size: tuple[int, int] | None,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    stochastic_cast: bool,
    use_e4m3_sf: bool,
    clamp: float,
) -> tuple[Tensor, Tensor]:
    source = blockwise.source(x, x_sf, "x_block_size", x_block_size)
    how = recipes.from_values(round_sf, clamp, stochastic_cast, use_e4m3_sf)
    element, block = _groups(fmt, num_per_channels)
    return blockwise.cast(call, source, element, block, how, use_tma_aligned_col_major_sf, use_packed_ue8m0)


@operator("out", "out_sf")
def _per_token_cast_out(
    call: Call,
    x: Tensor,
    x_sf: Tensor | None,
    fmt: str,
    num_per_channels: int,
    x_block_size: tuple[int, int] | None,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    stochastic_cast: bool,
    use_e4m3_sf: bool,
    clamp: float,
    out: Tensor,
    out_sf: Tensor,
) -> None:
    source = blockwise.source(x, x_sf, "x_block_size", x_block_size)
    how = recipes.from_values(round_sf, clamp, stochastic_cast, use_e4m3_sf)
    element, block = _groups(fmt, num_per_channels)
    blockwise.cast(call, source, element, block, how, use_tma_aligned_col_major_sf, use_packed_ue8m0, (out, out_sf))


@operator()
def _per_token_cast_with_sf_only(
    call: Call,
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    use_e4m3_sf: bool,
    clamp: float,
) -> Tensor:
    (element, block), how = _groups(fmt, num_per_channels), recipes.from_values(round_sf, clamp, False, use_e4m3_sf)
    return blockwise.scales_only(call, x, element, block, how, use_tma_aligned_col_major_sf, use_packed_ue8m0)


@operator("out_sf")
def _per_token_cast_with_sf_only_out(
    call: Call,
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    use_e4m3_sf: bool,
    clamp: float,
    out_sf: Tensor,
) -> None:
    (element, block), how = _groups(fmt, num_per_channels), recipes.from_values(round_sf, clamp, False, use_e4m3_sf)
    blockwise.scales_only(call, x, element, block, how, use_tma_aligned_col_major_sf, use_packed_ue8m0, out_sf)


@operator()
def _per_token_cast_with_precomputed_sf(
    call: Call,
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    sf: Tensor,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
) -> Tensor:
    element, block = _groups(fmt, num_per_channels)
    sf = _as_returned(call, sf, layout.values(x), block, use_tma_aligned_col_major_sf, use_packed_ue8m0)
    return blockwise.cast_with_scales(call, x, element, block, sf, round_sf, use_packed_ue8m0)


@operator("out")
def _per_token_cast_with_precomputed_sf_out(
    call: Call,
    x: Tensor,
    fmt: str,
    num_per_channels: int,
    sf: Tensor,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    out: Tensor,
) -> None:
    element, block = _groups(fmt, num_per_channels)
    sf = _as_returned(call, sf, layout.values(x), block, use_tma_aligned_col_major_sf, use_packed_ue8m0)
    blockwise.cast_with_scales(call, x, element, block, sf, round_sf, use_packed_ue8m0, out)


def _groups(fmt: str, num_per_channels: int) -> tuple[Format, tuple[int, int]]:
    return layout.element_format(fmt), (1, layout.group_size("num_per_channels", num_per_channels))


def _as_words(name: str, sf: Tensor, packed: bool) -> Tensor:
    """View a buffer for packed scales that comes as bytes as the words that the operators take."""
    if not (packed and isinstance(sf, Tensor) and sf.dtype == torch.uint8):
        return sf
    word = layout.scale_layout(choose_backend(sf, needs_cores=False)[0]).word
    if sf.ndim != 2 or sf.shape[1] % word.itemsize or not sf.is_contiguous():
        raise ValueError(f"{name} in uint8 must be a contiguous matrix of whole words, got shape {tuple(sf.shape)}")
    return sf.flatten().view(word).view(len(sf), sf.shape[1] // word.itemsize)


def _may_be_transposed(sf: Tensor) -> bool:
    """Tell whether square scales may be CANN's storage form `sf.T`, which would be misread without a word."""
    if sf.ndim != 2 or sf.shape[0] != sf.shape[1] or sf.shape[0] < 2 or sf.stride(1) != 1:
        return False
    # Inference mode keeps no record of views. A compiler cannot ask for that mode, but can for gradients.
    if not torch.is_grad_enabled() if torch.compiler.is_compiling() else sf.is_inference():
        return True
    return sf._base is not None and sf._base.ndim == 2 and sf._base.stride(0) == 1


def _as_returned(
    call: Call, sf: Tensor, shape: tuple[int, int], block: tuple[int, int], column_major: bool, packed: bool
) -> Tensor:
    """Undo the storage form of given scales. Shape, dtype and flags tell the form; strides never do."""
    is_bytes = packed and sf.dtype == torch.uint8
    if is_bytes:
        word = layout.scale_layout(call.backend).word
        if sf.ndim != 2 or sf.shape[1] % word.itemsize:
            raise ValueError(f"sf in uint8 must be a matrix of whole {word} words, got shape {tuple(sf.shape)}")
        sf = layout.as_words(call, sf, word)
    if not column_major or sf.ndim != 2:
        return sf
    rows, columns = layout.scale_shape(shape, block, sf.dtype)
    # No cast returns bytes, so they are in storage form even if they are square.
    is_stored = (is_bytes or sf.shape != (rows, columns)) and sf.shape == (columns, rows)
    return sf.T if is_stored else sf
