"""What the cases of all operators that end in a token cast share."""

import math
from typing import Any

from cann_ops_tilelang.codec.cpu.variants import TILE_ELEMENTS
from cann_ops_tilelang.codec.fusion import ACCELERATOR_GROUPS, CUDA_PACK
from cann_ops_tilelang.evaluation.case import Arguments, Bound, Model, Parameters


def flags(scales: str) -> Arguments:
    """`scales` is `exact`, `round` or `packed`, with `-col` after it for column-major storage."""
    return {
        "use_tma_aligned_col_major_sf": scales.endswith("-col"),
        "round_sf": not scales.startswith("exact"),
        "use_packed_ue8m0": scales.startswith("packed"),
    }


def of_model(model: Model, e4m3_only: bool) -> list[Parameters]:
    """Return the `fmt`, `group` and `scales` of those of a model's token casts that can be fused."""
    casts = [cast["per_token_cast"] for cast in model.casts if "per_token_cast" in cast]
    return [
        {name: cast[name] for name in ("fmt", "group", "scales")}
        for cast in casts
        if not cast["scales"].startswith("e4m3") and (cast["fmt"] == "e4m3" or not e4m3_only)
    ]


def limits(usual: int, edges: bool = True, **others: Any) -> list[Bound]:
    """Return the bounds on `hidden` and `group`, whose default is `usual` or 0. `others` complete a small call."""

    def has_large_tiles(hidden: int, group: int = usual, **_: Any) -> bool:
        return min(hidden, math.lcm(group, 128) if group < hidden else hidden) > TILE_ELEMENTS and group > 128

    def has_odd_group(group: int = usual, **_: Any) -> bool:
        return group not in (0, *ACCELERATOR_GROUPS)

    edge = others | {"hidden": 256, "group": 128}, others | {"hidden": 256, "group": 256}
    groups = f"a `num_per_channels` among {ACCELERATOR_GROUPS} in a cast"
    return [
        Bound(
            "cpu",
            f"groups that are a row, or fill a multiple of 128 columns, within {TILE_ELEMENTS} columns",
            has_large_tiles,
        ),
        *(Bound(backend, groups, has_odd_group, edge if edges else None) for backend in ("ascend", "cuda")),
        Bound(
            "cuda",
            f"a cast of rows whose width is a multiple of {CUDA_PACK}",
            lambda hidden, group=usual, **_: bool(group and hidden % CUDA_PACK),
        ),
    ]
