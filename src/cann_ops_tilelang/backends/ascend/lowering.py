"""From a TileLang kernel to AscendC or PTO source. It needs no CANN, and a cached result needs no TileLang."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cann_ops_tilelang.backends import cache, locks, sources, toolchain
from cann_ops_tilelang.backends.ascend import limits, ub_layout
from cann_ops_tilelang.backends.definition import tilelang_version
from cann_ops_tilelang.backends.simulator import signature

TARGETS = ("ascend", "pto")
_FILE = "lowered.json"


@dataclass(frozen=True)
class Lowered(signature.Generated):
    """With what a launch needs to know about the kernel."""

    ub_bytes: signature.Expression
    uses_simt: bool
    ub_buffers: list[ub_layout.UbBuffer]
    cores: signature.Expression
    cube_buffers: Sequence[ub_layout.CubeBuffer] = ()

    def require_buffers_fit(self, values: Mapping[str, Any] | None = None) -> None:
        """Raise `NotImplementedError` if the buffers overflow a memory. Symbolic sizes count only given `values`."""
        if values is None and not isinstance(self.ub_bytes, int):
            return
        limits.require_ub_fits(self.name, signature.evaluate(self.ub_bytes, values or {}), self.uses_simt)
        for buffer in self.cube_buffers:
            if values is not None or (isinstance(buffer.offset, int) and isinstance(buffer.size, int)):
                end = signature.evaluate(["Add", buffer.offset, buffer.size], values or {})
                limits.require_cube_buffer_fits(self.name, buffer.name, buffer.memory, end)


@contextmanager
def keep_assertions() -> Iterator[None]:
    """Keep `T.device_assert` in the kernels defined inside this block. TileLang drops it on a host with no NPU."""
    toolchain.load()
    from tilelang.ascend import debug

    available, debug._IS_ASCEND_AVAILABLE = debug._IS_ASCEND_AVAILABLE, True
    try:
        yield
    finally:
        debug._IS_ASCEND_AVAILABLE = available


def fetch(name: str, key: Mapping[str, object], trace: Callable[[], Any], target: str) -> Lowered:
    """Return the lowering of the kernel that `key` identifies and `trace` returns, unless it overflows a memory."""
    if target not in TARGETS:
        raise ValueError(f"target must be one of {TARGETS}, got {target!r}")

    def build(folder: Path) -> None:
        toolchain.load()
        with locks.tilelang:
            with keep_assertions():
                prim_func = trace()
            (folder / _FILE).write_text(json.dumps(asdict(_lower(prim_func, target))))

    key = {**key, "target": target, "tilelang": tilelang_version(), "lowering files": sources.module_digest(__name__)}
    with cache.fetch(f"{target}-{name}", key, build) as entry:
        fields = signature.read_fields(entry / _FILE)
    fields["ub_buffers"] = [ub_layout.UbBuffer(**buffer) for buffer in fields["ub_buffers"]]
    fields["cube_buffers"] = [ub_layout.CubeBuffer(**buffer) for buffer in fields["cube_buffers"]]
    lowered = Lowered(**fields)
    lowered.require_buffers_fit()
    return lowered


def _lower(prim_func: Any, target_name: str) -> Lowered:
    return lower_function(prim_func, target_name, {}).only_kernel()


def lower_function(
    prim_func: Any, target_name: str, pass_configs: Mapping[str, Any], *instruments: Any
) -> signature.Lowering[Lowered]:
    """Lower a function of any number of kernels, without the cache."""
    recorder = ub_layout.LayoutRecorder(prim_func)
    # TileLang's scheduler starts hundreds of provers, each with large tables. Once glibc has seen a block of this size
    # freed, it reuses their memory and does not fault it in anew each time, which is a quarter of a lowering.
    bytes(31 << 20)

    def complete(generated: signature.Generated, attributes: Any) -> Lowered:
        return Lowered(
            **vars(generated),
            ub_bytes=signature.describe(attributes.get("dyn_shared_memory_buf", 0)),
            uses_simt=generated.entry in recorder.simt_kernels,
            ub_buffers=recorder.buffers[generated.entry],
            cores=signature.describe(attributes["thread_extent"]["blockIdx.x"]),
            cube_buffers=recorder.cube_buffers[generated.entry],
        )

    return signature.lower(prim_func, target(target_name), pass_configs, complete, recorder.instrument(), *instruments)


def target(name: str = "ascend") -> Any:
    """Return TileLang's target for one of `TARGETS`."""
    toolchain.load()
    from tilelang.backend.target import determine_target

    return determine_target(name, return_object=True)
