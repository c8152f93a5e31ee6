"""The dialect's C++ headers. Parsing them takes most of the compiler's time, so a run of builds does it once."""

import collections
import functools
import tempfile
from contextlib import suppress
from pathlib import Path

from cann_ops_tilelang.backends import locks
from cann_ops_tilelang.backends.compiler import Compiler

FOLDER = Path(__file__).parent / "include"

_FIRST = Path("tl_templates/cpp/common.h")  # what a generated source includes
_PLAIN_BUILDS = 2  # precompiling takes as long as it saves two builds

_builds: collections.Counter[tuple[Compiler, tuple[str, ...]]] = collections.Counter()
_precompiling = locks.fork_safe()


def search_flags(cxx: Compiler, flags: tuple[str, ...]) -> list[str]:
    """Return the flags by which a kernel that is built with `flags` finds the headers. Its code is the same anyhow."""
    _builds[cxx, flags] += 1
    # GCC takes a precompiled header from the first folder if it is there and fits, and else goes on to the source.
    folder = precompile(cxx, flags) if _builds[cxx, flags] > _PLAIN_BUILDS else None
    return [f"-I{FOLDER}"] if folder is None else [f"-I{folder.name}", f"-I{FOLDER}"]


def precompile(cxx: Compiler, flags: tuple[str, ...]) -> tempfile.TemporaryDirectory[str] | None:
    """Have every later build use a precompiled header, and return its folder."""
    _builds[cxx, flags] += _PLAIN_BUILDS
    with _precompiling:
        return _precompiled(cxx, flags)


@functools.cache
def _precompiled(cxx: Compiler, flags: tuple[str, ...]) -> tempfile.TemporaryDirectory[str] | None:
    """It is 40 MB, and so lasts as long as the process and stays out of the kernel cache. There may be no room."""
    with suppress(OSError, RuntimeError):
        folder = tempfile.TemporaryDirectory(prefix="ops-tilelang-", ignore_cleanup_errors=True)
        target = Path(folder.name, f"{_FIRST}.gch")
        target.parent.mkdir(parents=True)
        cxx.build_library([FOLDER / _FIRST], target, [*flags, f"-I{FOLDER}", "-x", "c++-header"])
        return folder
    return None
