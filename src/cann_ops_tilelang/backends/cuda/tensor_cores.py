"""Bringing operands to the tensor cores, for `C.multiply_tiles`.

Those take bf16, so an fp32 value is cut into three bf16 *pieces* that add up to it.
"""

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T

PIECES = 3
OCTET = 8
WORDS = OCTET // 2
"""Those of one piece of eight values."""
QUAD = 4
"""The lanes that share a row of a tile."""


def pack_of(buffer: C.Buffer) -> int:
    """Return how many of its elements make 16 bytes."""
    return 128 // buffer.dtype.bits


@T.macro
def start_copy(target: T.Ref, source: T.Ref, is_read: C.Expr = None) -> None:
    """Start moving 16 bytes into shared memory: those of `source`, or zeros unless it `is_read`."""
    pack = pack_of(target.buffer)
    T.ptx_cp_async(T.access_ptr(target, "w", extent=pack), T.access_ptr(source, "r", extent=pack), pack, is_read)


@T.macro
def load_quarters(target: T.Ref, row: T.Ref, is_transposed: bool) -> None:
    """Load four matrices of 8 × 8 from shared memory into four words. Each lane names one `row`, and all must come."""
    held = pack_of(target.buffer)
    T.ptx_ldmatrix(
        T.bool(is_transposed), 4, T.access_ptr(row, "r", extent=OCTET), T.access_ptr(target, "w", extent=held)
    )


@T.macro
def cut(words: C.Buffer, at: C.Expr, values: C.Buffer, first: C.Expr) -> None:
    """Use up eight values. Each piece takes the leading bits of what those before it have left."""
    for piece in T.unroll(PIECES):
        for i in T.unroll(WORDS):
            low, high = C.bits(values[first + 2 * i]), C.bits(values[first + 2 * i + 1])
            words[at + piece * WORDS + i] = C.pick_bytes(low, high, T.uint32(0x7632))
        for i in T.unroll(OCTET):
            values[first + i] -= C.from_bits(C.bits(values[first + i]) & T.uint32(0xFFFF0000))


def piece_pairs(pieces: int) -> list[tuple[int, int]]:
    """Return which pieces to multiply, the smallest first. Those left out are each below 2^-22 of the whole."""
    return [(i, order - i) for order in reversed(range(pieces)) for i in range(order + 1)]
