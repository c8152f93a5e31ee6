"""From the scales of square blocks to the packed scales of each row, for weights and their transposes."""

from collections.abc import Sequence

from torch import Tensor

from cann_ops_tilelang.codec import layout
from cann_ops_tilelang.quant.ascend import batched_transpose_weight_sf as ascend
from cann_ops_tilelang.quant.cpu import batched_transpose_weight_sf as cpu
from cann_ops_tilelang.quant.cuda import batched_transpose_weight_sf as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator

BLOCK_SIZE = Limit("block size", cpu=2**20, ascend=256, cuda=2**20)

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)


def batched_transpose_weight_sf(
    sf: Sequence[Tensor],
    block_size: int,
    transpose_sf1s: Sequence[bool],
    outs: Sequence[tuple[Tensor, Tensor] | None],
) -> list[tuple[Tensor, Tensor]]:
    """Return for each weight `(sf0, sf1)`: the packed, column-major scales of its rows, and of its transpose's rows.

    With b the block size, E the scales' exponent fields and F bytes in a word (an int16, but on CUDA an int32):

        byte f of sf0[r, p] = E[r // b, F * p + f]
        byte f of sf1[c, p] = E[F * p + f, c // b]

    Bytes past the last block are 0. For a weight of n × k, `sf0` has n rows and `sf1` has k.

    Args:
        sf: For each weight `(n / b, k / b)` or `(groups, n / b, k / b)` fp32; the results then have that first axis
            too. A scale is zero, a power of two, or the NaN of a block that is not finite. Any other is a `ValueError`
            on the CPU, and an assertion on a device.
        transpose_sf1s: For each weight, whether `sf1` comes with its last two axes swapped, and so contiguous.
        outs: For each weight `None`, or its pair from an earlier call, which is filled and returned.
    """
    if not all([isinstance(each, (list, tuple)) for each in (sf, transpose_sf1s, outs)]):
        raise TypeError("sf, transpose_sf1s and outs must each be a list or a tuple")
    if not len(sf) == len(transpose_sf1s) == len(outs):
        lengths = len(sf), len(transpose_sf1s), len(outs)
        raise ValueError(f"sf, transpose_sf1s and outs must have one length, got {lengths}")
    if not all([isinstance(flag, bool) for flag in transpose_sf1s]):
        raise TypeError(f"transpose_sf1s must hold bools, got {transpose_sf1s}")
    new = [scales for scales, out in zip(sf, outs, strict=True) if out is None]
    made = iter(_batched_transpose_weight_sf(new, block_size) if new else ())
    pairs, given = [], []
    buffers: list[Tensor] = []
    for scales, is_swapped, out in zip(sf, transpose_sf1s, outs, strict=True):
        if out is None:
            sf0, sf1 = next(made), next(made)
            pairs.append((sf0.mT, sf1 if is_swapped else sf1.mT))
            continue
        if not (isinstance(out, (list, tuple)) and len(out) == 2 and all([_is_matrix(each) for each in out])):
            raise TypeError("an entry of outs must be None or a pair (sf0, sf1) from an earlier call")
        pairs.append((out[0], out[1]))
        given.append(scales)
        buffers += out[0].mT, out[1] if is_swapped else out[1].mT
    if given:
        _batched_transpose_weight_sf_out(given, block_size, buffers)
    return pairs


@operator()
def _batched_transpose_weight_sf(call: Call, sf: list[Tensor], block_size: int) -> list[Tensor]:
    """Here and below each weight has two results, which are as they lie in memory: a row for each word."""
    word = layout.scale_layout(call.backend).word
    outs = [call.empty(shape, word) for shape in _shapes(call, sf, block_size)]
    _launch(call, sf=sf, block_size=block_size, sf0=outs[0::2], sf1=outs[1::2])
    return outs


@operator("outs")
def _batched_transpose_weight_sf_out(call: Call, sf: list[Tensor], block_size: int, outs: list[Tensor]) -> None:
    for shape, out in zip(_shapes(call, sf, block_size), outs, strict=True):
        check.output("a tensor of outs, with its words as rows,", out, (layout.scale_layout(call.backend).word,), shape)
    _launch(call, sf=sf, block_size=block_size, sf0=outs[0::2], sf1=outs[1::2])


def _is_matrix(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1


def _shapes(call: Call, sf: list[Tensor], block_size: int) -> list[tuple[int, ...]]:
    check.count("block_size", block_size)
    BLOCK_SIZE.require(call, block_size)
    packing, shapes = layout.scale_layout(call.backend).word.itemsize, []
    for scales in sf:
        axes = ("groups", "n / block_size", "k / block_size")[scales.ndim == 2 :]
        *groups, down, across = check.axes("each tensor of sf", scales, check.FP32, *axes)
        check.not_empty("each tensor of sf", scales.shape)
        shapes += [
            (*groups, -(-words // packing), rows * block_size) for words, rows in ((across, down), (down, across))
        ]
    return shapes
