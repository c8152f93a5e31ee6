"""The kernel of `cast`. A task is a run of the flattened elements."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu import elements, stochastic
from cann_ops_tilelang.codec.cpu.launching import TASK_ELEMENTS
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.codec.stochastic import UNSCALED_BLOCK
from cann_ops_tilelang.runtime import Call

_PREFETCH_BYTES = 4096


def forward(call: Call, *, x: Tensor, result: Tensor, is_stochastic: bool) -> None:
    tasks, bypasses_cache = -(-x.numel() // TASK_ELEMENTS), cpu.should_stream(result, 0)
    convert(x.dtype, result.dtype, is_stochastic)(tasks, x.nbytes + result.nbytes, x, result, x.numel(), bypasses_cache)


@cpu.kernel
def convert(source: torch.dtype, target: torch.dtype, is_stochastic: bool) -> V.PrimFunc:
    shape = V.sizes("elements")

    @T.prim_func
    def convert(
        task: T.int64,
        x: T.Tensor(shape, V.storage(source)),
        result: T.Tensor(shape, V.storage(target)),
        size: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            first, table = V.keep(task * TASK_ELEMENTS), elements.alloc_byte_table(E4M3)
            for start, length in V.spans(V.keep(T.min(TASK_ELEMENTS, size - first)), UNSCALED_BLOCK):
                digest = stochastic.digest_of(x, first + start, length) if is_stochastic else None
                for offset, count in V.vectors(length):
                    at = V.keep(first + start + offset)
                    V.prefetch(x[at + _PREFETCH_BYTES // source.itemsize])
                    keys = stochastic.keys(at) if is_stochastic else None
                    V.store(result[at], _converted(x[at], count, target, table, digest, keys), count, bypasses_cache)

    return convert


@T.macro
def _converted(
    first: T.Ref, count: V.Expr, target: torch.dtype, table: V.Buffer, digest: V.Expr, keys: V.Expr
) -> V.Expr:
    """Return what `V.store` takes for `target`. Without a digest it is rounded to nearest."""
    is_e4m3 = first.dtype == V.storage(torch.float8_e4m3fn)
    values = V.keep(elements.decode_bytes(V.load_bits(first, count), E4M3, table) if is_e4m3 else V.load(first, count))
    fits_bfloat = is_e4m3 or first.dtype == V.storage(torch.bfloat16)
    if target == torch.float8_e4m3fn:
        if digest is not None:
            cut = elements.cut_product(values, V.splat(1.0), E4M3, "stochastic", stochastic.uniform(digest, keys))
        elif fits_bfloat:
            cut = V.high_halves(V.bits(values)) if is_e4m3 else V.load_bits(first, count)
        else:
            cut = elements.cut_product(values, V.splat(1.0), E4M3, "rint", None)
        bfloats, unit = V.keep(cut), V.halves(elements.bfloat_offset(V.float_bits(1.0), E4M3))
        codes = elements.encode_bfloats(bfloats, unit, E4M3, "rint", False)
        converted = V.if_less(V.halves(elements.EXPONENT >> 16), bfloats & V.halves(0x7FFF), V.halves(0x7F), codes)
    elif digest is not None:
        # The complement of a random low half carries exactly if that is below the value's own.
        raised = V.bits(values) + (V.shift_right_unsigned(stochastic.words(digest, keys), 16) ^ 0xFFFF)
        converted = V.high_halves(V.if_equal(values, values, raised, elements.NAN))
    else:
        converted = V.high_halves(V.bits(values)) if fits_bfloat and target == torch.bfloat16 else values
    return converted
