"""How much memory this process may have."""

import functools
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def address_space() -> int:
    """Return the bytes that the process may map, touched or not. A program may change that at any time."""
    total, data = resource.getrlimit(resource.RLIMIT_AS)[0], resource.getrlimit(resource.RLIMIT_DATA)[0]
    return min(total % 2**64, data % 2**64)  # no limit reads as -1


@functools.cache
def resident() -> int:
    """Return the bytes of the machine's memory, or of the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(file.read_bytes()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Yield those of the process's control groups and their ancestors, in versions 2 and 1."""
    with suppress(OSError):
        for line in os.fsdecode(_MEMBERSHIPS.read_bytes()).splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            for each in (group, *group.parents):
                yield _GROUPS / each / "memory.max"
                yield _GROUPS / "memory" / each / "memory.limit_in_bytes"
