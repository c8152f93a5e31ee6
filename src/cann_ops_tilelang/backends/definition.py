"""A reference to a TileLang kernel that identifies it without importing TileLang."""

import functools
import importlib
import importlib.metadata
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cann_ops_tilelang.backends import locks, sources, toolchain


@dataclass(frozen=True)
class Definition:
    """The `T.prim_func` that `module.function(*parameters)` returns. The parameters need a stable `repr`."""

    module: str
    function: str
    parameters: tuple[Any, ...]

    @classmethod
    def of(cls, factory: Callable[..., Any], *arguments: Any, **keywords: Any) -> "Definition":
        """Return the definition behind a call of a kernel's factory, however its parameters are spelled."""
        bound = inspect.signature(factory).bind(*arguments, **keywords)
        bound.apply_defaults()
        return cls(factory.__module__, factory.__name__, tuple(bound.arguments.values()))

    def __str__(self) -> str:
        return f"{self.module.removeprefix('cann_ops_tilelang.')}.{self.function}({_brief(self.parameters)})"

    def factory(self) -> Callable[..., Any]:
        """Return the function that traces the kernel."""
        return inspect.unwrap(getattr(importlib.import_module(self.module), self.function))

    def trace(self) -> Any:
        """Import TileLang, and return the kernel."""
        factory = self.factory()
        toolchain.load()
        with locks.tilelang:
            return factory(**dict(zip(inspect.signature(factory).parameters, self.parameters, strict=True)))

    def key(self) -> dict[str, object]:
        """Return the part of a cache key that fixes the traced kernel."""
        importlib.import_module(self.module)
        return {"definition": self, "files": sources.module_digest(self.module), "tilelang": tilelang_version()}


def _brief(values: tuple[Any, ...]) -> str:
    """Show parameters without their types' names, and one that has a name of its own by that."""
    shown = (getattr(each, "name", f"({_brief(each)})") if isinstance(each, tuple) else each for each in values)
    return ", ".join(str(each).removeprefix("torch.") for each in shown)


@functools.cache
def tilelang_version() -> str:
    """Return the installed version of TileLang."""
    return importlib.metadata.version("tilelang")
