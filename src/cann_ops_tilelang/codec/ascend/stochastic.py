"""The random numbers that `codec.stochastic` defines, a step at a time. `terms_ub` has the slots of `peaks`."""

from cann_ops_tilelang.backends.ascend.dialect import LANES, Pair
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend import peaks, sources
from cann_ops_tilelang.codec.ascend.decoders import Tile
from cann_ops_tilelang.codec.ascend.sources import Source
from cann_ops_tilelang.codec.ascend.tiling import SPAN, STEP, Cast
from cann_ops_tilelang.codec.ascend.windows import Buffer, Expr, Register, lane_numbers
from cann_ops_tilelang.codec.stochastic import FIRST_FACTOR, GOLDEN, NUMBER_BITS, SECOND_FACTOR


@T.macro
def add_terms(source: Source, chunk: Tile, columns: Expr, terms_ub: Buffer) -> None:
    """Record the terms of a chunk. Only a tile of one whole row has several chunks."""
    cast, zero = source.cast, S.vdup(0.0, "bfloat16")
    sums = S.alloc_var("uint32")
    for row in T.serial(chunk.height):
        if cast.whole_rows:
            sums = S.vdup(0, "uint32") if cast.chunk == cast.tile else S.vld(terms_ub[0])
        for step in peaks.steps(chunk):
            own = _span_sums(sources.load(source, row, step * STEP, zero), chunk, columns, row, step * STEP)
            if cast.whole_rows:
                sums = S.vadd(sums, own)
            else:
                _store(terms_ub, peaks.slot_of(cast, row, step), own)
        if cast.whole_rows:
            _store(terms_ub, peaks.slot_of(cast, row, 0), sums)


@T.macro
def gather(cast: Cast, terms_ub: Buffer, tile: Tile, first: Register, inside: Register) -> Register:
    """Return the digests of the blocks that start at the slots `first`."""
    last, digests = peaks.last_of_row(cast, tile, first), S.alloc_var("uint32")
    digests = S.vdup(0, "uint32")
    for k in T.serial(peaks.block_slots(cast)):
        slots = S.vadds(first, T.uint32(k))
        is_recorded = S.vcmp(slots, last, inside, "le")
        terms = S.vgather2(T.access_ptr(terms_ub[0], "r", extent=terms_ub.shape[0]), slots, is_recorded)
        digests = S.vadd(digests, terms)
    return digests


@T.macro
def numbers(digests: Pair | None, values: Pair, chunk: Tile, columns: Expr, row: Expr, column: Expr) -> Pair:
    """Return the numbers of a step's halves, as fp32. Without digests each value is a block."""
    keys = _keys(chunk, columns, row, column)
    first = _number(_terms(values[0], keys[0]) if digests is None else _words(digests[0]), keys[0])
    second = _number(_terms(values[1], keys[1]) if digests is None else _words(digests[1]), keys[1])
    return first, second


@T.macro
def block_numbers(values: Pair, position: Expr, count: Expr) -> Pair:
    """Return the numbers, as integers, of a step that is one block of `count` values or more."""
    keys, places = _keys_from(position), S.vci(0, "int32")
    first = _terms(values[0], keys[0], S.vcmps(places, count, op="lt"))
    second = _terms(values[1], keys[1], S.vcmps(places, count - LANES, op="lt"))
    digest = S.vdupv(S.vcadd(S.vadd(first, second)))
    low, high = _integer(digest, keys[0]), _integer(digest, keys[1])
    return low, high


@T.macro
def _span_sums(values: Pair, chunk: Tile, columns: Expr, row: Expr, column: Expr) -> Register:
    keys, places, count = _keys(chunk, columns, row, column), S.vci(0, "int32"), chunk.width - column
    first = _terms(values[0], keys[0], S.vcmps(places, count, op="lt"))
    second = _terms(values[1], keys[1], S.vcmps(places, count - LANES, op="lt"))
    even, odd = S.vdintlv(first, second)
    return S.vcgadd(S.vadd(even, odd))


@T.macro
def _store(terms_ub: Buffer, slot: Expr, sums: Register) -> None:
    first_lanes = S.pset(32, f"PAT_VL{STEP // SPAN}")
    S.vsts(terms_ub[slot], sums, first_lanes, "NORM_B32", extent=STEP // SPAN)


@T.macro
def _keys(chunk: Tile, columns: Expr, row: Expr, column: Expr) -> Pair:
    return _keys_from(T.uint32(chunk.top + row) * T.uint32(columns) + T.uint32(chunk.left + column))


@T.macro
def _keys_from(position: Expr) -> Pair:
    spacing = 2 * GOLDEN % 2**32
    first = S.vadds(S.vmuls(S.vadds(lane_numbers(), position), T.uint32(spacing)), T.uint32(GOLDEN))
    second = S.vadds(first, T.uint32(LANES * spacing % 2**32))
    return first, second


@T.macro
def _terms(values: Register, keys: Register, inside: Register = None) -> Register:
    return _fold(S.vmul(_fold(_words(values), 16), keys, inside), 16)


@T.macro
def _number(digests: Register, keys: Register) -> Register:
    return S.vcvt(_integer(digests, keys), "float32")


@T.macro
def _integer(digests: Register, keys: Register) -> Register:
    once = S.vmuls(_fold(S.vadd(digests, keys), 16), T.uint32(FIRST_FACTOR))
    twice = S.vmuls(_fold(once, 13), T.uint32(SECOND_FACTOR))
    return T.reinterpret(S.vshrs(twice, 32 - NUMBER_BITS), "int32x64")


@T.macro
def _fold(words: Register, shift: int) -> Register:
    return S.vxor(words, S.vshrs(words, shift))


def _words(values: Register) -> Register:
    return T.reinterpret(values, "uint32x64")
