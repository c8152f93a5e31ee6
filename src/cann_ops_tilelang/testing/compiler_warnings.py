"""A last section that lists the compilers' warnings, which pytest would hide with a passing test's output."""

import re

import pytest

# From the logger's name on, so that the time before it does not tell repeats apart.
_WARNING = re.compile(r"\[TileLang:[^\]\n]*warning\].*|^.*: warning:.*", re.IGNORECASE | re.MULTILINE)
_TIME = re.compile(r"^\[[\d:. -]+\]\s*")


class _Summary:
    def __init__(self) -> None:
        self.by_test: dict[str, list[str]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            output = "\n".join(text for title, text in report.sections if title.endswith(" call"))
            if lines := [_TIME.sub("", line).strip() for line in _WARNING.findall(output)]:
                self.by_test[report.nodeid] = list(dict.fromkeys(lines))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self.by_test:
            return
        terminalreporter.section("compiler warnings", yellow=True)
        for test, lines in sorted(self.by_test.items()):
            terminalreporter.line("\n  ".join([test, *lines]))
        terminalreporter.line(f"{sum(map(len, self.by_test.values()))} warning(s) in {len(self.by_test)} test(s)")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Summary())
