"""Adds the simulator's hooks to generated AscendC. Every line keeps its number, and no computation changes."""

import re

SOURCE_NAME = "generated.asc"
ENTRY = "ascend_sim_entry"

_FUNCTION = re.compile(r'(__simd_vf__|__simt_vf__|extern "C") .*\{$')
_POINTER = re.compile(r"__(ubuf|gm)__ \w+ ?\* ?(?:__restrict__ )?(\w+)")
_UB_ADDRESS = re.compile(r"(\(__ubuf__ \w+ \*\))(\d+);")
# The ways in which TileLang starts an access through a pointer, each up to its opening bracket.
_ACCESS = re.compile(
    r"""
      "(?:\\.|[^"\\])*"                                 # a string, which is skipped
    | \(\(__(?P<cast>ubuf|gm)__\ \w+\ ?\*\)\w+\)\[      # ((__ubuf__ float*)name)[
    | \*\(__(?P<vector>ubuf|gm)__\ \w+\ ?\*\)\(         # *(__gm__ float2*)(
    | \b(?P<name>\w+)\[                                 # name[
    """,
    re.VERBOSE,
)
# A load into a register variable that already exists, or a store straight from a variable.
_NAMED_REGISTER = re.compile(r"(\w+(?:\[\w+\])?) = simd_inst::vlds_|simd_inst::vsts_\w+\((\w+(?:\[\w+\])?), ")
_ASSIGNED = re.compile(r"(\.\w+)? = ")


def instrument(source: str, entry: str, argument_count: int) -> str:
    """Return `source` as C++ that reports its lines and scalar accesses, with `ENTRY` calling the function `entry`."""
    lines = [f'#line 1 "{SOURCE_NAME}"']
    spaces: dict[str, str] | None = None  # of the current function's pointers
    for number, line in enumerate(source.splitlines(), 1):
        statement = line.strip()
        if function := _FUNCTION.match(line):
            spaces = {name: space for space, name in _POINTER.findall(line)}
            if function[1] == "__simd_vf__":
                line += " ascend_sim::VectorFunction vector_function;"
        elif line == "}":
            spaces = None
        elif statement.startswith("#pragma"):
            line = ""
        elif spaces is not None and statement:
            spaces.update({name: space for space, name in _POINTER.findall(line)})
            line = _wrap_accesses(_UB_ADDRESS.sub(r"\1(ascend_sim::ub_base() + \2);", statement), spaces)
            if named := _NAMED_REGISTER.match(statement):
                line = f"{{ ascend_sim::NamedRegister named_register(&{named[1] or named[2]}); {line} }}"
            if not statement.startswith(("}", "else")):
                line = f"ascend_sim::source_line = {number}; {line}"
        lines.append(line)
    arguments = ", ".join(f"arguments[{index}]" for index in range(argument_count))
    lines.append(f"ASCEND_SIM_EXPORT void {ENTRY}(const ascend_sim::Argument* arguments) {{ {entry}({arguments}); }}\n")
    return "\n".join(lines)


def _wrap_accesses(text: str, spaces: dict[str, str]) -> str:
    """Pass every element of UB or GM that `text` reads or assigns through a checking function."""
    pieces = []
    done = 0
    for match in _ACCESS.finditer(text):
        space = match["cast"] or match["vector"] or spaces.get(match["name"])
        if match.start() < done or space is None or text.endswith("&(", 0, match.start()):
            continue
        end = _after_closing_bracket(text, match.end())
        action = "write" if _ASSIGNED.match(text, end) else "read"
        index = _wrap_accesses(text[match.end() : end], spaces)
        pieces += [text[done : match.start()], f"ascend_sim::{action}_{space}({match[0]}{index})"]
        done = end
    return "".join([*pieces, text[done:]])


def _after_closing_bracket(text: str, position: int) -> int:
    depth = 1
    while depth:
        depth += (text[position] in "([") - (text[position] in ")]")
        position += 1
    return position
