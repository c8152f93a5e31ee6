"""Built kernels on disk. An entry is a folder of files with a list of their checksums."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from cann_ops_tilelang import config

_CHECKSUMS = "checksums.json"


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
    """Return the cache's folder, which need not exist yet."""
    chosen = os.environ.get("OPS_TILELANG_CACHE_DIR")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("ops-tilelang")


def entries() -> list[Path]:
    """Return the folder of every finished entry."""
    return sorted(path.parent for path in directory().glob(f"*/{_CHECKSUMS}"))


def digest(files: Iterable[Path]) -> str:
    """Return one hash of the files' names and contents, wherever they are installed."""
    return _hash(json.dumps(sorted((file.name, _hash(file.read_bytes())) for file in files)).encode())


def fetch(name: str, key: Mapping[str, object], build: Callable[[Path], None]) -> Path:
    """Return the intact entry for `key`, first calling `build` on an empty folder if there is none.

    `key` holds everything that the files depend on, as values with a stable `repr`. Of several processes that miss at
    once, one builds and the others wait. A hit writes nothing, so a warm cache may be read-only. While compilation is
    switched off a miss writes nothing either, and raises an error that shows the key's `definition`, else `name`.
    """
    entry = directory() / f"{name}-{_hash(repr(sorted(key.items())).encode())[:24]}"
    if _is_intact(entry):
        return entry
    if not config.is_compilation_allowed():
        raise CompilationRefused.of(key.get("definition", name), f"the cache {entry.parent}")
    lock = FileLock(f"{entry}.lock")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise RuntimeError(
            f"cannot write to the kernel cache {entry.parent} ({error.strerror}); "
            "set OPS_TILELANG_CACHE_DIR to a writable folder"
        ) from error
    try:
        if not _is_intact(entry):
            _rebuild(entry, build)
    finally:
        lock.release()
    return entry


def _rebuild(entry: Path, build: Callable[[Path], None]) -> None:
    # New files rather than overwritten ones: another process may have the old library mapped.
    with suppress(FileNotFoundError):
        shutil.rmtree(entry)
    entry.mkdir()
    build(entry)
    # The checksums come last, so an interrupted build counts as damaged.
    (entry / _CHECKSUMS).write_text(json.dumps(_checksums(entry)))


def _is_intact(entry: Path) -> bool:
    try:
        return json.loads((entry / _CHECKSUMS).read_bytes()) == _checksums(entry)
    except (OSError, ValueError):
        return False


def _checksums(entry: Path) -> dict[str, str]:
    return {file.name: _hash(file.read_bytes()) for file in entry.iterdir() if file.name != _CHECKSUMS}


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
