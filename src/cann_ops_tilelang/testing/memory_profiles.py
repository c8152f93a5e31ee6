"""A test's peak memory: measuring it, and the files that keep it."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from cann_ops_tilelang.backends.cpu.memory import release_memory
from cann_ops_tilelang.evaluation import files

_PROCESS = Path("/proc/self")


def start_measuring(kind: str) -> Callable[[], float]:
    """Return a function that gives the peak since now, in MiB above the present level.

    On a device it is PyTorch's allocated memory. On the host it is the resident set, which Linux reports, so that the
    result pool, the simulators and TileLang's lowering count too.
    """
    if kind != "cpu":
        module = torch.get_device_module(kind)
        module.reset_peak_memory_stats()
        start, peak = module.memory_allocated(), module.max_memory_allocated
    else:
        release_memory()
        (_PROCESS / "clear_refs").write_text("5")  # lowers the high-water mark to the present level
        start, peak = _resident_peak(), _resident_peak
    return lambda: round(max(peak() - start, 0) / 2**20, 1)


def read(path: Path, kind: str) -> dict[str, float]:
    """Return a file's peaks by test, or none if there is no file. One that is no profile is a `ValueError`."""
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else {}
        return {test: float(entry[f"peak_{kind}_mb"]) for test, entry in stored.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a memory profile: {error!r}") from error


def merge(path: Path, kind: str, peaks: Mapping[str, float]) -> None:
    """Add peaks to a file. Of two for one test the larger stays, since a warm run needs less than a cold one."""
    merged = read(path, kind)
    merged |= {test: max(peak, merged.get(test, 0)) for test, peak in peaks.items()}
    lines = [f"{json.dumps(test)}: {json.dumps({f'peak_{kind}_mb': peak})}" for test, peak in sorted(merged.items())]
    files.replace(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def _resident_peak() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", (_PROCESS / "status").read_text())
    return int(kibibytes) << 10
