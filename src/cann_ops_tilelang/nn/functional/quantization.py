"""Quantization-aware training."""

import torch
from torch import Tensor

from cann_ops_tilelang.codec import layout
from cann_ops_tilelang.codec.formats import NVFP4_GROUP
from cann_ops_tilelang.nn.functional.common import flat, shape_of
from cann_ops_tilelang.quant import round_trips
from cann_ops_tilelang.runtime import check

_MX_TYPES = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}
_MX_BLOCK = 32


def fake_quantize(
    x: Tensor,
    fmt: str = "e4m3",
    block_size: int | tuple[int, int] | None = None,
    *,
    round_sf: bool = False,
    scale_alg: int | None = None,
    dst_type_max: float = 0.0,
) -> Tensor:
    """Return `x` cast to a narrow format and back, in its own dtype. The gradient passes straight through.

    With the name of a scheme of `checkpoint.quantize` and no other option, a weight becomes the one that is stored.

    Args:
        x: `(..., columns)`, bf16, fp16 or fp32. FP4 needs an even number of columns.
        fmt: `"e4m3"` or `"e2m1"`, with the scales of `per_token_cast` and `per_block_cast`; `"fp8-block"`, which is
            e4m3 in square blocks; `"mxfp8"` or `"mxfp4"`, with the scales of `dynamic_mx_quant`; or `"nvfp4"`, with
            those that `nvfp4_cast` searches for, under the `nvfp4_tensor_scale` and the `nvfp4_importance` of all
            rows of `x`. The converter takes each matrix alone, so do the same with stacked experts and fused layers.
        block_size: The columns that share a scale, or a square's side: by default 128, and for MX 32. NVFP4 has 16.
            In the other formats it may also be `(rows, columns)`; the matrices of a stack must hold whole blocks of
            rows.
        round_sf: Round each scale up to a power of two. Those of MX always are powers of two.
        scale_alg: MX's rule for the scales, as in `dynamic_mx_quant`. By default it is 1 for `"mxfp8"`. For `"mxfp4"`
            it is 2 with a range of 7, or 0 if blocks are not 32 wide, which rule 2 needs.
        dst_type_max: The range of rule 2.
    """
    check.one_of("fmt", fmt, ("e4m3", "e2m1", "fp8-block", "nvfp4", *_MX_TYPES))
    if not shape_of("x", x):
        raise ValueError("x must have shape (..., columns), got ()")
    if fmt in _MX_TYPES:
        result = _as_mx(x, fmt, block_size, scale_alg, dst_type_max)
    elif scale_alg or dst_type_max:
        raise ValueError(f"scale_alg and dst_type_max are for the MX formats, got fmt {fmt!r}")
    elif fmt == "nvfp4":
        check.one_of("block_size with nvfp4", block_size, (None, NVFP4_GROUP))
        check.one_of("round_sf with nvfp4", round_sf, (False,))
        result = round_trips.nvfp4_round_trip(flat(x, 1))
    else:
        result = _in_blocks(x, fmt, 128 if block_size is None else block_size, round_sf)
    return result.view(x.shape)


def _in_blocks(x: Tensor, fmt: str, size: int | tuple[int, int], round_sf: bool) -> Tensor:
    if isinstance(size, (tuple, list)):
        block = layout.block_size("block_size", size)
    else:
        block = (size if fmt == "fp8-block" else 1), size
    if x.ndim > 2 and block[0] > 1 and x.shape[-2] % block[0]:
        raise ValueError(f"a block of {block[0]} rows would span two matrices of x, whose shape is {tuple(x.shape)}")
    return round_trips.block_round_trip(flat(x, 1), "e4m3" if fmt == "fp8-block" else fmt, block, round_sf)


def _as_mx(
    x: Tensor, fmt: str, size: int | tuple[int, int] | None, scale_alg: int | None, dst_type_max: float
) -> Tensor:
    if isinstance(size, (tuple, list)):
        raise TypeError(f"block_size must be an int for {fmt}, got {size}")
    size = _MX_BLOCK if size is None else size
    if scale_alg is None and fmt == "mxfp4" and size == _MX_BLOCK:
        scale_alg, dst_type_max = 2, dst_type_max or 7.0
    elif scale_alg is None:
        scale_alg = 1 if fmt == "mxfp8" else 0
    return round_trips.mx_round_trip(flat(x, 1), _MX_TYPES[fmt], size, scale_alg, dst_type_max)
