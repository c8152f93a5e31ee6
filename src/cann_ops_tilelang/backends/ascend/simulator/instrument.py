"""Adds the simulator's hooks to generated AscendC. Every line keeps its number, and no computation changes."""

import re

from cann_ops_tilelang.backends.simulator.rewriting import STRING, with_line, wrap_accesses

_FUNCTION = re.compile(r'(__simd_vf__|__simt_vf__|extern "C") .*\{$')
_SPACE = "ubuf|gm|ssbuf|cbuf|ca|cb|cc"
_CUBE_SPACES = ("cbuf", "ca", "cb", "cc")
_POINTER = re.compile(rf"__({_SPACE})__ [\w:]+ ?\* ?(?:__restrict__ )?(\w+)")
_UB_ADDRESS = re.compile(r"(\(__ubuf__ \w+ \*\))(\d+);")
_SS_ADDRESS = re.compile(r"(__ssbuf__ \w+ \*\))0;")
# A register, a local array or another variable that starts without a value.
_DECLARATION = re.compile(r"(?:alignas\(\d+\) )?(?!return )[\w:]+ (\w+)(\[\d+\])?;$")
# The ways in which TileLang starts an access through a pointer, each up to its opening bracket.
_ACCESS = re.compile(
    STRING
    + rf"""
    | \(\((?:volatile\ )?__(?P<cast>{_SPACE})__\ [\w:]+\ ?\*\)\w+\)\[  # ((__ubuf__ float*)name)[
    | \*\(__(?P<vector>{_SPACE})__\ [\w:]+\ ?\*\)\(                    # *(__gm__ float2*)(
    | \*\([\w:]+\*\)\((?P<local>\w+)\ \+                               # *(float2*)(name +
    | \b(?P<name>\w+)\[                                                # name[
    """,
    re.VERBOSE,
)
# A load into a register variable that already exists, or a store straight from a variable.
_NAMED_REGISTER = re.compile(r"(\w+(?:\[\w+\])?) = simd_inst::vlds_|simd_inst::vsts_\w+\((\w+(?:\[\w+\])?), ")


def instrument(source: str) -> str:
    """Return `source` as C++ that reports its lines, and its scalar accesses, and poisons its variables."""

    def hook(access: re.Match[str], action: str) -> str | None:
        if (name := access["local"] or access["name"]) in arrays:
            return f'ascend_sim::in_local_array({name}, "{name}", '
        space = access["cast"] or access["vector"] or (spaces or {}).get(access["name"])
        return "ascend_sim::access_cube(" if space in _CUBE_SPACES else space and f"ascend_sim::{action}_{space}("

    lines = []
    spaces: dict[str, str] | None = None  # of the current function's pointers
    arrays: set[str] = set()  # the current function's local ones
    for number, line in enumerate(source.splitlines(), 1):
        statement = line.strip()
        if function := _FUNCTION.match(line):
            spaces = {name: space for space, name in _POINTER.findall(line)}
            if function[1] == "__simd_vf__":
                line += " ascend_sim::VectorFunction vector_function;"
        elif line == "}":
            spaces, arrays = None, set()
        elif statement.startswith("#pragma"):
            line = ""
        elif spaces is not None and statement:
            spaces.update({name: space for space, name in _POINTER.findall(line)})
            line = _UB_ADDRESS.sub(r"\1(ascend_sim::ub_base() + \2);", statement)
            line = wrap_accesses(_SS_ADDRESS.sub(r"\1ascend_sim::ssbuf_base();", line), _ACCESS, hook)
            if named := _NAMED_REGISTER.match(statement):
                line = f"{{ ascend_sim::NamedRegister named_register(&{named[1] or named[2]}); {line} }}"
            elif declared := _DECLARATION.match(statement):
                line = f"{statement} ascend_sim::poison(&{declared[1]}, sizeof {declared[1]});"
                if declared[2]:
                    arrays.add(declared[1])
            elif statement.startswith("ascend_nd2nz_scatter<"):  # a vector function among TileLang's templates
                line = f"{{ ascend_sim::VectorFunction vector_function; {line} }}"
            line = with_line(line, "ascend_sim::source_line", number)
        lines.append(line)
    return "\n".join(lines)
