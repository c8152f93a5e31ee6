"""What the CUDA kernels share. Each is written for one thread, which moves packs of up to 16 bytes."""

import functools
import math
import operator
from typing import Any, NamedTuple, TypeAlias

import torch

from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.deferred import Deferred

Expr: TypeAlias = Any
Buffer: TypeAlias = Any
PrimFunc: TypeAlias = Any

WARP = 32
THREADS = 256
"""In a block whose threads work apart."""

MOST_HELD_PACKS = 32768
"""In a `held_row`."""

_PACK_BYTES = 16


class Row(NamedTuple):
    """A row that is cut into packs, which a block's threads take in turns of a chunk each."""

    element: str
    pack: int
    """Its elements: 16 bytes of them, or fewer if the rows' width has no such divisor."""
    packs: int
    threads: int
    chunks: int

    def locate(self, number: Expr) -> tuple[Expr, Expr]:
        """Return the row and the first column of a pack, given its number among those of all rows."""
        return number // self.packs, number % self.packs * self.pack

    def column(self, chunk: Expr) -> Expr:
        """Return the start of this thread's pack of a chunk."""
        return (chunk * self.threads + thread()) * self.pack

    def has(self, chunk: Expr) -> Expr:
        """Tell whether this thread has a pack in a chunk."""
        return True if self.packs == self.chunks * self.threads else chunk * self.threads + thread() < self.packs


