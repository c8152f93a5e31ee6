"""The team of threads that takes one block of a cast: where it lies, and how it agrees on a scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cuda import matrices, scales
from cann_ops_tilelang.codec.cuda.producers import Producer
from cann_ops_tilelang.codec.cuda.variants import Tiling


@dataclass(frozen=True)
class Grid:
    """The sizes of a launch's batches, in each of which the blocks start afresh."""

    rows: C.Expr
    block_rows: C.Expr
    block_packs: C.Expr
    scales_down: C.Expr
    scales_across: C.Expr
    batches: C.Expr
    tiles_down: C.Expr
    tiles_across: C.Expr


def grid_parameters() -> Grid:
    """Append a parameter for each field to the kernel that is being traced. The last three count blocks of threads."""
    names = [field.name for field in fields(Grid)]
    return Grid(*(builder.arg(name, T.int32() if name in names[-3:] else T.int64()) for name in names))


@dataclass(frozen=True)
class Team:
    """One thread's view of its team."""

    tiling: Tiling
    grid: Grid
    packs: matrices.Packs
    batch: C.Expr
    corner: tuple[C.Expr, C.Expr]
    """The first team of this block of threads, among all teams."""
    place: tuple[C.Expr, C.Expr]
    """This team, counted from there."""
    member: tuple[C.Expr, C.Expr]
    """This thread, in its team."""
    i: C.Expr
    j: C.Expr
    """This team, among all."""
    first: tuple[C.Expr, C.Expr]
    """This thread's first row and pack."""
    room: tuple[C.Expr, C.Expr]
    """How many rows and packs there are from those to the end of the block or of the matrix."""

    @property
    def slots(self) -> int:
        """How many packs this thread has in its registers at a time."""
        return math.prod(self.tiling.held or (1,))

    def steps(self) -> C.Expr:
        """Return the loop over this thread's packs."""
        held = self.tiling.held
        return T.unroll(math.prod(held)) if held else T.serial(math.prod(self._extent()))

    def slot(self, step: C.Expr) -> C.Expr:
        """Return the registers of a step's pack."""
        return step if self.tiling.held else 0

    def position(self, step: C.Expr) -> tuple[C.Expr, C.Expr, C.Expr]:
        """Return the row and the pack of a step, and whether they are in the block and in the matrix."""
        columns = self._extent()[1]
        y, x = T.truncdiv(step, columns) * self.tiling.down, T.truncmod(step, columns) * self.tiling.across
        return self.first[0] + y, self.first[1] + x, T.And(y < self.room[0], x < self.room[1])

    def _extent(self) -> tuple[C.Expr, C.Expr]:
        grid, tiling = self.grid, self.tiling
        return tiling.held or (T.ceildiv(grid.block_rows, tiling.down), T.ceildiv(grid.block_packs, tiling.across))


@T.macro
def locate_tile(block: C.Expr, tiles_down: C.Expr, tiles_across: C.Expr) -> tuple[C.Expr, C.Expr, C.Expr]:
    """Return the batch of a block of threads, and its place down and across. The divisions are 32-bit."""
    line = C.keep(T.truncdiv(block, tiles_across))
    batch = C.keep(T.truncdiv(line, tiles_down))
    return C.wide(batch), C.wide(C.keep(line - batch * tiles_down)), C.wide(C.keep(block - line * tiles_across))


