"""The recipes of the block, token and channel casts, from their flags and the settings."""

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.codec.formats import E2M1, E4M3, Recipe, Scaling

_LOWEST_CLAMPS = {element.name: element.largest * 2.0**-126 for element in (E4M3, E2M1)}
_HIGHEST_CLAMP = torch.finfo(torch.float32).max


def clamp_for(fmt: str, use_e4m3_sf: bool = False) -> float:
    """Return the clamp in force, for a public function to pass on. A bad `fmt` is left to the operator's checks."""
    if fmt not in ("e4m3", "e2m1"):
        return 0.0
    # A lower one would allow a subnormal scale and an infinite multiplier; a higher one is no fp32 number.
    return min(
        max(config.get_amax_clamp_for_quant(fmt, use_e4m3_sf=use_e4m3_sf is True), _LOWEST_CLAMPS[fmt]), _HIGHEST_CLAMP
    )


def from_values(round_sf: bool, clamp: float, stochastic: bool = False, use_e4m3_sf: bool = False) -> Recipe:
    """Return the recipe of a cast that takes its scales from the values."""
    if round_sf and use_e4m3_sf:
        raise ValueError("use_e4m3_sf=True rounds each scale to e4m3, so round_sf must be False")
    scaling: Scaling = "e4m3" if use_e4m3_sf else "ceil" if round_sf else "exact"
    return Recipe(scaling, clamp, "stochastic" if stochastic else "rint")
