"""Hashes of the files that a kernel's generated source can depend on."""

import ast
import functools
import importlib.util
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

from cann_ops_tilelang.backends import cache, locks

_PACKAGE = Path(__file__).parents[1]
_SUFFIXES = (".py", ".h", ".cc")
_parsing = locks.fork_safe()  # in Python 3.11, two threads in `ast.parse` can raise a SystemError


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_mtime_ns, status.st_size


_STAMPS_AT_IMPORT = {file: _stamp(file) for file in _PACKAGE.rglob("*") if file.suffix in _SUFFIXES}


def module_digest(module: str) -> str:
    """Hash an imported module's file, and all that it imports from this package, directly or not."""
    return _digest(frozenset(files_of(module)))


def folder_digest(folder: Path, pattern: str) -> str:
    """Hash the Python and C++ files that match `pattern`."""
    return _digest(frozenset(path for path in folder.glob(pattern) if path.suffix in _SUFFIXES))


def _digest(files: frozenset[Path]) -> str:
    # After an upgrade or an edit, a running process builds from a mix of old and new code, which neither key describes.
    if any(_STAMPS_AT_IMPORT[file] != _stamp(file) for file in files if file in _STAMPS_AT_IMPORT):
        return uuid.uuid4().hex
    return _digest_of_unchanged(files)


_digest_of_unchanged = functools.cache(cache.digest)


def files_of(module: str) -> set[Path]:
    """Return the files behind `module_digest`. A package's `__init__` counts only if a name is taken from it."""
    loaded = sys.modules[module]
    found: set[Path] = set()
    waiting = [(Path(str(loaded.__file__)), loaded.__package__ or "")]
    while waiting:
        file, package = waiting.pop()
        if file not in found:
            found.add(file)
            waiting += [(each, _package_of(each)) for each in _imported_files(file, package)]
    return found


@functools.cache
def _imported_files(file: Path, package: str) -> list[Path]:
    return [found for name in _imported_names(file, package) if (found := _file_of(name))]


def _imported_names(file: Path, package: str) -> Iterator[str]:
    with _parsing:
        waiting: list[ast.AST] = [ast.parse(file.read_bytes())]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if _file_of(name := f"{base}.{alias.name}") else base for alias in node.names)
        elif not isinstance(node, ast.expr):  # most of a file, and no import can be there
            waiting += ast.iter_child_nodes(node)


@functools.cache
def _file_of(module: str) -> Path | None:
    top, *parts = module.split(".")
    path = _PACKAGE.joinpath(*parts)
    candidates = (path / "__init__.py", path.with_suffix(".py")) if top == _PACKAGE.name else ()
    return next(filter(Path.is_file, candidates), None)


def _package_of(file: Path) -> str:
    return ".".join(file.parent.relative_to(_PACKAGE.parent).parts)
