"""What the plugins ask about a test and about the run."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

import pytest

from cann_ops_tilelang.evaluation import cases


def backend_of(item: pytest.Item) -> str:
    """Return where a test runs its kernels: its `backend` marker, else `ascend` if it is marked `npu`, else `cpu`."""
    if marker := item.get_closest_marker("backend"):
        return marker.args[0]
    return "ascend" if item.get_closest_marker("npu") else "cpu"


def family_of(item: pytest.Item) -> str | None:
    """Return the family that a test is about: its `family` marker, else the family folder that it is in."""
    if marker := item.get_closest_marker("family"):
        return marker.args[0]
    return family_in(item.path.relative_to(item.config.rootpath))


def family_in(path: Path) -> str | None:
    """Return the family after which a file, or a folder above it, is named."""
    return next((part for part in (*path.parent.parts, path.stem) if part in cases.families()), None)


def stored_beside(item: pytest.Item, folder: str, suffix: str) -> str:
    """Return the file for a test's stored figures, from the root: `tests/<family>/<folder>/<test file><suffix>`."""
    marker = item.get_closest_marker("family")
    return _stored_beside(item.path, item.config.rootpath, marker.args[0] if marker else "", folder, suffix)


@functools.cache  # tens of thousands of tests ask, and paths are slow
def _stored_beside(file: Path, root: Path, family: str, folder: str, suffix: str) -> str:
    path = file.relative_to(root)
    return (path.parent / ("" if family_in(path) else family) / folder / path.with_suffix(suffix).name).as_posix()


def path_option(text: str) -> Path:
    """Parse an option's value. A shell does not expand the `~` in `--option=~/name`."""
    return Path(os.path.expanduser(text)).absolute()  # a test may change the working directory


def select(config: pytest.Config, items: list[pytest.Item], keep: Callable[[pytest.Item], object]) -> None:
    """Deselect the tests that `keep` refuses."""
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        (kept if keep(item) else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def is_worker(config: pytest.Config) -> bool:
    """Tell whether this process is an xdist worker. Workers measure; the controller judges and writes files."""
    return hasattr(config, "workerinput")
