"""The formats of quantized matrices, and the casts to and from them. The codes are those of `checkpoint.quantize`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import quant
from cann_ops_tilelang.codec import layout
from cann_ops_tilelang.quant.cast_back import OUTPUT_DTYPES
from cann_ops_tilelang.runtime import check

Block = tuple[int, int]

SCHEMES = ("fp8-block", "mxfp8", "mxfp4", "nvfp4")
DTYPE_NAMES = {dtype: name for name, dtype in OUTPUT_DTYPES.items()}

_SIDES = (128, 64, 32)
_ROW_PART = 128  # a row with one scale is decoded in these, so that all widths share a kernel


class Format(NamedTuple):
    scheme: str
    block: Block
    scale_dtype: torch.dtype
    """fp32, e4m3, or uint8 for E8M0."""
    round_sf: bool = False
    """Whether quantizing rounds fp32 scales up to powers of two."""
    divides: bool = False
    """Whether NVFP4's scale for the tensor is stored as a divisor, as compressed-tensors does, and not as a factor."""

    @property
    def is_packed(self) -> bool:
        return self.scheme in ("mxfp4", "nvfp4")

    @property
    def leaves(self) -> tuple[str, ...]:
        """The converter's names for the codes, the scales, and the tensor's scale if there is one."""
        if self.scheme == "fp8-block":
            return "weight", "weight_scale_inv"
        names = "weight_packed" if self.is_packed else "weight", "weight_scale"
        return (*names, "weight_global_scale") if self.scheme == "nvfp4" else names


def format_named(scheme: str, block: int | Block | None, scale_fmt: str | None, rows: int, columns: int) -> Format:
    """Check a user's options for matrices of this size."""
    check.one_of("scheme", scheme, SCHEMES)
    if scheme == "fp8-block":
        check.one_of("scale_fmt", scale_fmt, (None, "float", "ue8m0"))
        if block is None:
            block = next((side for side in _SIDES if rows % side == columns % side == 0), _SIDES[0])
        sides = tuple(block) if isinstance(block, (tuple, list)) else (block, block)
        if len(sides) != 2 or any(type(side) is not int for side in sides):
            raise TypeError(f"block must be an int or two of them, got {block!r}")
        return Format(scheme, layout.block_size("block", (sides[0], sides[1])), torch.float32, scale_fmt == "ue8m0")
    width = 16 if scheme == "nvfp4" else 32
    if scale_fmt is not None:
        raise ValueError(f"scale_fmt is an option of fp8-block, and not of {scheme}")
    if block not in (None, width, (1, width)):
        raise ValueError(f"block must be {width} for {scheme}, got {block}")
    if scheme != "mxfp8" and columns % 2:
        raise ValueError(f"{scheme} has two codes in a byte, so a weight's rows must have an even size, got {columns}")
    if scheme == "nvfp4":
        return Format(scheme, (1, width), torch.float8_e4m3fn, divides=True)
    return Format(scheme, (1, width), torch.uint8)


def encode(matrix: Tensor, fmt: Format, maximum: float) -> tuple[Tensor, ...]:
    """Return what `Format.leaves` names. `maximum` is the largest magnitude of all that shares the tensor's scale."""
    importance = quant.nvfp4_importance(matrix) if fmt.scheme == "nvfp4" else None
    stored = _cast(matrix, fmt, maximum, importance)
    # A value near the end of its dtype's range may be rounded up, out of it. This limit is a code in its block.
    limit = math.ldexp(0.75 if fmt.is_packed else 0.875, math.frexp(torch.finfo(matrix.dtype).max)[1])
    if maximum > limit:
        scales = factors(stored[1]) / stored[2] if fmt.divides else stored[1]
        if not decode(stored[0], scales, fmt.block, matrix.dtype).isfinite().all():
            return _cast(matrix.clamp(-limit, limit), fmt, maximum, importance)
    return stored


def _cast(matrix: Tensor, fmt: Format, maximum: float, importance: Tensor | None) -> tuple[Tensor, ...]:
    if fmt.scheme == "fp8-block":
        return tuple(quant.per_block_cast(matrix, "e4m3", fmt.block, round_sf=fmt.round_sf))
    if fmt.scheme == "nvfp4":
        factor = quant.nvfp4_tensor_scale(torch.tensor(maximum, dtype=torch.float32, device=matrix.device))
        return *quant.nvfp4_cast(matrix, factor, importance=importance), factor.reciprocal()
    if fmt.is_packed:
        codes, pairs = quant.dynamic_mx_quant(matrix, dst_type=torch.float4_e2m1fn_x2, scale_alg=2, dst_type_max=7.0)
    else:
        codes, pairs = quant.dynamic_mx_quant(matrix, dst_type=torch.float8_e4m3fn, scale_alg=1)
    return codes, pairs.flatten(1)[:, : -(-matrix.shape[1] // fmt.block[1])].view(torch.uint8)


def factors(scales: Tensor) -> Tensor:
    """Return scales in fp32."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def decode(codes: Tensor, scales: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """Multiply the codes of one matrix by their scales."""
    scales, (height, width) = factors(scales), block
    if height > 1:
        scales = scales[torch.arange(len(codes), device=codes.device) // height]
    if codes.dtype != torch.float8_e4m3fn:
        codes = codes.view(torch.int8)
    elif scales.shape[1] == 1:
        scales, width = scales.repeat(1, -(-codes.shape[1] // _ROW_PART)), _ROW_PART
    return quant.cast_back((codes, scales), DTYPE_NAMES[dtype], (1, width))
