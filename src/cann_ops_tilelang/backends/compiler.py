"""The system's C++ compiler, which builds CPU kernels and simulated ones."""

import functools
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Compiler:
    """A compiler that is known to start. Its `repr` identifies it in cache keys."""

    command: tuple[str, ...]
    version: str

    def build_library(self, sources: Sequence[Path], library: Path, flags: Sequence[str]) -> None:
        """Compile and link `sources` into a shared library."""
        command = [*self.command, "-shared", "-fPIC", *flags, *map(str, sources), "-o", str(library)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise RuntimeError(f"the C++ compiler failed: {shlex.join(command)}\n{result.stderr}")


def find() -> Compiler:
    """Return the compiler that `CXX` names, else `c++`."""
    return _probe(os.environ.get("CXX") or "c++")


@functools.cache
def _probe(name: str) -> Compiler:
    command = tuple(shlex.split(name))
    try:
        banner = subprocess.check_output([*command, "--version"], text=True, errors="replace")
    except (OSError, subprocess.CalledProcessError) as error:
        raise RuntimeError(
            f"kernels need a C++ compiler, but {name!r} does not run ({error}); install g++ or clang++, or set CXX"
        ) from error
    return Compiler(command, banner.partition("\n")[0])
