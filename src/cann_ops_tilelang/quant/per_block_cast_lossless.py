"""From FP4 to FP8 under coarser blocks, with no value changed."""

import torch
from torch import Tensor

from cann_ops_tilelang.codec import layout, limits
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.codec.quantized import QuantTensor
from cann_ops_tilelang.quant.ascend import per_block_cast_lossless as ascend
from cann_ops_tilelang.quant.cpu import per_block_cast_lossless as cpu
from cann_ops_tilelang.quant.cuda import per_block_cast_lossless as cuda
from cann_ops_tilelang.runtime import Call, Launchers, check, operator

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)


def per_block_cast_lossless(
    x: QuantTensor,
    fmt: str,
    x_block_size: tuple[int, int],
    out_block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
) -> QuantTensor:
    """Re-encode an e2m1 pair as e4m3 under larger blocks, so that both dequantize to the same bits.

    With E the biased exponent of a scale, for each output block:

        E_out = max(largest E_in of its input blocks - 6, 0)
        data  = e2m1 value * 2^(E_in - E_out)

    Args:
        x: An e2m1 pair whose scales, in any layout, are powers of two.
        fmt: `"e4m3"`.
        x_block_size: The blocks of `x`.
        out_block_size: The blocks of the result, each side a multiple of that of `x_block_size`.
        use_tma_aligned_col_major_sf: With the other flags, the layout of the new scales, as in `per_block_cast`.
            They are powers of two whatever `round_sf` is.

    Raises:
        ValueError: If a value would change. That is so if a scale is not finite, or if a block that is not all zeros
            has a scale that is no power of two, or `E_in < E_out - 5`, or `E_out = 0`. On an accelerator this is a
            device assertion.
    """
    data, sf = layout.split_pair(x)
    return _per_block_cast_lossless(
        data, sf, fmt, x_block_size, out_block_size, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    )


@operator()
def _per_block_cast_lossless(
    call: Call,
    data: Tensor,
    sf: Tensor,
    fmt: str,
    x_block_size: tuple[int, int],
    out_block_size: tuple[int, int],
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
) -> tuple[Tensor, Tensor]:
    check.one_of("fmt", fmt, ("e4m3",))
    check.dtype("data", data, (torch.int8,))
    check.dtype("sf", sf, (torch.float32, torch.int16, torch.int32))
    source = layout.pair(data, sf, layout.block_size("x_block_size", x_block_size))
    block = layout.block_size("out_block_size", out_block_size)
    if block[0] % source.block[0] or block[1] % source.block[1]:
        raise ValueError(f"out_block_size must be a multiple of x_block_size {source.block} on each axis, got {block}")
    dtype = layout.scale_dtype(call, round_sf, use_packed_ue8m0)
    shape = source.shape
    out_data = layout.codes(call, shape, E4M3)
    target, out_sf = layout.target(call, shape, E4M3, block, out_data, dtype, use_tma_aligned_col_major_sf)
    for each in (source.block, block):
        limits.require_block(call, each, shape[1])
    if out_data.numel():
        _launch(call, source=source, target=target)
    return out_data, out_sf
