"""A reference to a TileLang kernel that identifies it without importing TileLang."""

import functools
import importlib
import importlib.metadata
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cann_ops_tilelang.backends import cache, locks

_SOURCE_SUFFIXES = (".py", ".h", ".cc")


@dataclass(frozen=True)
class Definition:
    """The `T.prim_func` that `module.function(*parameters)` returns. The parameters need a stable `repr`."""

    module: str
    function: str
    parameters: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.module.removeprefix('cann_ops_tilelang.')}.{self.function}({_brief(self.parameters)})"

    def trace(self) -> Any:
        """Import the module, and with it TileLang, and return the kernel."""
        with locks.tilelang:
            return getattr(importlib.import_module(self.module), self.function)(*self.parameters)

    def key(self, backend_folder: Path, backend_files: str = "**/*") -> dict[str, object]:
        """Return the part of a cache key that fixes the generated source.

        A kernel may draw on its own folder, on the modules of the folder above (its family), and on its back end.
        """
        spec = importlib.util.find_spec(self.module)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"no kernel module named {self.module!r}")
        folder = Path(spec.origin).parent
        return {
            "definition": self,
            "kernel files": source_digest(folder, "**/*"),
            "family files": source_digest(folder.parent, "*"),
            "back end files": source_digest(backend_folder, backend_files),
            "shared files": source_digest(Path(__file__).parent, "*"),
            "tilelang": tilelang_version(),
        }


def _brief(values: tuple[Any, ...]) -> str:
    """Show parameters without their types' names, and one that has a name of its own by that."""
    shown = (getattr(each, "name", f"({_brief(each)})") if isinstance(each, tuple) else each for each in values)
    return ", ".join(str(each).removeprefix("torch.") for each in shown)


@functools.cache
def source_digest(folder: Path, pattern: str) -> str:
    """Hash the Python and C++ files that match `pattern`, once a process."""
    return cache.digest(path for path in folder.glob(pattern) if path.suffix in _SOURCE_SUFFIXES)


@functools.cache
def tilelang_version() -> str:
    """Return the installed version of TileLang."""
    return importlib.metadata.version("tilelang")
