"""The folder that a conversion fills. It gets its config last, and so does not load before it is complete.

Until then it has a staging folder with the job, the files in writing, and a receipt for each finished shard.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

from filelock import FileLock, Timeout

from cann_ops_tilelang.checkpoint.configs import CONFIG
from cann_ops_tilelang.checkpoint.plan import Plan
from cann_ops_tilelang.checkpoint.shards import Writer, naming
from cann_ops_tilelang.checkpoint.source import STAGING

_VERSION = 1
_PARTIAL, _LOCK = ".partial", "lock"


class Target:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self._plan = folder, plan
        self._staging = folder / STAGING
        self._job = self._staging / "job.json"
        self._receipts = {shard: self._staging / f"{number}.json" for number, shard in enumerate(plan.shards)}
        # Taken before anything is read, so that a change during the run shows too.
        self._stamps = {shard: self._stamp(shard) for shard in plan.shards}

    @contextmanager
    def claimed(self) -> Iterator[list[str]]:
        """Hold the folder against other runs, and give the shards that are still to be written."""
        if self.folder.resolve().is_relative_to(self._plan.source.folder.resolve()):
            raise ValueError(f"the target {self.folder} lies in the source, which must not change")
        self._require_free()
        self.folder.mkdir(_permissions([self._plan.source.folder]) | 0o700, parents=True, exist_ok=True)
        self._staging.mkdir(exist_ok=True)
        lock = FileLock(self._staging / _LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise FileExistsError(f"another conversion is writing to {self.folder}") from None
        try:
            yield self._resume()
        finally:
            lock.release()
            if not (self._files() and self._job.exists()):  # there is nothing to resume
                shutil.rmtree(self._staging, ignore_errors=True)

    def require_shared(self) -> None:
        """Check, on another rank, that the folder is the one that was claimed."""
        if not self._staging.exists():
            raise FileNotFoundError(f"{self.folder} must be on a file system that all ranks share")

    @contextmanager
    def writing(self, shard: str) -> Iterator[Writer]:
        """Give the writer of a shard, which appears when the block has ended without an error."""
        with self._creating(self.folder / shard, self._origins(shard)) as file:
            yield Writer(file.fileno(), self._plan.layout(shard))

    def acknowledge(self, shard: str, errors: dict[str, float]) -> None:
        """Record a shard as finished, with its tensors' errors."""
        self._write_json(self._receipts[shard], {"stamp": self._stamps[shard], "errors": errors})

    def errors(self) -> dict[str, float]:
        """Return the errors of all shards."""
        receipts = (json.loads(path.read_bytes()) for path in self._receipts.values() if self._job.exists())
        return {name: error for receipt in receipts for name, error in receipt["errors"].items()}

    def complete(self) -> None:
        """Add all but the shards."""
        source = self._plan.source
        if not self._job.exists():  # the run that was interrupted had only the empty staging folder left to remove
            return
        for name in self._plan.other_files:
            path = source.folder / name
            with path.open("rb") as original, self._creating(self.folder / name, [path]) as file:
                shutil.copyfileobj(original, file)
        index = self._plan.index()
        for name, value in (({source.index_name: index} if index else {}) | self._plan.configs).items():
            self._write_json(self.folder / name, value, [source.folder / name])
        # The job goes last: until then the same command can tell that the folder is its own.
        for receipt in self._receipts.values():
            receipt.unlink()
        self._job.unlink()

    def _files(self) -> set[str]:
        """Return what the folder holds. It may be the root of a file system."""
        return set(os.listdir(self.folder)) - {STAGING, "lost+found"} if self.folder.exists() else set()

    def _require_free(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise FileExistsError(f"the target {self.folder} is a file")
        if not (found := self._files()) or self._job.exists():
            return
        if CONFIG not in found:
            raise FileExistsError(f"the target {self.folder} must be new or empty, but it holds {min(found)}")
        if not (self._staging.is_dir() and self._holds_the_result()):
            raise FileExistsError(f"{self.folder} already holds a model, which is never overwritten")

    def _holds_the_result(self) -> bool:
        is_same = (self.folder / CONFIG).read_bytes() == _json(self._plan.configs[CONFIG])
        return is_same and all(map(self._has_its_layout, self._plan.shards))

    def _resume(self) -> list[str]:
        plan = self._plan
        self._require_free()  # another run may have ended before the lock was taken
        if self._files() and not self._job.exists():
            return []
        job = {"version": _VERSION, "options": plan.options, "files": [*plan.shards, *plan.other_files]}
        if self._files():
            self._take_over(json.loads(self._job.read_bytes()), job)
        for leftover in self._staging.glob(f"*{_PARTIAL}"):
            leftover.unlink()
        self._write_json(self._job, job)
        pending = [shard for shard in plan.shards if not self._is_finished(shard)]
        for shard in pending:
            (self.folder / CONFIG).unlink(missing_ok=True)
            self._receipts[shard].unlink(missing_ok=True)
            (self.folder / shard).unlink(missing_ok=True)
        needed = sum(plan.layout(shard).size for shard in pending)
        needed += sum((plan.source.folder / name).stat().st_size for name in plan.other_files)
        usage = shutil.disk_usage(self.folder)
        if usage.total and needed > usage.free:  # some network file systems report no size
            reason = f"No space left on device: {needed:,} bytes are needed and {usage.free:,} are free"
            raise OSError(errno.ENOSPC, reason, str(self.folder))
        return pending

    def _take_over(self, old: dict[str, Any], job: dict[str, Any]) -> None:
        """Check that an unfinished job is this one. It may have copied files of the source that now stay behind."""
        source = self._plan.source
        dropped = set(old["files"]) - set(job["files"])
        added = set(job["files"]) - set(old["files"])
        is_same = (
            (old["version"], old["options"]) == (job["version"], job["options"])
            and all(os.path.lexists(source.folder / name) and ".." not in Path(name).parts for name in dropped)
            and not any(os.path.isabs(name) for name in dropped)
            and all(name in source.shards and not source.shards[name].is_listed for name in added)
        )
        if not is_same:
            raise FileExistsError(
                f"{self.folder} holds an unfinished conversion of other files or with other options; repeat that "
                "command to finish it, or delete the folder"
            )
        for name in dropped:
            (self.folder / name).unlink(missing_ok=True)

    def _is_finished(self, shard: str) -> bool:
        with suppress(FileNotFoundError):
            is_current = json.loads(self._receipts[shard].read_bytes())["stamp"] == self._stamps[shard]
            return is_current and self._has_its_layout(shard)
        return False

    def _has_its_layout(self, shard: str) -> bool:
        """Another version of the converter or of transformers may have chosen other weights, or another block."""
        layout = self._plan.layout(shard)
        with suppress(FileNotFoundError), (self.folder / shard).open("rb") as file:
            return file.read(len(layout.header)) == layout.header and file.seek(0, os.SEEK_END) == layout.size
        return False

    def _origins(self, shard: str) -> list[Path]:
        """Return the files that a shard is made from."""
        weights = (weight for step in self._plan.shards[shard] for weight in (step.tensor, *step.peers))
        return sorted({tensor.path for weight in weights for tensor in weight.inputs})

    def _stamp(self, shard: str) -> list[list[Any]]:
        return [[str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns] for path in self._origins(shard)]

    def _write_json(self, path: Path, value: object, origins: Iterable[Path] = ()) -> None:
        with self._creating(path, origins) as file:
            file.write(_json(value))

    @contextmanager
    def _creating(self, path: Path, origins: Iterable[Path]) -> Iterator[BinaryIO]:
        """A file gets its name once it is on the disk, so that not even a power cut leaves half of one.

        From its first byte it is as private as the files that it is made from, and so are its folders.
        """
        mode = _permissions(origins) & 0o666 | 0o600
        partial = self._staging / f"{uuid4().hex}{_PARTIAL}"
        try:
            with naming(path), open(os.open(partial, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            for parent in reversed(path.relative_to(self.folder).parents):
                if not (self.folder / parent).exists():
                    (self.folder / parent).mkdir(
                        _permissions([self._plan.source.folder / parent]) | 0o700, exist_ok=True
                    )
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _permissions(paths: Iterable[Path]) -> int:
    """Return those that all of these grant."""
    mode = 0o777
    for path in paths:
        mode &= path.stat().st_mode
    return mode
