"""Quantization-aware training."""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import quant
from cann_ops_tilelang.codec import layout
from cann_ops_tilelang.nn.functional.common import flat, shape_of, shaped
from cann_ops_tilelang.quant.cast_back import OUTPUT_DTYPES
from cann_ops_tilelang.runtime import check

_MX_TYPES = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}
_DTYPE_NAMES = {dtype: name for name, dtype in OUTPUT_DTYPES.items()}


def fake_quantize(
    x: Tensor,
    fmt: str = "e4m3",
    block_size: int | tuple[int, int] | None = None,
    *,
    round_sf: bool = False,
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
) -> Tensor:
    """Return `x` cast to a narrow format and back, in its own dtype. The gradient passes straight through.

    Args:
        x: `(..., columns)`, bf16, fp16 or fp32. FP4 needs an even number of columns.
        fmt: `"e4m3"` or `"e2m1"`, with the scales of `per_token_cast` and `per_block_cast`; or `"mxfp8"` or `"mxfp4"`,
            with those of `dynamic_mx_quant`.
        block_size: The columns that share a scale: by default 128, and for MX 32. Outside MX it may also be
            `(rows, columns)`; the matrices of a stack must then hold whole blocks of rows.
        round_sf: Round each scale up to a power of two. Those of MX always are powers of two.
        scale_alg: MX's rule for the scales, as in `dynamic_mx_quant`. `checkpoint.quantize` takes 1 for `"mxfp8"`, and
            2 with `dst_type_max=7` for `"mxfp4"`; train under the rule that the weights will be stored with.
        dst_type_max: The range of rule 2.
    """
    check.one_of("fmt", fmt, ("e4m3", "e2m1", *_MX_TYPES))
    if not shape_of("x", x):
        raise ValueError("x must have shape (..., columns), got ()")
    if fmt not in _MX_TYPES and (scale_alg or dst_type_max):
        raise ValueError(f"scale_alg and dst_type_max are for the MX formats, got fmt {fmt!r}")
    if block_size is None:
        block_size = 32 if fmt in _MX_TYPES else 128
    if isinstance(block_size, (tuple, list)):
        if fmt in _MX_TYPES:
            raise TypeError(f"block_size must be an int for {fmt}, got {block_size}")
        rows = layout.block_size("block_size", block_size)[0]
        if x.ndim > 2 and x.shape[-2] % rows:
            raise ValueError(f"a block of {rows} rows would span two matrices of x, whose shape is {tuple(x.shape)}")
    return _RoundTrip.apply(x, fmt, block_size, round_sf, (scale_alg, dst_type_max))


class _RoundTrip(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, fmt: str, block_size: Any, round_sf: bool, rule: tuple[int, float]) -> Tensor:
        matrix, dtype = flat(x, 1), _DTYPE_NAMES[x.dtype]
        if fmt in _MX_TYPES:
            element = _MX_TYPES[fmt]
            y, scales = quant.dynamic_mx_quant(
                matrix, dst_type=element, block_size=block_size, scale_alg=rule[0], dst_type_max=rule[1]
            )
            result = quant.dynamic_mx_dequant(y, scales, src_type=element, block_size=block_size, out_dtype=x.dtype)
        else:
            block: Any = block_size if isinstance(block_size, (tuple, list)) else (1, block_size)
            result = quant.cast_back(quant.per_block_cast(matrix, fmt, block, round_sf=round_sf), dtype, block)
        return shaped(result, x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        return grad, None, None, None, None
