"""The folder that a conversion fills. It gets its config last, and so does not load before it is complete.

Until then it has a staging folder with the job, the files in writing, and a receipt for each finished shard.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

from filelock import FileLock, Timeout

from cann_ops_tilelang.checkpoint.plan import Plan
from cann_ops_tilelang.checkpoint.shards import Writer, naming
from cann_ops_tilelang.checkpoint.source import CONFIG, INDEX, STAGING

_VERSION = 1
_PARTIAL = ".partial"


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
        self._staging.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._staging / "lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise FileExistsError(f"another conversion is writing to {self.folder}") from None
        try:
            yield self._resume()
        finally:
            lock.release()
            if not self._files():  # there is nothing to resume
                shutil.rmtree(self._staging, ignore_errors=True)

    def require_shared(self) -> None:
        """Check, on another rank, that the folder is the one that was claimed."""
        if not self._job.exists():
            raise FileNotFoundError(f"{self.folder} must be on a file system that all ranks share")

    @contextmanager
    def writing(self, shard: str) -> Iterator[Writer]:
        """Give the writer of a shard, which appears when the block has ended without an error."""
        with self._creating(self.folder / shard) as file:
            yield Writer(file.fileno(), self._plan.layout(shard))

    def acknowledge(self, shard: str, errors: dict[str, float]) -> None:
        """Record a shard as finished, with its tensors' errors."""
        self._write_json(self._receipts[shard], {"stamp": self._stamps[shard], "errors": errors})

    def errors(self) -> dict[str, float]:
        """Return the errors of all shards."""
        receipts = (json.loads(path.read_bytes()) for path in self._receipts.values())
        return {name: error for receipt in receipts for name, error in receipt["errors"].items()}

    def complete(self) -> None:
        """Add all but the shards."""
        source = self._plan.source
        for name in source.other_files:
            with (source.folder / name).open("rb") as original, self._creating(self.folder / name) as file:
                shutil.copyfileobj(original, file)
        if index := self._plan.index():
            self._write_json(self.folder / INDEX, index)
        self._write_json(self.folder / CONFIG, self._plan.config)
        self._job.unlink()
        shutil.rmtree(self._staging, ignore_errors=True)  # over NFS the open lock keeps it

    def _files(self) -> set[str]:
        """Return what the folder holds. It may be the root of a file system."""
        return set(os.listdir(self.folder)) - {STAGING, "lost+found"} if self.folder.exists() else set()

    def _require_free(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise FileExistsError(f"the target {self.folder} is a file")
        if CONFIG in (found := self._files()):
            raise FileExistsError(f"{self.folder} already holds a model, which is never overwritten")
        if found and not self._job.exists():
            raise FileExistsError(f"the target {self.folder} must be new or empty, but it holds {min(found)}")

    def _resume(self) -> list[str]:
        plan = self._plan
        self._require_free()  # another run may have ended before the lock was taken
        job = {"version": _VERSION, "options": plan.options, "files": [*plan.shards, *plan.source.other_files]}
        if self._files() and json.loads(self._job.read_bytes()) != job:
            raise FileExistsError(
                f"{self.folder} holds an unfinished conversion of other files or with other options; repeat that "
                "command to finish it, or delete the folder"
            )
        for leftover in self._staging.glob(f"*{_PARTIAL}"):
            leftover.unlink()
        self._write_json(self._job, job)
        pending = [shard for shard in plan.shards if not self._is_finished(shard)]
        for shard in pending:
            self._receipts[shard].unlink(missing_ok=True)
            (self.folder / shard).unlink(missing_ok=True)
        needed = sum(plan.layout(shard).size for shard in pending)
        needed += sum((plan.source.folder / name).stat().st_size for name in plan.source.other_files)
        usage = shutil.disk_usage(self.folder)
        if usage.total and needed > usage.free:  # some network file systems report no size
            reason = f"No space left on device: {needed:,} bytes are needed and {usage.free:,} are free"
            raise OSError(errno.ENOSPC, reason, str(self.folder))
        return pending

    def _is_finished(self, shard: str) -> bool:
        with suppress(FileNotFoundError):
            is_current = json.loads(self._receipts[shard].read_bytes())["stamp"] == self._stamps[shard]
            return is_current and (self.folder / shard).stat().st_size == self._plan.layout(shard).size
        return False

    def _stamp(self, shard: str) -> list[list[Any]]:
        """Identify the files that a shard is made from."""
        paths = sorted({tensor.path for step in self._plan.shards[shard] for tensor in step.inputs})
        return [[str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns] for path in paths]

    def _write_json(self, path: Path, value: object) -> None:
        with self._creating(path) as file:
            file.write(json.dumps(value, indent=2).encode() + b"\n")

    @contextmanager
    def _creating(self, path: Path) -> Iterator[BinaryIO]:
        """A file gets its name once it is on the disk, so that not even a power cut leaves half of one."""
        partial = self._staging / f"{uuid4().hex}{_PARTIAL}"
        try:
            with naming(path), partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
