"""The text by which `warmup --cast` names a way to quantize, such as `token:group=32,scales=packed-col`."""

import re
from collections.abc import Mapping
from typing import Any

Cast = Mapping[str, Mapping[str, Any]]
"""For each operator that takes part, its parameters in the case list, but for the shape and the dtype."""

_SIZE, _SCALES = r"[1-9]\d*", r"(exact|round|packed|e4m3)(-col)?"
_COUNT, _BLOCK = (_SIZE, "a positive integer"), (f"{_SIZE}x{_SIZE}", "ROWSxCOLUMNS")
_LAYOUT = _SCALES, "exact, round or packed, or for token also e4m3, with -col after it for column-major scales"
_VALUES = {
    "fmt": ("e4m3|e2m1|e5m2|e1m2", "e4m3 or e2m1, or for mx also e5m2 or e1m2"),
    "group": _COUNT,
    "height": _COUNT,
    "block_size": _COUNT,
    "x_group": _COUNT,
    "block": _BLOCK,
    "x_block": _BLOCK,
    "scales": _LAYOUT,
    "x_scales": _LAYOUT,
    "source": (f"(e4m3|e2m1):{_SCALES}", "a format and its scales, such as e4m3:round"),
    "stochastic": ("true|false", "true or false"),
    "search": ("true|false", "true or false"),
    "axis": ("-1|-2", "-1 for the last axis or -2 for any other"),
    "round_mode": ("rint|round|floor", "rint, round or floor"),
    "scale_alg": ("0|1|2", "0, 1 or 2"),
    "dst_type_max": (r"\d+(\.\d*)?", "a number"),
}

# The options of each kind, with their defaults. `None` leaves one to the case list.
_KINDS: dict[str, dict[str, Any]] = {
    "token": {"fmt": "e4m3", "group": 128, "scales": "exact", "stochastic": None, "source": None, "x_block": None},
    "block": {"fmt": "e4m3", "block": (128, 128), "scales": "exact"},
    "channel": {"fmt": "e4m3", "height": 128, "scales": "exact", "source": None, "x_group": None},
    "lossless": {"block": (128, 128), "scales": "round", "x_block": (1, 32), "x_scales": "round"},
    "mx": {"fmt": "e2m1", "block_size": 32, "axis": -1, "round_mode": None, "scale_alg": None, "dst_type_max": None},
    "nvfp4": {"search": None},
}


def parse_cast(text: str) -> Cast:
    """Read `KIND` or `KIND:NAME=VALUE,...`."""
    kind, _, fields = text.partition(":")
    if kind not in _KINDS:
        raise ValueError(f"a cast must start with one of {', '.join(_KINDS)}, got {text!r}")
    options = dict(_KINDS[kind])
    for field in filter(None, fields.split(",")):
        name, _, value = field.strip().partition("=")
        if name not in options:
            raise ValueError(f"a {kind} cast has the options {', '.join(options)}, got {name!r}")
        pattern, meaning = _VALUES[name]
        is_foreign = kind != "token" and name.endswith("scales") and value.startswith("e4m3")
        if not re.fullmatch(pattern, value) or is_foreign or (kind != "mx" and value in ("e5m2", "e1m2")):
            raise ValueError(f"{name} must be {meaning}, got {value!r} in {text!r}")
        options[name] = _converted(value)
    return _by_operator(kind, {name: value for name, value in options.items() if value is not None})


def _converted(value: str) -> object:
    if re.fullmatch(r"-?[\d.]+", value):
        return float(value) if "." in value else int(value)
    if re.fullmatch(_BLOCK[0], value):
        return tuple(map(int, value.split("x")))
    return {"true": True, "false": False}.get(value, value)


def _by_operator(kind: str, options: dict[str, Any]) -> Cast:
    if kind == "lossless":
        inverse = {"fmt": "e4m3", "block": options["block"], "scales": options["scales"]}
        return {"per_block_cast_lossless": options, "cast_back": inverse}
    if kind == "nvfp4":
        return {"nvfp4_cast": options, "nvfp4_cast_back": {}}
    if kind == "mx":
        return dict.fromkeys(("dynamic_mx_quant", "dynamic_mx_dequant"), options)
    plain: dict[str, Any] = {name: options[name] for name in ("fmt", "group", "block", "scales") if name in options}
    if kind == "channel":
        return {"per_channel_cast": options, "cast_back": {**plain, "block": (options["height"], 1)}}
    parts = dict.fromkeys((f"per_{kind}_cast_with_sf_only", f"per_{kind}_cast_with_precomputed_sf"), plain)
    inverses = ("cast_back",) if kind == "block" else ("per_token_cast_back", "per_token_cast_and_cast_back")
    return {f"per_{kind}_cast": options, **parts, **dict.fromkeys(inverses, plain)}
