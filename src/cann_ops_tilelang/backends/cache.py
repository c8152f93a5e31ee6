"""Built kernels on disk: where the cache is, how large it may grow, and getting an entry from it."""

import json
import math
import os
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cache_files, progress
from cann_ops_tilelang.backends.cache_files import checksum

# It is part of every key. Version 1 could store a failed build as a good one.
_VERSION = 2
_LIMIT_VARIABLE = "OPS_TILELANG_CACHE_LIMIT_MIB"
_DEFAULT_LIMIT_MIB = 1024


class CompilationRefused(RuntimeError):
    """A kernel would have to be built while compilation is switched off."""

    @classmethod
    def of(cls, kernel: object, place: str) -> "CompilationRefused":
        """Return the error for a kernel that was looked for in `place`."""
        return cls(
            f"the kernel {kernel} is not in {place}, and compilation is switched off (OPS_TILELANG_NO_COMPILE or "
            "config.set_compilation_allowed). Without that switch, run `ops-tilelang warmup` for this call's width, "
            "dtype and options, or make the call once"
        )


def directory() -> Path:
    """Return the folder that new kernels go to, which need not exist yet."""
    return _directories()[-1]


def size_limit() -> int:
    """Return the bytes beyond which a build evicts other entries."""
    text = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_MIB)
    with suppress(ValueError):
        if 0 < float(text) * 2**20 < math.inf:
            return int(float(text) * 2**20)
    raise ValueError(f"{_LIMIT_VARIABLE} must be a positive number of MiB, got {text!r}")


def entries() -> list[Path]:
    """Return the folder of every finished entry."""
    return sorted(entry.path for entry in cache_files.entries(directory()))


def size() -> int:
    """Return the bytes of the finished entries."""
    return sum(entry.size for entry in cache_files.entries(directory()))


def digest(files: Iterable[Path]) -> str:
    """Return one hash of the files' names and contents, wherever they are installed."""
    return checksum(json.dumps(sorted((file.name, checksum(file.read_bytes())) for file in files)).encode())


def is_writable(folder: Path) -> bool:
    """Tell whether files can be made in a folder, which may first have to be made itself."""
    if not folder.is_absolute():  # `~`, for a user who has no home
        return False
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


@contextmanager
def fetch(name: str, key: Mapping[str, object], build: Callable[[Path], None]) -> Iterator[Path]:
    """Give the intact entry for `key`, first calling `build` on a new folder if there is none.

    The entry cannot be evicted during the block, so read or load its files there. `name` starts with a back end's, and
    `key` holds everything that the files depend on, as values with a stable `repr`. Of several processes that miss at
    once, one builds and the others wait. A warm cache may be read-only. While compilation is switched off nothing
    is written, and a miss raises an error that shows the key's `definition`, else `name`.
    """
    label, folders = _label(name, key), _directories()
    with ExitStack() as holds:
        entry = _find(folders, label, holds)
        if config.is_compilation_allowed():
            entry = entry or _build(folders[-1], name, label, build, holds)
            cache_files.mark_used(entry)
        if entry is None:
            raise CompilationRefused.of(key.get("definition", name), f"the cache {folders[0]}")
        yield entry


def would_build(name: str, key: Mapping[str, object]) -> bool:
    """Tell whether `fetch` would find no entry, and could make one."""
    folders = _directories()
    with ExitStack() as holds:
        is_missing = config.is_compilation_allowed() and not _find(folders, _label(name, key), holds)
    return is_missing and is_writable(folders[-1])


def _label(name: str, key: Mapping[str, object]) -> str:
    return f"{name}-{checksum(ascii((_VERSION, sorted(key.items()))).encode())[:24]}"


def _places(folder: Path, label: str) -> tuple[Path, Path]:
    return folder / label, folder / f"{label}.{os.geteuid()}"


def _find(folders: Iterable[Path], label: str, holds: ExitStack) -> Path | None:
    places = (place for folder in folders for place in _places(folder, label))
    return next((place for place in places if cache_files.hold_if_intact(place, holds)), None)


def _build(folder: Path, name: str, label: str, build: Callable[[Path], None], holds: ExitStack) -> Path:
    limit = size_limit()
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with cache_files.build_lock(folder / label):
        if entry := _find([folder], label, holds):
            return entry
        with _writing_to(folder):
            partial = cache_files.start_build(folder / label, holds)
        progress.announce(name)
        build(partial)
        # A process that could not have the lock may have been faster.
        entry = _find([folder], label, holds) or cache_files.publish(partial, _places(folder, label))
    cache_files.evict(folder, limit)
    return entry


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RuntimeError(
            f"cannot write to the kernel cache {folder} ({error.strerror}); "
            "set OPS_TILELANG_CACHE_DIR to a writable folder"
        ) from error


def _directories() -> list[Path]:
    """Return the folders to read. The last is the one to write."""
    if chosen := os.environ.get("OPS_TILELANG_CACHE_DIR"):
        return [Path(os.path.expanduser(chosen)).absolute()]
    default = platformdirs.user_cache_path("ops-tilelang")
    return [default] if is_writable(default) else [default, *_private_temporary_folder()]


def _private_temporary_folder() -> list[Path]:
    """Return none if another user could have put a library there."""
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"ops-tilelang-{os.geteuid()}")
        folder.mkdir(0o700, exist_ok=True)
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            return [folder]
    return []
