"""The files of the kernel cache, and how processes share them.

    <name>-<hash>/                  an entry: the built files, and `checksums.json`, whose time is that of the last use
    <name>-<hash>.<user id>/        the same, where another user's unusable entry is in the way
    <name>-<hash>.<random>.partial/ a build, which is renamed when it is complete
    <name>-<hash>.lock              held by the process that builds, so that the others wait for its result

Whoever reads or builds a folder holds a shared lock on its checksums, and eviction needs an exclusive one.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

_CHECKSUMS = "checksums.json"
_NAME = r"(cpu|cuda|ascend|pto)-.+-[0-9a-f]{24}"
_ENTRY, _PARTIAL, _LOCK = (re.compile(_NAME + end) for end in (r"(\.\d+)?", r"\.[0-9a-f]{8}\.partial", r"\.lock"))
_SECONDS_TO_LOCK = 60  # a build that is younger may not have taken its lock yet


class Entry(NamedTuple):
    """A finished entry, intact or not."""

    last_used: int
    path: Path
    size: int


def checksum(data: bytes) -> str:
    """Return the hash by which files and keys are known."""
    return hashlib.sha256(data).hexdigest()


def hold_if_intact(entry: Path, holds: ExitStack) -> bool:
    """Tell whether an entry's files are as they were built. If so, it cannot be evicted until `holds` closes."""
    with suppress(OSError), ExitStack() as hold:
        file = hold.enter_context(_shared(entry / _CHECKSUMS, "rb"))
        listed = _parse(file.read())
        if listed and _is_at(file, entry / _CHECKSUMS) and listed == _checksums(entry, listed):
            holds.enter_context(hold.pop_all())
            return True
    return False


def mark_used(entry: Path) -> None:
    """Put an entry last in the order of eviction."""
    with suppress(OSError):  # a read-only cache, or another user's entry
        os.utime(entry / _CHECKSUMS)


@contextmanager
def build_lock(entry: Path) -> Iterator[None]:
    """Wait for another process's build of `entry`. It only saves work, so a lock that cannot be had is done without."""
    path = Path(f"{entry}.lock")
    with ExitStack() as hold:
        with suppress(OSError):
            while True:
                file = hold.enter_context(_open_lock(path))
                hold.enter_context(_locked(file, fcntl.LOCK_EX))
                if _is_at(file, path):  # else its last holder has removed it
                    hold.callback(_unlink, path)
                    break
        yield


def start_build(entry: Path, holds: ExitStack) -> Path:
    """Return a new folder to build in. It goes when `holds` closes, unless it has been published."""
    folder = Path(f"{entry}.{uuid.uuid4().hex[:8]}.partial")
    holds.callback(shutil.rmtree, folder, ignore_errors=True)
    folder.mkdir()
    holds.enter_context(_shared(folder / _CHECKSUMS, "x+b"))
    return folder


def publish(folder: Path, places: Iterable[Path]) -> Path:
    """Move a complete build to the first place that is free or can be cleared, and return where it now is."""
    names = [file.name for file in folder.iterdir() if file.name != _CHECKSUMS]
    (folder / _CHECKSUMS).write_text(json.dumps(_checksums(folder, names)))
    for place in places:
        with suppress(OSError):
            if place.is_dir() and not place.is_symlink():
                _remove(place, names)
            return folder.rename(place)
    return folder


def entries(cache: Path) -> list[Entry]:
    """Return a cache's entries, the least recently used first."""
    found = []
    for path in _named(cache, _ENTRY):
        with suppress(OSError):  # it is being evicted, or is another user's
            files = {file.name: file.stat() for file in os.scandir(path)}
            if listed := _parse((path / _CHECKSUMS).read_bytes()):
                size = sum(files[name].st_size for name in files.keys() & {_CHECKSUMS, *listed})
                found.append(Entry((path / _CHECKSUMS).stat().st_mtime_ns, path, size))
    return sorted(found)


def evict(cache: Path, limit: int) -> None:
    """Remove what killed builds left, and then the least recently used entries until `limit` bytes remain.

    Whatever is in use, or is not this user's to remove, stays.
    """
    for path in _named(cache, _LOCK):
        with suppress(OSError), _exclusive(path) as file:
            if not file.read(1):
                path.unlink()
    for path in _named(cache, _PARTIAL):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _SECONDS_TO_LOCK:
                with _exclusive(path / _CHECKSUMS) if any(path.iterdir()) else nullcontext():
                    shutil.rmtree(path)
    found = entries(cache)
    excess = sum(entry.size for entry in found) - limit
    for entry in found:
        if excess <= 0:
            break
        with suppress(OSError), _exclusive(entry.path / _CHECKSUMS) as file:
            if os.fstat(file.fileno()).st_mtime_ns == entry.last_used:
                _remove(entry.path, _parse(file.read()))
                excess -= entry.size


def _named(cache: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        return [Path(each) for each in os.scandir(cache) if pattern.fullmatch(each.name) and not each.is_symlink()]
    except OSError:
        return []


def _remove(entry: Path, names: Iterable[str]) -> None:
    """Only these files go, and the folder if it holds no others. A process that has loaded one keeps its copy."""
    for name in (*names, _CHECKSUMS):
        (entry / name).unlink(missing_ok=True)
    with suppress(OSError):
        entry.rmdir()


def _parse(text: bytes) -> dict[str, str]:
    """Return the checksums by file name, or none if the text is no such list."""
    with suppress(ValueError, AttributeError, TypeError):
        listed = json.loads(text)
        if all(re.fullmatch(r"\w[\w.-]*", name) and len(value) == 64 for name, value in listed.items()):
            return listed
    return {}


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: checksum((folder / name).read_bytes()) for name in names}


def _open_lock(path: Path) -> BinaryIO:
    while True:
        with suppress(FileExistsError):
            file = path.open("x+b")
            with suppress(OSError):  # a file system without permissions
                os.fchmod(file.fileno(), 0o666)  # it is empty, and the cache's other users wait on it too
            return file
        # In a sticky folder, another user's file can only be opened without O_CREAT.
        with suppress(FileNotFoundError):
            return open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b")


def _unlink(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def _locked(file: BinaryIO, kind: int) -> Iterator[None]:
    fcntl.flock(file, kind)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it to a child that was forked meanwhile


@contextmanager
def _shared(path: Path, mode: Literal["rb", "x+b"]) -> Iterator[BinaryIO]:
    with ExitStack() as hold:
        file = hold.enter_context(open(path, mode))
        with suppress(OSError):  # on a file system without locks nothing is evicted either
            hold.enter_context(_locked(file, fcntl.LOCK_SH))
        yield file


@contextmanager
def _exclusive(path: Path) -> Iterator[BinaryIO]:
    """Raise `OSError` at once if the file is in use."""
    with path.open("r+b") as file, _locked(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
        if not _is_at(file, path):
            raise FileNotFoundError(path)
        yield file
