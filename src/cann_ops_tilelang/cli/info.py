"""`ops-tilelang info`."""

import importlib.metadata
import platform
import shutil
from collections.abc import Callable
from functools import partial

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cache, compiler
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.cli import common
from cann_ops_tilelang.evaluation import targets


def info() -> None:
    """Show the back ends, the compilers and the kernel cache."""
    lines: dict[str, Callable[[], str]] = {
        "Versions": lambda: ", ".join(f"{name} {version}" for name, version in versions().items()),
        **{target: partial(describe, target) for target in targets.TARGETS},
        "Instruction sets": lambda: ", ".join(instructions.name for instructions in isa.supported()),
        "C++ compiler": lambda: f"{' '.join(compiler.find().command)}: {compiler.find().version}",
        "Ascend compiler": lambda: shutil.which("bisheng") or "bisheng is not on the PATH",
        "CUDA compiler": lambda: shutil.which("nvcc") or "nvcc is not on the PATH",
        "Kernel cache": _describe_cache,
        "Result pool": lambda: f"keeps up to {config.get_cpu_pool_limit() >> 20} MiB of freed CPU results",
    }
    for name, line in lines.items():
        try:
            text = line()
        except (RuntimeError, ValueError, OSError) as error:
            text = f"unavailable: {error}"
        common.out.print(f"{name:17}{text}")


def versions() -> dict[str, str]:
    """Return the versions that bear on a result."""
    own = next((each.version for each in importlib.metadata.distributions(name="ops-tilelang")), "not installed")
    packages = {name: importlib.metadata.version(name) for name in ("torch", "tilelang")}
    return {"ops-tilelang": own, **packages, "python": platform.python_version()}


def describe(target: str) -> str:
    """Return what a back end runs on here, or raise the reason that it cannot."""
    with targets.running_on(target) as device:
        if target == "ascend":
            name = torch.get_device_module(device).get_device_name(device)
            return f"{name}, {config.get_num_vector_cores()} vector cores"
        if target == "ascend-sim":
            return f"{config.get_num_vector_cores()} simulated vector cores"
        if target == "cuda":
            return f"{torch.cuda.get_device_name(device)}, {config.get_num_ai_cores()} SMs"
        if target == "cuda-sim":
            return f"{config.get_num_ai_cores()} simulated SMs"
        return f"{targets.processor_name()}, {isa.current().name} kernels, {config.cpu_threads()} threads"


def _describe_cache() -> str:
    sizes = f"{cache.size() / 2**20:.1f} MiB of at most {cache.size_limit() / 2**20:g}"
    return f"{cache.directory()}: {len(cache.entries())} entries, {sizes}"