@T.macro
def join(block: C.Expr, tiling: Tiling, grid: Grid, packs: matrices.Packs) -> Team:
    """Return this thread's team. Neighbouring threads take neighbouring packs of a row, across teams too."""
    batch, down, across = locate_tile(block, grid.tiles_down, grid.tiles_across)
    lanes = tiling.across * tiling.teams[1]
    y, x = C.thread() // lanes, C.thread() % lanes
    corner = down * tiling.teams[0], across * tiling.teams[1]
    place, member = (y // tiling.down, x // tiling.across), (y % tiling.down, x % tiling.across)
    i, j = C.keep(corner[0] + place[0]), C.keep(corner[1] + place[1])
    top, left = C.keep(i * grid.block_rows), C.keep(j * grid.block_packs)
    first = C.keep(batch * grid.rows + top + member[0]), C.keep(left + member[1])
    extent = T.min(grid.block_rows, grid.rows - top), T.min(grid.block_packs, packs.per_row - left)
    room = C.keep(extent[0] - member[0]), C.keep(extent[1] - member[1])
    return Team(tiling, grid, packs, batch, corner, place, member, i, j, first, room)


@T.macro
def hold(team: Team, producer: Producer) -> None:
    """Fetch all of this thread's packs, if they stay in its registers."""
    if team.tiling.held is not None:
        producer.clear()
        for step in team.steps():
            _fetch(team, producer, step)


@T.macro
def reach(team: Team, producer: Producer, step: C.Expr) -> None:
    """See to it that a step's pack is in its slot."""
    if team.tiling.held is None:
        producer.clear()
        _fetch(team, producer, step)


@T.macro
def _fetch(team: Team, producer: Producer, step: C.Expr) -> None:
    row, pack, is_inside = team.position(step)
    if is_inside:
        producer.fetch(team.slot(step), row, pack)


@T.macro
def add_up(team: Team, word: C.Buffer) -> None:
    """Replace each thread's uint32 by the sum over its team, which is one row high. All threads must come here."""
    across = team.tiling.across
    for step in T.unroll(min(across, C.WARP).bit_length() - 1):
        word[0] += T.shfl_xor(word[0], 1 << step)
    if across > C.WARP:
        sums = T.alloc_shared((team.tiling.threads // C.WARP,), "uint32")
        if C.thread() % C.WARP == 0:
            sums[C.thread() // C.WARP] = word[0]
        T.sync_threads()
        word[0] = T.uint32(0)
        for warp in T.serial(across // C.WARP):
            word[0] += sums[C.thread() // across * (across // C.WARP) + warp]


@T.macro
def agree(
    team: Team, peaks: C.Buffer, rule: Callable[[C.Expr], tuple[C.Expr, C.Expr]], sf: scales.Stored | None
) -> tuple[C.Buffer, C.Buffer]:
    """Return the scales and multipliers that `rule` gives for the team's largest `peaks`, and store the scales.

    There is one peak, or one for each column of a pack. All threads must come here.
    """
    tiling, count = team.tiling, int(peaks.shape[0])
    lanes = min(tiling.across, C.WARP)
    results, multipliers = C.floats(count), C.floats(count)
    for step in T.unroll(lanes.bit_length() - 1):
        peaks[0] = T.max(peaks[0], T.shfl_xor(peaks[0], 1 << step))
    if tiling.across * tiling.down == lanes:
        for k in T.unroll(count):
            scale, multiplier = rule(peaks[k])
            results[k] = C.from_bits(scale)
            multipliers[k] = C.from_bits(multiplier)
            if team.member[1] == 0:
                _store(team, sf, team.i, team.j * count + k, count, scale)
    else:
        agreed = _agree_in_shared_memory(team, peaks, rule, sf)
        for k in T.unroll(count):
            results[k] = C.from_bits(agreed[0, team.place[0], team.place[1], k])
            multipliers[k] = C.from_bits(agreed[1, team.place[0], team.place[1], k])
    return results, multipliers


@T.macro
def _agree_in_shared_memory(team: Team, peaks: C.Buffer, rule: C.Expr, sf: scales.Stored | None) -> C.Buffer:
    """Each scale is worked out by one thread, and neighbouring scales by neighbouring threads."""
    tiling, count = team.tiling, int(peaks.shape[0])
    warps, (teams_down, teams_across) = -(-tiling.across // C.WARP), tiling.teams
    shape = teams_down, teams_across, count | 1  # an odd stride spreads the teams over the banks
    offered = T.alloc_shared((tiling.down * warps, *shape), "uint32")
    agreed = T.alloc_shared((2, *shape), "uint32")
    peak = T.alloc_local((1,), "uint32")
    if team.member[1] % C.WARP == 0:
        for k in T.unroll(count):
            offered[team.member[0] * warps + team.member[1] // C.WARP, team.place[0], team.place[1], k] = peaks[k]
    T.sync_threads()
    for turn in T.serial(-(-teams_down * teams_across * count // tiling.threads)):
        number = turn * tiling.threads + C.thread()
        y, x, k = number // (teams_across * count), number // count % teams_across, number % count
        if y < teams_down:
            peak[0] = T.uint32(0)
            for part in T.serial(tiling.down * warps):
                peak[0] = T.max(peak[0], offered[part, y, x, k])
            scale, multiplier = rule(peak[0])
            agreed[0, y, x, k] = scale
            agreed[1, y, x, k] = multiplier
            _store(team, sf, team.corner[0] + y, (team.corner[1] + x) * count + k, count, scale)
    T.sync_threads()
    return agreed


@T.macro
def _store(team: Team, sf: scales.Stored | None, i: C.Expr, j: C.Expr, count: int, scale: C.Expr) -> None:
    """Store the scale of a block, or zero in the padding."""
    grid = team.grid
    if sf is not None:
        column = j if count > 1 else j * grid.block_packs * team.tiling.pack
        is_real = i * grid.block_rows < grid.rows and column < team.packs.columns
        if i < grid.scales_down and j < grid.scales_across:
            scales.write(sf, team.batch * grid.scales_down + i, j, T.Select(is_real, scale, T.uint32(0)))
