"""The kernel of `cast`. A thread takes as many elements as fill a pack of the narrower dtype."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda import elements, stochastic
from cann_ops_tilelang.codec.cuda.matrices import Packs
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.codec.stochastic import UNSCALED_BLOCK
from cann_ops_tilelang.runtime import Call


def forward(call: Call, *, x: Tensor, result: Tensor, is_stochastic: bool) -> None:
    convert(x.dtype, result.dtype, is_stochastic)(x.contiguous().view(-1), result.view(-1))


@cuda.kernel
def convert(source: torch.dtype, target: torch.dtype, is_stochastic: bool) -> C.PrimFunc:
    (size,), pack = C.sizes("size"), 16 // min(source.itemsize, target.itemsize)

    @T.prim_func
    def convert(x: T.Tensor((size,), C.element(source)), result: T.Tensor((size,), C.element(target))) -> None:
        with T.Kernel(C.blocks(size, C.THREADS * pack), threads=C.THREADS) as block:
            number = C.keep(C.item(block))
            read, written = T.alloc_local((pack,), C.element(source)), T.alloc_local((pack,), C.element(target))
            values, first = C.floats(pack), number * pack
            if first + pack <= size:
                C.move(read[0], x[first], pack)
            else:
                for i in T.unroll(pack):
                    read[i] = x[T.min(first + i, size - 1)]
            C.move(values[0], read[0], pack)
            if is_stochastic:
                _round_stochastically(values, target, Packs(pack, False, size), number)
            C.move(written[0], values[0], pack)
            if first + pack <= size:
                C.move(result[first], written[0], pack)
            else:
                for i in T.unroll(pack):
                    if first + i < size:
                        result[first + i] = written[i]

    return convert


@T.macro
def _round_stochastically(values: C.Buffer, target: torch.dtype, packs: Packs, number: C.Expr) -> None:
    """Move a pack's values to neighbours that `target` holds. All threads must come here."""
    digest = T.alloc_local((1,), "uint32")
    digest[0] = T.uint32(0)
    stochastic.add_terms(digest, values, packs, 0, number)
    for step in T.unroll((UNSCALED_BLOCK // packs.size).bit_length() - 1):
        digest[0] += T.shfl_xor(digest[0], 1 << step)
    uniforms = stochastic.uniforms(digest, values, packs, 0, number)
    for i in T.unroll(packs.size):
        if target == torch.bfloat16:
            goes_up = uniforms[i] * 2.0**16 < T.cast(C.bits(values[i]) & 0xFFFF, "float32")
            chosen = C.from_bits(((C.bits(values[i]) >> 16) + T.cast(goes_up, "uint32")) << 16)
        else:
            chosen = elements.round_stochastically(values[i], E4M3, uniforms[i])
        values[i] = T.Select(T.isnan(values[i]), values[i], chosen)
