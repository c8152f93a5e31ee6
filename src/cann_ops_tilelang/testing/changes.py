"""`--changed-since`: running only the families that a change touches."""

import subprocess
from pathlib import Path

import pytest

from cann_ops_tilelang.testing.items import family_in, family_of, select

# `None` among them stands for shared code.
_TOUCHED = pytest.StashKey[set[str | None]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ops-tilelang").addoption(
        "--changed-since",
        metavar="REV",
        help="Only the tests of the families whose files differ from this git revision; all, if shared code does.",
    )


def pytest_configure(config: pytest.Config) -> None:
    revision = config.option.changed_since
    touched: set[str | None] = {None}
    if revision is not None:
        touched = {family_in(path) for path in _changed_files(config.rootpath, revision) if path.suffix != ".md"}
    config.stash[_TOUCHED] = touched


def pytest_report_header(config: pytest.Config) -> list[str]:
    if config.option.changed_since is None:
        return []
    names = sorted(family or "shared code" for family in config.stash[_TOUCHED])
    return [f"changed since {config.option.changed_since}: {', '.join(names) or 'no code'}"]


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if None not in (touched := config.stash[_TOUCHED]):
        select(config, items, lambda item: family_of(item) in touched)


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and not session.config.stash[_TOUCHED]:
        session.exitstatus = pytest.ExitCode.OK


def _changed_files(root: Path, revision: str) -> list[Path]:
    """Return the files that differ, committed or not, with new files and both ends of a move."""
    differing = _git(
        root, "diff", "-z", "--name-only", "--no-renames", "--relative", "--end-of-options", revision, "--"
    )
    untracked = _git(root, "ls-files", "-z", "--others", "--exclude-standard")
    return [Path(name) for name in (differing + untracked).split("\0") if name]


def _git(root: Path, *arguments: str) -> str:
    try:
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        raise pytest.UsageError(f"--changed-since needs git: {error}") from error
    except subprocess.CalledProcessError as error:
        raise pytest.UsageError(f"--changed-since: {error.stderr.splitlines()[0]}") from error
