"""TileLang, which takes seconds to import, and so is imported only when a kernel has to be built.

Its import changes the whole process, in ways that a program should not see only when its kernel cache is cold. Each
such change is prevented or undone here. A program that imports TileLang itself, before any build, keeps them all.
"""

import importlib
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from cann_ops_tilelang.backends import cache, locks, signals

# TileLang keeps its own copy of each.
_VARIABLES = ("PYTHONPATH", "TL_CUTLASS_PATH", "TL_TEMPLATE_PATH", "TVM_LIBRARY_PATH")
_MAKES_FOLDERS = "tilelang.cache.kernel_cache"
_FORMATS_A_DOCSTRING = "tvm.topi.generic_op_impl"

_is_loaded = False


def load() -> None:
    """Import TileLang. Nothing else in the package may be the first to do that."""
    global _is_loaded
    if _is_loaded:
        return
    with locks.tilelang:
        if "tilelang" not in sys.modules:
            with _process_preserved(), _modules_adjusted():
                tilelang = importlib.import_module("tilelang")
            _configure(tilelang)
        importlib.import_module("tilelang")  # waits for a thread of the user's that is importing it
        _is_loaded = True


@contextmanager
def _process_preserved() -> Iterator[None]:
    with ExitStack() as undo:
        # TVM's hook terminates every child process at an uncaught exception, and its handler displaces `faulthandler`.
        undo.callback(setattr, sys, "excepthook", sys.excepthook)
        undo.enter_context(signals.preserved([signal.SIGSEGV]))
        for name in _VARIABLES:
            undo.callback(_set_variable, name, os.environ.get(name))
        undo.callback(_shorten_path, set(sys.path))
        # TVM does without it. It would take over `input`, handle SIGWINCH and export the terminal's size.
        if "readline" not in sys.modules:
            sys.modules["readline"] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, "readline")
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _shorten_path(before: set[str]) -> None:
    for folder in [each for each in sys.path if each not in before and "tilelang" in Path(each).parts]:
        sys.path.remove(folder)


@contextmanager
def _modules_adjusted() -> Iterator[None]:
    with ExitStack() as undo:
        finder = _Adjuster(undo)
        sys.meta_path.insert(0, finder)
        undo.callback(sys.meta_path.remove, finder)
        yield


class _Adjuster:
    """Finds the two modules that cannot be imported everywhere as they are."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in (_MAKES_FOLDERS, _FORMATS_A_DOCSTRING) or not (spec := PathFinder.find_spec(name, path)):
            return None
        file = str(spec.origin)
        spec.loader = _WithoutFolders(name, file, self._undo) if name == _MAKES_FOLDERS else _WithDocstrings(name, file)
        return spec


class _WithDocstrings(SourceFileLoader):
    """Keeps them under `python -OO`."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True, optimize=0)


class _WithoutFolders(SourceFileLoader):
    """Leaves the folders of TileLang's cache, in the home folder, to be made when a kernel is first stored there."""

    def __init__(self, name: str, path: str, undo: ExitStack) -> None:
        super().__init__(name, path)
        self._undo = undo

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._undo.callback(setattr, module.KernelCache, "_create_dirs", vars(module.KernelCache)["_create_dirs"])
        module.KernelCache._create_dirs = staticmethod(lambda: None)


class _Extensions:
    """Finds the native modules that TileLang imports on demand, now that their folder is not on `sys.path`."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._folders) if name.startswith("tilelang_") else None


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def _configure(tilelang: Any) -> None:
    sys.meta_path.append(_Extensions(sys.modules["tilelang.env"].TL_LIBS))

    # Its handler writes to the standard output through tqdm, whose lock also fixes `multiprocessing`'s start method.
    for handler in [each for each in tilelang.logger.handlers if type(each).__module__ == "tilelang"]:
        replacement = _ToStandardError()
        replacement.setFormatter(handler.formatter)
        tilelang.logger.removeHandler(handler)
        tilelang.logger.addHandler(replacement)

    # It marks each statement with its file's name, which must be UTF-8, only to improve its error messages.
    if re.search("[\\ud800-\\udfff]", __file__ + tilelang.__file__):
        tilelang.env.TILELANG_ENABLE_IR_SPAN = "0"

    # Its JIT writes to the first folder of a list, and reads from all.
    default, ours = tilelang.env.TILELANG_CACHE_DIR, str(cache.directory() / "tilelang")
    if "TILELANG_CACHE_DIR" not in os.environ and not cache.is_writable(Path(default)) and os.pathsep not in ours:
        tilelang.env.TILELANG_CACHE_DIR = os.pathsep.join((ours, default))
