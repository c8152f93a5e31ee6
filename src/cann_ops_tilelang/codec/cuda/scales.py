"""Block scales: their rules, and their places in a scale tensor. A scale travels as the bits of its fp32 value."""

from typing import NamedTuple

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cuda.elements import EXPONENT
from cann_ops_tilelang.codec.cuda.variants import Scales
from cann_ops_tilelang.codec.formats import E4M3_IN_FP32, Format, Scaling

NAN = 0x7FC00000
_FRACTION, _TWO_TO_MINUS_127 = 0x7FFFFF, 0x400000


class Stored(NamedTuple):
    """A scale tensor as flat floats or bytes, with the strides of its words in those."""

    kind: Scales
    memory: C.Buffer
    pitch: C.Expr
    step: C.Expr
    tensor_scale: C.Buffer

    def place(self, i: C.Expr, j: C.Expr) -> C.Expr:
        """Return where the scale of block `(i, j)` is."""
        packing = self.kind.packing
        if self.kind.by_column:
            return i // packing * self.pitch + j * self.step + i % packing
        return i * self.pitch + j // packing * self.step + j % packing

    def fetch(self, i: C.Expr, j: C.Expr) -> C.Expr:
        """Return a block's entry for `expand`. This does not wait for the load."""
        entry = self.memory[self.place(i, j)]
        return C.bits(entry) if self.memory.dtype == "float32" else T.cast(entry, "uint32")


def parameters(name: str, kind: Scales) -> Stored:
    """Append a scale tensor to the parameters of the kernel that is being traced."""
    memory = builder.arg(
        name, T.Tensor(C.sizes(f"{name}_size"), "uint8" if kind.packing > 1 or kind.is_e4m3 else "float32")
    )
    pitch, step = (builder.arg(f"{name}_{stride}", T.int64()) for stride in ("pitch", "step"))
    tensor_scale = builder.arg(f"{name}_tensor_scale", T.Tensor((1,), "float32")) if kind.has_tensor_scale else None
    return Stored(kind, memory, pitch, step, tensor_scale)


def expand(entry: C.Expr, kind: Scales) -> C.Expr:
    """Return the scale that an entry stands for."""
    if kind.is_e4m3:
        finite = C.bits(C.from_bits((entry & 0x7F) << 20 | (entry & 0x80) << 24) * (1 / E4M3_IN_FP32))
        return T.Select((entry & 0x7F) == 0x7F, T.uint32(NAN), finite)
    if kind.packing == 1:
        return entry
    finite = T.max(entry << 23, T.uint32(_TWO_TO_MINUS_127)) if kind.mx else entry << 23
    return T.Select(entry == 0xFF, T.uint32(NAN), finite)


@T.macro
def write(stored: Stored, i: C.Expr, j: C.Expr, scale: C.Expr) -> None:
    """Store the scale of block `(i, j)`."""
    if stored.kind.is_e4m3:
        code = T.min(C.bits(C.from_bits(scale) * E4M3_IN_FP32) >> 20, T.uint32(0x7F))
        stored.memory[stored.place(i, j)] = T.cast(code, "uint8")
    elif stored.kind.packing == 1:
        stored.memory[stored.place(i, j)] = C.from_bits(scale)
    else:
        stored.memory[stored.place(i, j)] = T.cast(scale >> 23, "uint8")


@T.macro
def from_peak(peak: C.Expr, element: Format, scaling: Scaling, bound: C.Expr) -> tuple[C.Expr, C.Expr]:
    """Return a block's scale and multiplier, from the bits of its largest magnitude."""
    if scaling == "exact":
        amax = T.max(C.from_bits(peak), bound)
        scale, multiplier = C.bits(amax / element.largest), C.bits(element.largest / amax)
    else:
        if scaling == "ceil":
            # The fraction carries into the exponent if it is above that of the format's largest value.
            spare = _FRACTION - int((element.largest / 2**element.emax - 1) * 2**23)
            scale = ((T.max(peak, C.bits(bound)) + spare) & EXPONENT) - (element.emax << 23)
        elif scaling == "mx_floor":
            scale = T.max(peak & EXPONENT, T.uint32(element.emax << 23)) - (element.emax << 23)
        else:
            quotient = C.bits(C.from_bits(peak) / bound)
            is_small = quotient <= (_TWO_TO_MINUS_127 if scaling == "mx_ceil" else _FRACTION)
            scale = T.Select(is_small, T.uint32(0), (quotient + _FRACTION) & EXPONENT)
        multiplier = _invert_power(scale)
    return T.Select(peak < EXPONENT, scale, T.uint32(NAN)), T.Select(peak < EXPONENT, multiplier, T.uint32(NAN))


@T.macro
def multiplier_of(scale: C.Expr, scaling: Scaling) -> C.Expr:
    """Return the multiplier for a scale that the caller gave."""
    if scaling == "given":
        multiplier = C.bits(1.0 / C.from_bits(scale))
    else:
        power = scale & EXPONENT
        multiplier = T.Select(power < EXPONENT, _invert_power(power), T.uint32(NAN))
    return multiplier


def _invert_power(power: C.Expr) -> C.Expr:
    return T.max(T.uint32(254 << 23) - power, T.uint32(_TWO_TO_MINUS_127))
