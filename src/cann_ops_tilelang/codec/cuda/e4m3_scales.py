"""The rules `e4m3` and `searched`. In a search, one thread has all of a block."""

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda.elements import EXPONENT
from cann_ops_tilelang.codec.cuda.scales import NAN
from cann_ops_tilelang.codec.formats import (
    E2M1,
    E4M3,
    E4M3_IN_FP32,
    LARGEST_E4M3_CODE,
    NEIGHBOURS,
    NVFP4_GROUP,
    SMALLEST_E4M3,
    Format,
    neighbour,
)


@T.macro
def from_peak(
    peak: C.Expr, element: Format, bound: C.Expr, tensor_scale: C.Buffer, searched: tuple[C.Buffer, ...] | None
) -> tuple[C.Expr, C.Expr]:
    """Return what `scales.from_peak` does. For a search, `searched` has the block's values and their importance."""
    scale, factor = C.floats(1), 1.0 if tensor_scale is None else C.keep(tensor_scale[0])
    exact = C.keep(T.max(C.from_bits(peak), bound) / element.largest)
    scale[0] = T.max(_nearest(exact / factor, E4M3), SMALLEST_E4M3)
    if searched is not None:
        _search(scale, searched[0], searched[1], factor)
    multiplier = C.bits(1.0 / C.keep(scale[0] * factor))
    return T.Select(peak < EXPONENT, C.bits(scale[0]), T.uint32(NAN)), T.Select(
        peak < EXPONENT, multiplier, T.uint32(NAN)
    )


@T.macro
def importance_of(importance: C.Buffer, block: C.Expr) -> C.Buffer:
    """Return that of a block's columns, or zero past the matrix."""
    own = C.floats(NVFP4_GROUP)
    for i in T.unroll(NVFP4_GROUP):
        own[i] = 0.0
        if block * NVFP4_GROUP + i < importance.shape[0]:
            own[i] = importance[block * NVFP4_GROUP + i]
    return own


@T.macro
def _search(best: C.Buffer, values: C.Buffer, importance: C.Buffer, factor: C.Expr) -> None:
    least, error = C.floats(1), C.floats(1)
    least[0] = C.from_bits(T.uint32(EXPONENT))
    own_code = C.keep(T.cast(C.bits(best[0] * E4M3_IN_FP32) >> 20, "int32"))
    for trial in T.serial(len(NEIGHBOURS)):
        code = T.cast(T.min(T.max(own_code + neighbour(trial), 1), LARGEST_E4M3_CODE), "uint32")
        scale = C.keep(C.from_bits(code << 20) * (1 / E4M3_IN_FP32))
        multiplier = C.keep(1.0 / C.keep(scale * factor))
        error[0] = 0.0
        for i in T.unroll(NVFP4_GROUP):
            size = C.keep(T.abs(values[i]) * multiplier)
            distance = C.keep(size - _nearest(size, E2M1))
            error[0] += C.keep(distance * distance) * importance[i]
        error[0] *= C.keep(scale * scale)
        if error[0] < least[0]:
            best[0] = scale
            least[0] = error[0]


def _nearest(magnitude: C.Expr, element: Format) -> C.Expr:
    """Return the nearest value of a format, saturating. In a sum with `large` the last bit is worth one step."""
    saturated = C.keep(T.min(magnitude, element.largest))
    binade = T.max(C.bits(saturated) & EXPONENT, T.uint32((127 + element.emin) << 23))
    large = C.keep(C.from_bits(binade + ((23 - element.mantissa) << 23)))
    return C.keep(C.keep(saturated + large) - large)
