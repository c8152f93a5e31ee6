"""Writing stored results."""

import os
from pathlib import Path


def replace(path: Path, data: bytes) -> None:
    """Write a file, and its folder if need be, so that a reader sees all of the old one or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
