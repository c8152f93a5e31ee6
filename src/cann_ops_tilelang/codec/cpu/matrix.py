"""Declaring a matrix, reading the magnitudes of plain values, and writing codes."""

import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu.variants import Encoding
from cann_ops_tilelang.codec.formats import Format


def declare(name: str, kind: torch.dtype | Encoding) -> V.Buffer:
    """Declare values or codes, whose rows may be spaced apart."""
    rows, width, pitch = V.sizes(f"{name}_rows", f"{name}_width", f"{name}_pitch")
    return T.StridedTensor((rows, width), (pitch, 1), "uint8" if isinstance(kind, Encoding) else V.storage(kind))


def magnitude_type(dtype: torch.dtype) -> str:
    """Return the vector type of `load_magnitudes`. Those of bf16 values need only their own 16 bits."""
    return V.HALVES if dtype == torch.bfloat16 else V.INTS


def zero_magnitudes(dtype: torch.dtype) -> V.Expr:
    """Return zeros of that type."""
    return V.halves(0) if dtype == torch.bfloat16 else V.splat(0)


def load(first: V.Expr, count: V.Expr) -> V.Expr:
    """Return `count` values in fp32. A producer may hold whole vectors, with zeros past the row's end."""
    return first if first.dtype == V.FLOATS else V.load(first, count)


def load_magnitudes(first: V.Expr, count: V.Expr) -> V.Expr:
    """Return integers that order like the magnitudes of `count` values, with NaN above infinity."""
    if first.dtype == V.storage(torch.bfloat16):
        return V.load_bits(first, count) & V.halves(0x7FFF)
    return V.magnitude_bits(load(first, count))


def fp32_bits(magnitudes: V.Expr) -> V.Expr:
    """Return the fp32 bits of what `load_magnitudes` gave."""
    return V.as_high_halves(magnitudes) if magnitudes.dtype == V.HALVES else magnitudes


def store_codes(
    data: V.Buffer, element: Format, row: V.Expr, column: V.Expr, codes: V.Expr, count: V.Expr, bypasses_cache: V.Expr
) -> V.Expr:
    """Store `count` codes."""
    if element.bits == 8:
        return V.store(data[row, column], codes, count, bypasses_cache)
    return V.store_nibbles(data[row, V.div(column, 2)], codes, count, bypasses_cache)
