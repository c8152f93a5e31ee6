"""A token cast at the end of a kernel whose neighbouring threads have neighbouring packs of a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cuda import elements, launching, matrices, scales
from cann_ops_tilelang.codec.cuda.variants import Scales
from cann_ops_tilelang.codec.formats import Format, Scaling
from cann_ops_tilelang.codec.fusion import CUDA_PACK, Fusion


class Cast(NamedTuple):
    """What is fixed in a kernel that casts."""

    element: Format
    scales: Scales
    scaling: Scaling
    lanes: int
    """The threads that share a scale."""


@dataclass(frozen=True)
class Parameters:
    """The codec's part of a kernel's parameters."""

    cast: Cast
    data: matrices.Matrix
    sf: Any
    packs: matrices.Packs
    bound: C.Expr


def launch(
    kernel_for: Callable[[Cast | None], Callable[..., None]], inputs: Sequence[Any], fusion: Fusion | None
) -> None:
    """Run a kernel that has parameters for `inputs`, and then `parameters`."""
    if fusion is None:
        kernel_for(None)(*inputs)
        return
    target, how = fusion
    assert target.data is not None
    assert target.sf is not None
    (rows, columns), group, kind = target.shape, target.block[1], launching.scales_of(target)
    codes, per_byte = target.data.view(torch.uint8), target.format.per_byte
    data = launching.in_packs(codes, CUDA_PACK // per_byte)
    sf = target.sf if cuda.is_aligned(target.sf[0, 0]) else cuda.aligned(target.sf)
    if target.sf_rows > rows or -(-columns // group) % kind.packing:  # no thread is there for the padding
        sf.as_strided((target.sf_rows, sf.shape[1]), sf.stride()).zero_()
    written = launching.readable([data], CUDA_PACK // per_byte)[0]
    kernel = kernel_for(Cast(target.format, kind, how.scaling, group // CUDA_PACK))
    kernel(*inputs, *written, *launching.flat_scales(sf, target.sf_rows), columns // CUDA_PACK, how.bound)
    cuda.copy_back(codes, data)
    cuda.copy_back(target.sf, sf)


def parameters(cast: Cast | None) -> Any:
    """Append those of a cast, if there is one, to the kernel that is being traced."""
    if cast is None:
        return None
    data, sf = matrices.parameters("data", torch.uint8), scales.parameters("sf", cast.scales)
    packs = matrices.Packs(CUDA_PACK, True, builder.arg("data_packs", T.int64()))
    return Parameters(cast, data, sf, packs, builder.arg("bound", T.float32()))


@T.macro
def quantize(target: Parameters, row: C.Expr, pack: C.Expr, values: C.Buffer, is_inside: C.Expr) -> None:
    """Cast a pack of fp32 values, and overwrite them. All threads must come here, also those past the row's end."""
    cast, peak = target.cast, T.alloc_local((1,), "uint32")  # as an integer, so that NaN is the largest
    T.clear(peak)
    if is_inside:
        for i in T.unroll(CUDA_PACK):
            peak[0] = T.max(peak[0], C.bits(values[i]) & elements.MAGNITUDE)
    for step in T.unroll(cast.lanes.bit_length() - 1):
        peak[0] = T.max(peak[0], T.shfl_xor(peak[0], 1 << step))
    if is_inside:
        scale, inverse = scales.from_peak(peak[0], cast.element, cast.scaling, target.bound)
        if C.thread() % cast.lanes == 0:
            scales.write(target.sf, row, pack // cast.lanes, scale)
        multiplier = C.floats(1)
        multiplier[0] = C.from_bits(inverse)
        codes = elements.encode(values, multiplier, cast.element, "rint", None, peak[0] >= elements.EXPONENT)
        matrices.write(target.data, target.packs, row, pack, codes)
