"""Stand-ins for TileLang's modules, so that a file can hold kernels and their launchers and still import quickly."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from cann_ops_tilelang.backends import toolchain


class Deferred:
    """The object with this dotted name, which is imported when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # whatever inspects a module's globals asks for such names
            raise AttributeError(attribute)
        return getattr(self._target, attribute)

    @functools.cached_property
    def _target(self) -> Any:
        toolchain.load()
        return pkgutil.resolve_name(self._name)


class Language(Deferred):
    """One of TileLang's languages, with those parts that a module needs while it is being imported."""

    class Ref:
        """Annotates a macro's parameter that names an element of a buffer, where others take its value."""

    def macro(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Do what `T.macro` does, when the macro is first used."""

        @functools.cache
        def define() -> Callable[..., Any]:
            hints = function.__annotations__
            hints |= {name: self._target.Ref for name, hint in hints.items() if hint is Language.Ref}
            return self._target.macro(function)

        @functools.wraps(function)
        def expand(*arguments: Any, **keywords: Any) -> Any:
            return define()(*arguments, **keywords)

        return expand


builder = Deferred("tvm.tirx.script.builder")
"""Its `arg` appends a parameter to the kernel that is being traced."""
