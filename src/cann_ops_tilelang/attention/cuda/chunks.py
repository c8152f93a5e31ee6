"""One query's way through its keys, a *chunk* of 16 at a time, forward and backward.

A warp holds a *band* of the heads and a *slice* of the columns in registers, both of the query and of the sums. So
shared memory is left to the keys, and holds a whole window beside the chunks that are under way. The warps' partial
scores meet there too. A *team* of neighbouring threads then weighs the chunk for one head.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from cann_ops_tilelang.attention.cuda import tiles
from cann_ops_tilelang.attention.cuda.threads import prepare
from cann_ops_tilelang.attention.cuda.tiles import GAP, PAIRS, SIDE
from cann_ops_tilelang.attention.tiled.padding import width_of
from cann_ops_tilelang.attention.tiled.slots import EMPTY, KEPT, LONGEST_WINDOW
from cann_ops_tilelang.attention.tiled.sparse_attention import Tiling
from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.cuda.tensor_cores import pack_of, start_copy
from cann_ops_tilelang.runtime import Call

CHUNK = SIDE


@dataclass(frozen=True)
class Shape:
    """How a block shares out a group of heads."""

    dtype: torch.dtype
    width: int
    layers: int
    """The matrices that are multiplied by the keys: the query, and in the backward the result's gradient."""
    slices: int
    bands: int
    height: int
    """The tiles of a band."""
    stages: int
    window: int

    @property
    def heads(self) -> int:
        return self.bands * self.height * SIDE

    @property
    def threads(self) -> int:
        return self.bands * self.slices * C.WARP

    @property
    def length(self) -> int:
        """The tiles of a slice."""
        return self.width // self.slices // SIDE

    @property
    def team(self) -> int:
        return self.threads // self.heads

    @property
    def share(self) -> int:
        """The keys of a chunk that each thread of a team weighs."""
        return CHUNK // self.team

    def tiling(self, call: Call) -> Tiling:
        return Tiling(prepare(), self.heads, CHUNK, self.window, call.cores)

    def head(self, tile: C.Expr) -> C.Expr:
        """Return the first head, within the group, of one of this warp's tiles."""
        return (tiles.warp() // self.slices * self.height + tile) * SIDE

    def column(self, tile: C.Expr) -> C.Expr:
        """Likewise, its first column."""
        return (tiles.warp() % self.slices * self.length + tile) * SIDE

    def teams_head(self) -> C.Expr:
        return C.thread() // self.team

    def first_key(self) -> C.Expr:
        """Return the first of this thread's share of a chunk."""
        return C.thread() % self.team * self.share

    def place(self, chunk: C.Expr) -> C.Expr:
        """Return the row of shared memory at which a chunk's keys lie."""
        return C.keep(T.Select(chunk * CHUNK < self.window, chunk * CHUNK, self.window + chunk % self.stages * CHUNK))


def shape_of(q: torch.Tensor, layers: int) -> Shape:
    """Fill up to eight warps' registers with heads, and the device's shared memory with keys."""
    heads, width, is_narrow = q.shape[2], width_of(q), q.dtype == torch.bfloat16
    slices = 4 if is_narrow or width <= 256 else 8
    bands = 8 // slices if heads > SIDE else 1
    height = 2 if is_narrow and layers == 1 and heads > 2 * SIDE else 1
    # Beside the keys and the angles, a head has its partial scores, its weights, its moments and two factors.
    of_head = (layers * slices + 1) * (CHUNK + GAP) + layers * slices * 4 + 2
    beside = 4 * (width + bands * height * SIDE * of_head)
    chunks = (cuda.shared_memory_limit(q.device) - beside) // (CHUNK * ((width + GAP) * q.itemsize + 4))
    stages = 3 if chunks >= 3 else 2
    window = min(max(chunks - stages, 0) * CHUNK, LONGEST_WINDOW)
    return Shape(q.dtype, width, layers, slices, bands, height, stages, window)


@dataclass(frozen=True)
class Block:
    """A block's shared memory, and the tensors that it is filled from."""

    shape: Shape
    kv: C.Buffer
    fetches: C.Buffer
    keys: C.Buffer
    named: C.Buffer
    """The entry of `fetches` for each row of `keys`."""
    scores: C.Buffer
    weights: C.Buffer
    moments: C.Buffer
    """For each layer and head, the lanes' parts of a sum over the columns."""
    angles: C.Buffer
    upcoming: C.Buffer
    """A register with this thread's entry of the next chunk, so that no copy waits for its address."""


@T.macro
def allocate(shape: Shape, kv: C.Buffer, fetches: C.Buffer) -> Block:
    """A macro names its buffers. Nameless ones get other places from one lowering to the next."""
    rows, element = shape.window + shape.stages * CHUNK, C.element(shape.dtype)
    keys, named = T.alloc_shared((rows, shape.width + GAP), element), T.alloc_shared((rows,), "int32")
    scores = T.alloc_shared((shape.layers, shape.slices, shape.heads, CHUNK + GAP), "float32")
    weights = T.alloc_shared((shape.heads, CHUNK + GAP), element)
    moments = T.alloc_shared((shape.layers, shape.heads, shape.slices * 4), "float32")
    angles, upcoming = T.alloc_shared((shape.width,), "float32"), T.alloc_local((1,), "int32")
    return Block(shape, kv, fetches, keys, named, scores, weights, moments, angles, upcoming)


def blocks(shape: Shape, q: C.Buffer, run: C.Expr) -> C.Expr:
    """Return the number of tasks."""
    return T.cast(T.truncdiv(q.shape[0] + run - 1, run) * (q.shape[1] // shape.heads), "int32")


def task(shape: Shape, q: C.Buffer, run: C.Expr, number: C.Expr) -> tuple[C.Expr, C.Expr, C.Expr]:
    """Return a task's first head, its first query, and the end of its run."""
    queries, groups = T.cast(q.shape[0], "int32"), T.cast(q.shape[1] // shape.heads, "int32")
    first = C.keep(T.truncdiv(number, groups) * run)
    return C.keep(T.truncmod(number, groups) * shape.heads), first, C.keep(T.min(first + run, queries))


@T.macro
def start(block: Block, query: C.Expr, chunks: C.Expr) -> None:
    """Start to fetch a query's first chunks. A barrier must have ended the last query's products."""
    block.upcoming[0] = block.fetches[query, C.thread() // (block.shape.threads // CHUNK)]
    for chunk in T.serial(block.shape.stages - 1):
        _fetch(block, query, chunk, chunks)


@T.macro
def _fetch(block: Block, query: C.Expr, chunk: C.Expr, chunks: C.Expr) -> None:
    """Start to copy a chunk, as one group. An empty slot gets zeros, since a weight of zero would not cancel NaN."""
    lanes, pack = block.shape.threads // CHUNK, pack_of(block.kv)
    if chunk < chunks:
        row, key = C.keep(block.upcoming[0]), C.keep(block.shape.place(chunk) + C.thread() // lanes)
        if C.thread() % lanes == 0:
            block.named[key] = row
        if row != KEPT:
            source = C.keep(T.max(row, 0))
            for turn in T.unroll(block.shape.width // (lanes * pack), unroll_factor=1):  # or it spills on sm_100
                column = (turn * lanes + C.thread() % lanes) * pack
                start_copy(block.keys[key, column], block.kv[source, column], row != EMPTY)
        if chunk + 1 < chunks:
            block.upcoming[0] = block.fetches[query, (chunk + 1) * CHUNK + C.thread() // lanes]
    T.ptx_commit_group()


@T.macro
def _rotate(values: C.Buffer, cosine: T.Ref, sign: float) -> None:
    """Rotate a pair by an angle whose sine follows its `cosine`, or with a `sign` of -1 back: the transposed map."""
    angle = C.floats(2)
    C.move(angle[0], cosine, 2)
    first = C.keep(C.fma(values[0], angle[0], values[1] * (angle[1] * -sign)))
    values[1] = C.fma(values[0], angle[1] * sign, values[1] * angle[0])
    values[0] = first


@T.macro
def hold(
    block: Block,
    held: tiles.Operands,
    layer: int,
    x: C.Buffer,
    other: C.Buffer,
    angles: C.Buffer,
    query: C.Expr,
    top: C.Expr,
    copies: C.Buffer = None,
) -> None:
    """Load the group's heads of `x` and rotate them. Their `moment` is their product with those of `other`.

    A row of `copies` has the rotated heads of each layer in turn.
    """
    shape, values, partners = block.shape, C.floats(2), C.floats(2)
    for down in T.unroll(shape.height):
        for half in T.unroll(2):
            head, part = shape.head(down) + tiles.row(half), T.alloc_var("float32", 0.0)
            for across in T.unroll(shape.length):
                for side in T.unroll(2):
                    column = shape.column(across) + tiles.column(2 * side)
                    C.move(values[0], x[query, top + head, column], 2)
                    if other is x:
                        part = C.fma(values[0], values[0], C.fma(values[1], values[1], part))
                    else:
                        C.move(partners[0], other[query, top + head, column], 2)
                        part = C.fma(values[0], partners[0], C.fma(values[1], partners[1], part))
                    _rotate(values, angles[query, column], 1.0)
                    if copies is not None:
                        C.move(copies[query, layer * x.shape[1] + top + head, column], values[0], 2)
                    tiles.set_pair(held, (layer * shape.height + down) * shape.length + across, 2 * side + half, values)
            block.moments[layer, head, tiles.warp() % shape.slices * 4 + tiles.lane() % 4] = part


@T.macro
def moment(block: Block, layer: int) -> C.Expr:
    """Return that of the team's head, after a barrier."""
    total = T.alloc_var("float32", 0.0)
    for i in T.unroll(block.shape.slices * 4):
        total += block.moments[layer, block.shape.teams_head(), i]
    return total


def norm_factor(block: Block, is_real: C.Expr, size: C.Expr, norm_eps: C.Expr) -> C.Expr:
    """Return what the norm multiplies the team's head by. It scales the scores, which spares `q` a rounding."""
    factor = C.rstd(moment(block, 0), T.cast(size, "float32"), norm_eps)
    return C.keep(T.Select(T.And(is_real, norm_eps >= 0), factor, 1.0))


@T.macro
def score(block: Block, held: tiles.Operands, query: C.Expr, chunk: C.Expr, chunks: C.Expr) -> C.Buffer:
    """Return each layer's products of the team's head with this thread's share of a chunk, and fetch a later one."""
    shape, keys = block.shape, tiles.operands(block.shape.dtype, 1, is_right=True)
    parts, place = tiles.zeros(shape.layers * shape.height), shape.place(chunk)
    for across in T.unroll(shape.length):
        tiles.load(keys, 0, block.keys, place, shape.column(across), False)
        for tile in T.unroll(shape.layers * shape.height):
            tiles.multiply(parts, tile, held, tile * shape.length + across, keys)
    for tile in T.unroll(shape.layers * shape.height):
        for pair in T.unroll(PAIRS):
            head = shape.head(tile % shape.height) + tiles.row(pair)
            own = tile // shape.height, tiles.warp() % shape.slices, head, tiles.column(pair)
            C.move(block.scores[own], parts[tiles.element(tile, pair)], 2)
    T.sync_threads()
    _fetch(block, query, chunk + shape.stages - 1, chunks)

    totals, part = T.alloc_local((shape.layers, shape.share), "float32"), C.floats(shape.share)
    for layer in T.unroll(shape.layers):
        C.move(totals[layer, 0], block.scores[layer, 0, shape.teams_head(), shape.first_key()], shape.share)
        for other in T.unroll(shape.slices - 1):
            C.move(part[0], block.scores[layer, other + 1, shape.teams_head(), shape.first_key()], shape.share)
            for i in T.unroll(shape.share):
                totals[layer, i] += part[i]
    return totals


def is_used(block: Block, place: C.Expr, i: C.Expr) -> C.Expr:
    """Tell whether one slot of this thread's share names a row."""
    return block.named[place + block.shape.first_key() + i] != EMPTY


@T.macro
def over_team(shape: Shape, value: C.Expr, combine: Callable[[C.Expr, C.Expr], C.Expr]) -> C.Expr:
    """Combine a value of all the team's threads."""
    result = T.alloc_var("float32", value)
    for step in T.unroll(shape.team.bit_length() - 1):
        result = combine(result, C.keep(T.shfl_xor(result, 1 << step)))
    return result


@T.macro
def share_weights(block: Block, weights: C.Buffer) -> None:
    """Hand this thread's weights to the warps. The barrier also covers the next chunk's keys."""
    C.move(block.weights[block.shape.teams_head(), block.shape.first_key()], weights[0], block.shape.share)
    tiles.await_copies(block.shape.stages - 2)


@T.macro
def add_weighted(block: Block, place: C.Expr, sums: C.Buffer) -> None:
    """Add the chunk's keys under the shared weights."""
    shape = block.shape
    weights, keys = tiles.operands(shape.dtype, shape.height), tiles.operands(shape.dtype, 1, is_right=True)
    for down in T.unroll(shape.height):
        tiles.load(weights, down, block.weights, shape.head(down), 0, False)
    for across in T.unroll(shape.length):
        tiles.load(keys, 0, block.keys, place, shape.column(across), True)
        for down in T.unroll(shape.height):
            tiles.multiply(sums, down * shape.length + across, weights, down, keys)


@T.macro
def finish(
    block: Block, sums: C.Buffer, angles: C.Buffer, query: C.Expr, body: Callable[..., None], *operands: object
) -> None:
    """After a barrier, rotate each of this thread's pairs of the sums back, for `body(values, head, column, ...)`."""
    shape, values = block.shape, C.floats(2)
    # Were they read as in `hold`, the compiler would keep them in registers through all chunks, and spill others.
    if C.thread() * 4 < shape.width:
        C.move(block.angles[C.thread() * 4], angles[query, C.thread() * 4], 4)
    T.sync_threads()
    for down in T.unroll(shape.height):
        for across in T.unroll(shape.length):
            for pair in T.unroll(PAIRS):
                column = shape.column(across) + tiles.column(pair)
                C.move(values[0], sums[tiles.element(down * shape.length + across, pair)], 2)
                _rotate(values, block.angles[column], -1.0)
                body(values, shape.head(down) + tiles.row(pair), column, *operands)
