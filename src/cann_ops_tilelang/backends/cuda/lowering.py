"""From a TileLang kernel to CUDA source. It needs no toolkit, and a cached result needs no TileLang."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cann_ops_tilelang.backends import cache, locks, sources, toolchain
from cann_ops_tilelang.backends.cuda import shared_sizes
from cann_ops_tilelang.backends.definition import tilelang_version
from cann_ops_tilelang.backends.simulator import signature

# With no contraction, a kernel rounds where its source does, and so as in the simulator. nvcc's defaults already have
# exact division and keep subnormals.
NVCC_FLAGS = ("--fmad=false",)

PASS_CONFIGS: dict[str, Any] = {
    # The kernels have their own guards and barriers, which the simulator checks.
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_warp_specialized": True,
    "tl.disable_loop_unswitching": True,  # it fails on a tensor made from an address
    "tl.disable_vectorize_256": True,  # so every architecture gets the same source, and 16 bytes are aligned enough
    "tl.device_compile_flags": list(NVCC_FLAGS),
}
"""Those of the library's kernels."""

SIMULATED_ARCHITECTURE = "sm_90a"
_FILE = "lowered.json"


@dataclass(frozen=True)
class Lowered(signature.Generated):
    """With what a launch needs to know about the kernel."""

    grid: list[signature.Expression]
    threads: list[signature.Expression]
    shared_bytes: signature.Expression
    """The dynamic shared memory."""
    shared_buffers: dict[str, int]
    """The bytes of each buffer in it whose size is a constant."""
    written: list[int]
    """The positions of the tensors that it may write, among `parameters`."""

    def require_shared_memory(self, limit: int, values: Mapping[str, Any] | None = None) -> int:
        """Return the bytes that a block needs, given the symbols' values, or raise if that is more than `limit`."""
        needed = signature.evaluate(self.shared_bytes, values or {})
        if needed > limit:
            raise NotImplementedError(
                f"{self.name} needs {needed} bytes of shared memory, but a block can have {limit}"
            )
        return needed


def fetch(name: str, key: Mapping[str, object], trace: Callable[[], Any], pass_configs: Mapping[str, Any]) -> Lowered:
    """Return the lowering of the kernel that `key` identifies and `trace` returns."""

    def build(folder: Path) -> None:
        toolchain.load()
        with locks.tilelang:
            (folder / _FILE).write_text(json.dumps(asdict(lower(trace(), pass_configs))))

    own_files = sources.module_digest(__name__)
    key = {**key, "pass configs": pass_configs, "tilelang": tilelang_version(), "lowering files": own_files}
    with cache.fetch(f"cuda-{name}", key, build) as entry:
        return Lowered(**signature.read_fields(entry / _FILE))


def lower(prim_func: Any, pass_configs: Mapping[str, Any], architecture: str = SIMULATED_ARCHITECTURE) -> Lowered:
    """Lower a function of one kernel, without the cache."""
    return lower_function(prim_func, pass_configs, architecture).only_kernel()


def lower_function(prim_func: Any, pass_configs: Mapping[str, Any], architecture: str) -> signature.Lowering[Lowered]:
    """Lower a function of any number of kernels."""
    device, recorder = target(architecture), shared_sizes.Recorder()

    def complete(generated: signature.Generated, attributes: Any) -> Lowered:
        return _complete(generated, attributes, recorder.sizes[generated.entry])

    return signature.lower(prim_func, device, pass_configs, complete, recorder.instrument())


def target(architecture: str = SIMULATED_ARCHITECTURE) -> Any:
    """Return TileLang's target for nvcc's name of an architecture."""
    toolchain.load()
    import tilelang

    return tilelang.tvm.target.Target({"kind": "cuda", "arch": architecture})


def _complete(generated: signature.Generated, attributes: Any, shared_buffers: dict[str, int]) -> Lowered:
    extents = attributes["thread_extent"]
    grid, threads = (
        [signature.describe(extents.get(f"{index}.{axis}", 1)) for axis in "xyz"] for index in ("blockIdx", "threadIdx")
    )
    used = [parameter.name for parameter in generated.entry_parameters]
    changed = set(used) - {used[int(index)] for index in attributes.get("tl.readonly_param_indices", ())}
    written = [index for index, each in enumerate(generated.parameters) if each.shape and each.name in changed]
    shared_bytes = signature.describe(attributes.get("dyn_shared_memory_buf", 0))
    return Lowered(
        **vars(generated),
        grid=grid,
        threads=threads,
        shared_bytes=shared_bytes,
        shared_buffers=shared_buffers,
        written=written,
    )
