"""The steps of a cast that follow its producer. A kernel that `launching.cast` can run has this form:

@T.prim_func
def kernel(factor: T.float32) -> None:
    x, target = matrices.parameters("x", kind), casting.parameters(cast)
    with T.Kernel(target.blocks, threads=cast.tiling.threads) as block:
        casting.run(target, block, open_producer)
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cuda import e4m3_scales, elements, matrices, producers, scales, stochastic, teams
from cann_ops_tilelang.codec.cuda.producers import Producer
from cann_ops_tilelang.codec.cuda.variants import Cast
from cann_ops_tilelang.codec.formats import E4M3_SCALINGS


@dataclass(frozen=True)
class Parameters:
    """The codec's part of a kernel's parameters. A tensor that the cast has no use for is `None`."""

    cast: Cast
    data: C.Buffer
    sf: Any
    """Its `scales.Stored`."""
    width: C.Expr
    bound: C.Expr
    grid: teams.Grid
    importance: C.Buffer

    @property
    def blocks(self) -> C.Expr:
        """The blocks of threads in a launch."""
        return self.grid.batches * self.grid.tiles_down * self.grid.tiles_across

    @property
    def count(self) -> int:
        """The scales of a pack."""
        return self.cast.tiling.pack if self.cast.scales.by_column else 1


def parameters(cast: Cast) -> Parameters:
    """Append them to the kernel that is being traced, whose own must have other names."""
    data = builder.arg("data", T.Tensor(C.sizes("data_size"), "uint8")) if cast.writes == "codes" else None
    sf = None if cast.writes == "values" else scales.parameters("sf", cast.scales)
    width, bound = builder.arg("width", T.int64()), builder.arg("bound", T.float32())
    grid, declared = teams.grid_parameters(), T.Tensor(C.sizes("importance_size"), "float32")
    importance = builder.arg("importance", declared) if cast.scaling == "searched" else None
    return Parameters(cast, data, sf, width, bound, grid, importance)


@T.macro
def run(target: Parameters, block: C.Expr, open_producer: producers.Open, rounded: Any = None) -> None:
    """Do the part of one block of threads. A cast that writes values does so to the `Matrix` that is `rounded`."""
    cast, tiling = target.cast, target.cast.tiling
    if cast.rounding == "rint":  # the other rules need the registers
        T.annotate_min_blocks_per_sm(tiling.least_blocks)
    packs = matrices.Packs(tiling.pack, cast.aligned, target.width)
    team = teams.join(block, tiling, target.grid, packs)
    producer = open_producer(packs, team.slots)
    teams.hold(team, producer)
    is_given, is_stochastic = cast.scaling.startswith("given"), cast.rounding == "stochastic"
    digest = T.alloc_local((1,), "uint32") if is_stochastic and not cast.scales.by_column else None
    factors, multipliers = _read_scales(target, team) if is_given else _find_scales(target, team, producer, digest)

    if cast.writes != "scales":
        # A scale that comes from the values is NaN unless they are all finite, so finite multipliers give no NaN.
        total = sum(multipliers[k] for k in range(target.count))
        may_be_nan = True if is_given else C.keep(C.bits(total) >= elements.EXPONENT)
        for step in team.steps():
            teams.reach(team, producer, step)
            row, pack, is_inside = team.position(step)
            if is_inside:
                values = producer.values(team.slot(step))
                uniforms = stochastic.uniforms(digest, values, packs, row, pack) if is_stochastic else None
                codes = elements.encode(values, multipliers, cast.element, cast.rounding, uniforms, may_be_nan)
                if cast.writes == "codes":
                    matrices.store(target.data, target.width, packs, row, pack, codes)
                else:
                    elements.decode(values, codes, 0, cast.element)
                    for i in T.unroll(tiling.pack):
                        values[i] *= factors[i % target.count]
                    matrices.store(rounded.memory, rounded.pitch, packs, row, pack, values)


@T.macro
def _find_peaks(team: teams.Team, producer: Producer, count: int, digest: C.Buffer) -> C.Buffer:
    """Return the largest magnitude of this thread's values, or of each column of its packs."""
    peaks = T.alloc_local((count,), "uint32")  # as integers, so that NaN is the largest
    T.clear(peaks)
    if digest is not None:
        T.clear(digest)
    for step in team.steps():
        teams.reach(team, producer, step)
        values = producer.values(team.slot(step))
        for i in T.unroll(team.tiling.pack):
            peaks[i % count] = T.max(peaks[i % count], C.bits(values[i]) & elements.MAGNITUDE)
        if digest is not None:
            row, pack, is_inside = team.position(step)
            if is_inside:
                stochastic.add_terms(digest, values, team.packs, row, pack)
    if digest is not None:
        teams.add_up(team, digest)
    return peaks


