"""Tools for adding a simulator's hooks to generated source, in which every line keeps its number."""

import re
from collections.abc import Callable

SOURCE_NAME = "generated.src"
ENTRY = "simulator_entry"

STRING = r'"(?:\\.|[^"\\])*"'
"""A pattern of accesses starts with this choice, so that it finds none in a message."""

_ASSIGNED = re.compile(r"(\.\w+)? = ")


def with_entry(source: str, function: str, argument_count: int) -> str:
    """Add the function `ENTRY`, which calls `function`."""
    arguments = ", ".join(f"arguments[{index}]" for index in range(argument_count))
    entry = f"SIMULATOR_EXPORT void {ENTRY}(const simulator::Argument* arguments) {{ {function}({arguments}); }}"
    return f'#line 1 "{SOURCE_NAME}"\n{source}\n{entry}\n'


def wrap_accesses(text: str, start: re.Pattern[str], hook: Callable[[re.Match[str], str], str | None]) -> str:
    """Pass each element that `text` reads or assigns through a call.

    `start` finds an access up to its opening bracket. For that and `"read"` or `"write"`, `hook` gives the call up to
    its last argument, or `None`.
    """
    pieces = []
    done = 0
    for match in start.finditer(text):
        if match.start() < done or match[0].startswith('"') or text.endswith("&(", 0, match.start()):
            continue
        end = _after_closing_bracket(text, match.end())
        if call := hook(match, "write" if _ASSIGNED.match(text, end) else "read"):
            pieces += [text[done : match.start()], call, match[0], wrap_accesses(text[match.end() : end], start, hook)]
            pieces.append(")")
            done = end
    return "".join([*pieces, text[done:]])


def with_line(statement: str, variable: str, number: int) -> str:
    """Make a line of code report its number, unless it goes on with the statement before it."""
    return statement if statement.startswith(("}", "else")) else f"{variable} = {number}; {statement}"


def _after_closing_bracket(text: str, position: int) -> int:
    depth = 1
    while depth:
        depth += (text[position] in "([") - (text[position] in ")]")
        position += 1
    return position