def row(dtype: torch.dtype, width: int, most_threads: int = THREADS, chunks: int = 1) -> Row:
    """Cut a row into about that many chunks, or as many more as it takes."""
    pack = math.gcd(width, _PACK_BYTES // dtype.itemsize)
    packs = width // pack
    chunks = max(min(chunks, -(-packs // WARP)), -(-packs // most_threads))
    threads = -(-packs // (chunks * WARP)) * WARP
    return Row(element(dtype), pack, packs, threads, -(-packs // threads))  # whole warps may need fewer chunks


def held_row(dtype: torch.dtype, width: int, chunks: int) -> Row:
    """Cut a row that stays in a block's registers."""
    return row(dtype, width, 512, chunks)


def element(dtype: torch.dtype) -> str:
    """Return TileLang's name for a dtype."""
    return str(dtype).removeprefix("torch.")


def sizes(*names: str) -> list[Expr]:
    """Return symbolic sizes. Being 64-bit, they make every offset so."""
    return [T.dynamic(name, "int64") for name in names]


def thread() -> Expr:
    """Return this thread's number in its block."""
    return T.get_thread_binding()


def wide(value: Expr) -> Expr:
    """Return an index as a 64-bit one."""
    return T.cast(value, "int64")


def blocks(items: Expr, threads: int = THREADS) -> Expr:
    """Return the number of blocks that have a thread for each item."""
    return T.cast((items + (threads - 1)) // threads, "int32")


def item(block: Expr, threads: int = THREADS) -> Expr:
    """Return this thread's number in the grid."""
    return wide(block) * threads + thread()


def keep(value: Expr) -> Expr:
    """Compute a value here and once. TileLang would copy a plain variable into each use, and simplify it at length."""
    return T.alloc_var(value.dtype, value)[0]


def floats(count: int) -> Buffer:
    """Allocate registers."""
    return T.alloc_local((count,), "float32")


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    """Return `a * b + c`, rounded once. Nothing else is fused."""
    return T.call_pure_extern("float32", "fmaf", a, b, c)


def bits(value: Expr) -> Expr:
    return T.reinterpret(value, "uint32")


def from_bits(value: Expr) -> Expr:
    return T.reinterpret(value, "float32")


def words(registers: Buffer) -> Buffer:
    """View narrow elements, whose bytes are a multiple of four, as 32-bit words."""
    return T.view(registers, (math.prod(map(int, registers.shape)) * registers.dtype.bits // 32,), "uint32")


def larger_halves(a: Expr, b: Expr) -> Expr:
    """Return the maxima of two pairs of unsigned 16-bit integers."""
    return T.call_pure_extern("uint32", "__vmaxu2", a, b)


def pick_bytes(low: Expr, high: Expr, picks: Expr) -> Expr:
    """Return four of the eight bytes of two words. The low three bits of each of four nibbles name them."""
    return T.call_pure_extern("uint32", "__byte_perm", low, high, picks)


def multiply_tiles(sums: Expr, a: Expr, b: Expr, dtype: torch.dtype = torch.bfloat16) -> Expr:
    """Add `a @ b.T` on a warp's tensor core, given each operand's first register. All lanes must come here.

    `a` is 16 × 16 and `b` 8 × 16 in `dtype`, two to a word, and `sums` 16 × 8 in fp32. With `r, q = divmod(lane, 4)`,
    word `i` of `a` is pair `q + 4 * (i // 2)` of row `r + 8 * (i % 2)`, word `i` of `b` is pair `q + 4 * i` of row `r`,
    and sum `i` is column `2 * q + i % 2` of row `r + 8 * (i // 2)`.
    """
    registers = (each for operand in (a, b, sums) for each in (operand.buffer.data, *operand.indices))
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
    return T.ptx_mma("float32", "m16n8k16", "row", "col", name, name, "fp32", *registers, T.bool(False))


def move(target: Expr, source: Expr, count: int) -> None:
    """Copy and convert `count` neighbours, from the elements given, by the widest aligned accesses."""
    _move(target.buffer, list(target.indices), source.buffer, list(source.indices), count)


@T.macro
def _move(target: Buffer, to: list[Expr], source: Buffer, start: list[Expr], count: int) -> None:
    for i in T.unroll(count) if int(count) % 2 else T.vectorized(count):
        target[_further(to, i)] = source[_further(start, i)]


def _further(indices: list[Expr], steps: Expr) -> tuple[Expr, ...]:
    return *indices[:-1], indices[-1] + steps


def warp_max(value: Expr) -> Expr:
    """Return the largest int32 of the warp, in one instruction. All lanes must come here."""
    return keep(T.call_extern("int32", "__reduce_max_sync", T.uint32(0xFFFFFFFF), value))


def alloc_sums(count: int, threads: int) -> Buffer:
    """Allocate the shared memory in which `count` sums over a block meet."""
    return T.alloc_shared((count, threads // WARP), "float32")


@T.macro
def share_sums(values: Buffer, sums: Buffer, first: Expr) -> None:
    """Add up each of `values` over the block, for `total(sums, first + k)`. All threads must come here.

    Those rows of `sums` may be used again only after a further barrier.
    """
    for k in T.unroll(values.shape[0]):
        for step in T.unroll(5):
            values[k] += T.shfl_xor(values[k], 16 >> step)
        if thread() % WARP == 0:
            sums[first + k, thread() // WARP] = values[k]
    T.sync_threads()


def total(sums: Buffer, index: Expr) -> Expr:
    """Return a sum that `share_sums` has left."""
    return functools.reduce(operator.add, (sums[index, warp] for warp in range(int(sums.shape[1]))))


@T.macro
def sigmoid(x: Expr) -> tuple[Expr, Expr]:
    """Return the sigmoid and its derivative, which stays accurate where `1 - sigmoid` would cancel."""
    tail = T.exp(-T.abs(x))
    larger = 1.0 / (1.0 + tail)
    return T.Select(x < 0, tail * larger, larger), tail * larger * larger


def rstd(squares: Expr, count: Expr, eps: Expr) -> Expr:
    """Return the reciprocal of a root mean square. The hardware's `rsqrt` is approximate."""
    return 1.0 / T.sqrt(squares / count + eps)


@T.macro
def require(condition: Expr, message: str) -> None:
    """Assert on the device. TileLang's own assertion is dropped where it finds no toolkit."""
    T.call_intrin("void", Deferred("tvm.ir:Op").get("tl.device_assert_with_msg"), condition, message)
