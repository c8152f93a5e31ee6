"""The kernel of every cast from values: by block, token or channel, and MX."""

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.quant.cuda import elements, matrices, scales, teams
from cann_ops_tilelang.quant.cuda.variants import Cast, Codes


def quantize(cast: Cast) -> C.PrimFunc:
    tiling, element = cast.tiling, cast.element
    count = tiling.pack if cast.scales.by_column else 1  # the scales of a pack

    @T.macro
    def compute_scales(team: teams.Team, source: matrices.Source, sf: C.Expr, bound: C.Expr) -> tuple[C.Buffer, ...]:
        peaks = T.alloc_local((count,), "uint32")  # as integers, so that NaN is the largest
        T.clear(peaks)
        for step in team.steps():
            teams.reach(team, source, step)
            values = matrices.values(source, team.slot(step), team.slot(step))
            for i in T.unroll(tiling.pack):
                peaks[i % count] = T.max(peaks[i % count], C.bits(values[i]) & elements.MAGNITUDE)
        stored = None if cast.writes == "values" else sf
        return teams.agree(team, peaks, lambda peak: scales.from_peak(peak, element, cast.scaling, bound), stored)

    @T.macro
    def read_scales(team: teams.Team, sf: scales.Stored) -> tuple[None, C.Buffer]:
        multipliers = C.floats(count)
        T.clear(multipliers)
        for k in T.unroll(count):
            if team.i < team.grid.scales_down and team.j * count + k < team.grid.scales_across:
                entry = sf.fetch(team.i, team.j * count + k)
                multipliers[k] = C.from_bits(scales.multiplier_of(scales.expand(entry, cast.scales), cast.scaling))
        return None, multipliers

    @T.prim_func
    def quantize(
        x: matrices.declare("x", cast.source),
        x_pitch: T.int64,
        x_sf: scales.declare("x_sf", cast.source.scales if isinstance(cast.source, Codes) else None),
        x_sf_pitch: T.int64,
        x_sf_step: T.int64,
        data: T.Tensor(C.sizes("data_size"), "uint8"),
        sf: scales.declare("sf", cast.scales),
        sf_pitch: T.int64,
        sf_step: T.int64,
        width: T.int64,
        bound: T.float32,
    ) -> None:
        grid = teams.grid_parameters()
        with T.Kernel(grid.batches * grid.tiles_down * grid.tiles_across, threads=tiling.threads) as block:
            if cast.rounding == "rint":  # the other rules need the registers
                T.annotate_min_blocks_per_sm(tiling.least_blocks)
            packs = matrices.Packs(tiling.pack, cast.aligned, width)
            team = teams.join(block, tiling, grid, packs)
            source = teams.hold(team, cast.source, (x, x_pitch, x_sf, x_sf_pitch, x_sf_step))
            stored = scales.Stored(cast.scales, sf, sf_pitch, sf_step)
            is_given = cast.scaling.startswith("given")
            factors, multipliers = (
                read_scales(team, stored) if is_given else compute_scales(team, source, stored, bound)
            )

            if cast.writes != "scales":
                for step in team.steps():
                    teams.reach(team, source, step)
                    row, pack, is_inside = team.position(step)
                    if is_inside:
                        values = matrices.values(source, team.slot(step), team.slot(step))
                        position = row * packs.columns + pack * tiling.pack
                        codes = elements.encode(values, multipliers, element, cast.rounding, position)
                        if cast.writes == "codes":
                            matrices.store(data, width, packs, row, pack, codes)
                        else:
                            elements.decode(values, codes, 0, element)
                            for i in T.unroll(tiling.pack):
                                values[i] *= factors[i % count]
                            matrices.store(x, x_pitch, packs, row, pack, values)

    return quantize
