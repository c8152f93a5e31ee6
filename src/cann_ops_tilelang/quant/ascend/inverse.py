"""Launchers of the kernels that read a quantized pair and take no maximum of its values."""

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.quant.ascend.storage import operands
from cann_ops_tilelang.quant.types import Quantized
from cann_ops_tilelang.runtime import Call

_DEQUANTIZE, _LOSSLESS = (f"{__package__}.{module}" for module in ("dequantizing", "lossless"))

_LOSSLESS_HEIGHTS = (1, 2, 4, 8, 16, 32, 64, 128)
_LOSSLESS_WIDTHS = (32, 64, 128, 256)


def dequantize(call: Call, source: Quantized, result: Tensor) -> None:
    data, sf, storage = operands(source)
    kernel = ascend.kernel(_DEQUANTIZE, "dequantize", storage, result.dtype)
    kernel(data, sf, result, result.shape[0] // source.period, source.period, call.cores)


def widen_losslessly(call: Call, source: Quantized, target: Quantized) -> None:
    # The input blocks divide the output blocks, so their width is a power of two as well.
    (x_height, x_width), (height, width) = source.block, target.block
    if (
        x_height != 1
        or x_width < _LOSSLESS_WIDTHS[0]
        or height not in _LOSSLESS_HEIGHTS
        or width not in _LOSSLESS_WIDTHS
    ):
        raise NotImplementedError(
            f"on Ascend the blocks of a lossless cast are {_LOSSLESS_WIDTHS} columns wide, and 1 row high in the input "
            f"and {_LOSSLESS_HEIGHTS} in the output, got x_block_size {source.block} and out_block_size {target.block}"
        )
    (x, x_sf, x_storage), (data, sf, storage) = operands(source), operands(target)
    ascend.kernel(_LOSSLESS, "widen_losslessly", x_storage, storage)(x, x_sf, data, sf, call.cores)
