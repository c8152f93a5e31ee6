"""The system's C++ compiler, which builds CPU kernels and simulated ones, and the loading of what it built."""

import ctypes
import functools
import os
import shlex
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_SUCCEEDED = "succeeded"


@dataclass(frozen=True)
class Compiler:
    """A compiler that is known to start. Its `repr` identifies it in cache keys."""

    command: tuple[str, ...]
    version: str

    def build_library(self, sources: Sequence[Path], library: Path, flags: Sequence[str]) -> None:
        """Compile and link `sources` into a shared library."""
        command = [*self.command, "-shared", "-fPIC", *flags, *map(str, sources), "-o", str(library)]
        output, errors = _run(command)
        if output is None or not (library.exists() and library.stat().st_size):
            raise RuntimeError(f"the C++ compiler failed: {shlex.join(command)}\n{errors}")


def find() -> Compiler:
    """Return the compiler that `CXX` names, else `c++`."""
    return _probe(os.environ.get("CXX") or "c++")


def load_library(library: Path, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    """Load a library from an entry of the cache."""
    if "$" not in str(library):
        return ctypes.CDLL(str(library), mode)
    # The loader would expand $LIB and $ORIGIN. It tells libraries apart by path, so the entry's name stays in it.
    folder = os.open(library.parents[1], os.O_PATH)
    try:
        return ctypes.CDLL(f"/proc/self/fd/{folder}/{library.parent.name}/{library.name}", mode)
    finally:
        os.close(folder)


@functools.cache
def _probe(name: str) -> Compiler:
    command = tuple(shlex.split(name))
    banner, errors = _run([*command, "--version"])
    if banner is None:
        raise RuntimeError(
            f"kernels need a C++ compiler, but {name!r} does not run ({errors.strip() or 'it fails'}); "
            "install g++ or clang++, or set CXX"
        )
    return Compiler(command, banner.partition("\n")[0])


def _run(command: Sequence[str]) -> tuple[str | None, str]:
    """Return a command's output, or `None` if it failed, and its error messages."""
    # A shell tells the outcome, because a process that ignores SIGCHLD, or reaps its children itself, gets no status.
    # In a session of its own the compiler misses the terminal's Ctrl-C, whose meaning is for the program to decide.
    with subprocess.Popen(
        ["/bin/sh", "-c", f'"$@" && printf {_SUCCEEDED}', "sh", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            raise
    return output.removesuffix(_SUCCEEDED) if output.endswith(_SUCCEEDED) else None, errors