@T.macro
def _find_peaks_in_pairs(team: teams.Team, producer: Producer, slots: C.Buffer, count: int) -> C.Buffer:
    """16-bit values are compared as they lie. That halves the work, and the registers that wait for the scale."""
    kept, per_pack = max(count, 2), team.tiling.pack // 2
    narrow, wide = T.alloc_local((kept,), slots.dtype), C.floats(kept)
    pairs, words = C.words(narrow), C.words(slots)
    for k in T.unroll(kept // 2):
        pairs[k] = T.uint32(0)
    for step in team.steps():
        teams.reach(team, producer, step)
        for i in T.unroll(per_pack):
            magnitudes = words[team.slot(step) * per_pack + i] & 0x7FFF7FFF
            pairs[i % (kept // 2)] = C.larger_halves(pairs[i % (kept // 2)], magnitudes)
    C.move(wide[0], narrow[0], kept)
    peaks = T.alloc_local((count,), "uint32")
    T.clear(peaks)
    for i in T.unroll(kept):
        peaks[i % count] = T.max(peaks[i % count], C.bits(wide[i]))
    return peaks


@T.macro
def _find_scales(target: Parameters, team: teams.Team, producer: Producer, digest: C.Buffer) -> tuple[C.Buffer, ...]:
    """Return the scales and the multipliers, and fill `digest` if there is one."""
    cast = target.cast
    if producer.narrow is not None and digest is None and cast.tiling.pack % 2 == 0:
        peaks = _find_peaks_in_pairs(team, producer, producer.narrow, target.count)
    else:
        peaks = _find_peaks(team, producer, target.count, digest)
    return teams.agree(team, peaks, partial(_rule, target, team, producer), target.sf)


def _rule(target: Parameters, team: teams.Team, producer: Producer, peak: C.Expr) -> tuple[C.Expr, C.Expr]:
    cast, searched = target.cast, None
    if cast.scaling not in E4M3_SCALINGS:
        return scales.from_peak(peak, cast.element, cast.scaling, target.bound)
    if cast.scaling == "searched":
        assert (cast.tiling.across, cast.tiling.down, cast.tiling.held) == (1, 1, (1, 1))
        searched = producer.values(0), e4m3_scales.importance_of(target.importance, team.j)
    tensor_scale = None if target.sf is None else target.sf.tensor_scale
    return e4m3_scales.from_peak(peak, cast.element, target.bound, tensor_scale, searched)


@T.macro
def _read_scales(target: Parameters, team: teams.Team) -> tuple[None, C.Buffer]:
    cast, count = target.cast, target.count
    multipliers = C.floats(count)
    T.clear(multipliers)
    for k in T.unroll(count):
        if team.i < team.grid.scales_down and team.j * count + k < team.grid.scales_across:
            entry = target.sf.fetch(team.i, team.j * count + k)
            multipliers[k] = C.from_bits(scales.multiplier_of(scales.expand(entry, cast.scales), cast.scaling))
    return None, multipliers
