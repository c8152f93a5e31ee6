"""`-K`: selecting tests by regular expressions on their node ids."""

import re
import shlex
from typing import NamedTuple

import pytest

from cann_ops_tilelang.testing.items import select


class _Term(NamedTuple):
    pattern: re.Pattern[str]
    is_wanted: bool


_ALTERNATIVES = pytest.StashKey[list[list[_Term]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ops-tilelang").addoption(
        "-K",
        "--key-filter",
        action="append",
        default=[],
        metavar="EXPR",
        help="Keep the tests whose node id matches: regular expressions joined by not, and (or a space), or.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_ALTERNATIVES] = []
    for expression in config.option.key_filter:
        try:
            config.stash[_ALTERNATIVES] += _parse(expression)
        except (ValueError, re.error) as error:
            raise pytest.UsageError(f"-K {expression!r}: {error}") from error


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def matches(item: pytest.Item) -> bool:
        return any(
            all(bool(term.pattern.search(item.nodeid)) == term.is_wanted for term in terms)
            for terms in config.stash[_ALTERNATIVES]
        )

    if config.stash[_ALTERNATIVES]:
        select(config, items, matches)


def _parse(expression: str) -> list[list[_Term]]:
    """Return the alternatives, each a list of terms that must all hold. Nothing groups, so that is the whole tree."""
    # Outside POSIX mode backslashes stay for the regular expression, and a quoted `or` stays distinct from the word.
    alternatives: list[list[_Term]] = [[]]
    is_wanted, needs_term = True, True
    for word in shlex.split(expression, posix=False):
        if word == "not":
            is_wanted, needs_term = not is_wanted, True
        elif word in ("and", "or"):
            if needs_term:
                raise ValueError(f"expected a term before {word!r}")
            alternatives += [[]] if word == "or" else []
            needs_term = True
        else:
            alternatives[-1].append(_Term(re.compile(word[1:-1] if word[0] in "'\"" else word), is_wanted))
            is_wanted, needs_term = True, False
    if needs_term:
        raise ValueError("expected a term at the end")
    return alternatives
