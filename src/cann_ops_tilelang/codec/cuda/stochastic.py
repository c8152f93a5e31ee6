"""The random numbers that `codec.stochastic` defines, a pack at a time."""

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.codec.cuda.matrices import Packs
from cann_ops_tilelang.codec.stochastic import FIRST_FACTOR, GOLDEN, NUMBER_BITS, SECOND_FACTOR


@T.macro
def add_terms(digest: C.Buffer, values: C.Buffer, packs: Packs, row: C.Expr, pack: C.Expr) -> None:
    """Add to a digest the terms of a pack that starts inside the matrix."""
    first = _first_key(packs, row, pack)
    for i in T.unroll(packs.size):
        # Past the row a value may be -0, whose term is not 0.
        if True if packs.aligned else pack * packs.size + i < packs.columns:
            digest[0] += _term(values[i], _key(first, i))


@T.macro
def uniforms(digest: C.Buffer | None, values: C.Buffer, packs: Packs, row: C.Expr, pack: C.Expr) -> C.Buffer:
    """Return a pack's numbers, in [0, 1). Without a digest each value is a block."""
    first, numbers = _first_key(packs, row, pack), C.floats(packs.size)
    for i in T.unroll(packs.size):
        seed = (_term(values[i], _key(first, i)) if digest is None else digest[0]) + _key(first, i)
        mixed = _fold(_fold(seed, 16) * T.uint32(FIRST_FACTOR), 13) * T.uint32(SECOND_FACTOR)
        numbers[i] = T.cast(mixed >> (32 - NUMBER_BITS), "float32") * 2.0**-NUMBER_BITS
    return numbers


def _first_key(packs: Packs, row: C.Expr, pack: C.Expr) -> C.Expr:
    return C.keep(_key(T.uint32(GOLDEN), C.keep(row * packs.columns + pack * packs.size)))


def _key(first: C.Expr, distance: C.Expr) -> C.Expr:
    # In a variable, a product of constants wraps where TileLang's own folding would refuse it.
    return first + C.keep(T.cast(distance, "uint32")) * T.uint32(2 * GOLDEN % 2**32)


def _term(value: C.Expr, key: C.Expr) -> C.Expr:
    return _fold(_fold(C.bits(value), 16) * key, 16)


def _fold(word: C.Expr, shift: int) -> C.Expr:
    kept = C.keep(word)
    return kept ^ (kept >> shift)
