"""From a TileLang kernel to AscendC or PTO source. It needs no CANN, and a cached result needs no TileLang."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cann_ops_tilelang.backends import cache
from cann_ops_tilelang.backends.ascend import limits, ub_layout
from cann_ops_tilelang.backends.definition import tilelang_version
from cann_ops_tilelang.backends.simulator import signature

TARGETS = ("ascend", "pto")
_FILE = "lowered.json"


@dataclass(frozen=True)
class Lowered:
    """A kernel's generated source, and what a launch needs to know about it."""

    name: str
    source: str
    ub_bytes: int
    uses_simt: bool
    ub_buffers: list[ub_layout.UbBuffer]
    parameters: list[signature.Parameter]
    cores: signature.Expression
    entry: str  # the generated function
    entry_parameters: list[signature.Parameter]  # only those in use, with the symbolic sizes, in its own order


@contextmanager
def keep_assertions() -> Iterator[None]:
    """Keep `T.device_assert` in the kernels defined inside this block. TileLang drops it on a host with no NPU."""
    from tilelang.ascend import debug

    available, debug._IS_ASCEND_AVAILABLE = debug._IS_ASCEND_AVAILABLE, True
    try:
        yield
    finally:
        debug._IS_ASCEND_AVAILABLE = available


def fetch(name: str, key: Mapping[str, object], trace: Callable[[], Any], target: str) -> Lowered:
    """Return the lowering of the kernel that `key` identifies and `trace` returns, unless it overflows UB."""
    if target not in TARGETS:
        raise ValueError(f"target must be one of {TARGETS}, got {target!r}")

    def build(folder: Path) -> None:
        with keep_assertions():
            prim_func = trace()
        (folder / _FILE).write_text(json.dumps(asdict(_lower(prim_func, target))))

    key = {**key, "target": target, "tilelang": tilelang_version(), "lowering files": _own_digest()}
    fields = json.loads((cache.fetch(f"{target}-{name}", key, build) / _FILE).read_text())
    fields["ub_buffers"] = [ub_layout.UbBuffer(**buffer) for buffer in fields["ub_buffers"]]
    for field in ("parameters", "entry_parameters"):
        fields[field] = [signature.Parameter(**parameter) for parameter in fields[field]]
    lowered = Lowered(**fields)
    limits.require_ub_fits(lowered.name, lowered.ub_bytes, lowered.uses_simt)
    return lowered


@functools.cache
def _own_digest() -> str:
    return cache.digest(map(Path, (__file__, ub_layout.__file__, signature.__file__)))


def _lower(prim_func: Any, target_name: str) -> Lowered:
    import tilelang
    from tilelang.backend.target import determine_target

    name = str(prim_func.attrs["global_symbol"])
    target = determine_target(target_name, return_object=True)
    recorder = ub_layout.LayoutRecorder(prim_func)
    pass_configs = dict(prim_func.attrs.get("tilelang_pass_configs", {}))
    with tilelang.tvm.transform.PassContext(3, config=pass_configs, instruments=[recorder.instrument()]), target:
        artifact = tilelang.lower(prim_func, target=target)

    functions = list(artifact.device_mod.functions.values())
    if len(functions) != 1:
        raise NotImplementedError(f"{name} must hold exactly one T.Kernel, got {len(functions)}")
    (function,) = functions
    return Lowered(
        name=name,
        source=artifact.kernel_source,
        ub_bytes=int(function.attrs.get("dyn_shared_memory_buf", 0)),
        uses_simt=recorder.uses_simt,
        ub_buffers=recorder.buffers,
        parameters=signature.describe_parameters(prim_func),
        cores=signature.describe(function.attrs["thread_extent"]["blockIdx.x"]),
        entry=str(function.attrs["global_symbol"]),
        entry_parameters=signature.describe_parameters(function),
    )
