"""`OPS_TILELANG_TEST_LEVEL`: how many variants of each test run."""

import os

import pytest

from cann_ops_tilelang.testing.items import backend_of, select

_VARIABLE = "OPS_TILELANG_TEST_LEVEL"


def current_level() -> int:
    """Return 0 (the core, and the default), 1 (every case on every back end) or 2 (the full product)."""
    text = os.environ.get(_VARIABLE, "0")
    if text not in ("0", "1", "2"):
        raise ValueError(f"{_VARIABLE} must be 0, 1 or 2, got {text!r}")
    return int(text)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ops-tilelang").addoption(
        "--from-level", type=int, choices=(0, 1, 2), default=0, help="Leave out the tests that a lower level runs."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"level(n, backend=None): needs {_VARIABLE} >= n, on that back end or on all")
    try:
        current_level()
    except ValueError as error:
        raise pytest.UsageError(error) from error


def pytest_report_header() -> str:
    return f"test level: {current_level()}"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    level = current_level()
    select(config, items, lambda item: config.option.from_level <= _level_of(item) <= level)


def _level_of(item: pytest.Item) -> int:
    markers = [
        marker for marker in item.iter_markers("level") if marker.kwargs.get("backend") in (None, backend_of(item))
    ]
    if any(marker.args[0] not in (0, 1, 2) for marker in markers):  # it would never run
        raise pytest.UsageError(f"{item.nodeid} is marked with a level that is not 0, 1 or 2")
    return max((marker.args[0] for marker in markers), default=0)
