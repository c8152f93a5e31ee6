"""Adds the simulator's hooks to generated CUDA. Every line keeps its number, and no computation changes."""

import re

from cann_ops_tilelang.backends.simulator.rewriting import STRING, with_line, wrap_accesses

_KERNEL = re.compile(r'extern "C" __global__ .*\{$')
_POINTER = re.compile(r"\w+ ?\* ?(?:__restrict__ )?(\w+)(?:[,)]| =)")
_ARRAY = re.compile(r"(extern )?(__shared__ )?(?:__align__\(\d+\) |alignas\(\d+\) )?((?:signed )?\w+) (\w+)\[(\d*)\];")
# The ways in which TileLang starts an access to a named pointer or array, each up to its opening bracket.
_ACCESS = re.compile(
    STRING
    + r"""
    | \(\([\w ]+\*\)(\w+)\)\[                               # ((float*)name)[
    | \*\([\w ]+\*\)\((?=(?:\(\([\w ]+\*\))?(\w+)\)?\ \+)    # *(float4*)(name + and *(float4*)(((float*)name) +
    | (?<![.\w])(\w+)\[                                     # name[
    """,
    re.VERBOSE,
)


def instrument(source: str) -> str:
    """Return `source` as C++ that reports its lines and its accesses."""
    names: set[str] = set()

    def hook(access: re.Match[str], action: str) -> str | None:
        name = access[access.lastindex or 0]
        return f'cuda_sim::{action}("{name}", {name}, ' if name in names else None

    lines = []
    is_inside = False
    for number, line in enumerate(source.splitlines(), 1):
        statement = line.strip()
        if _KERNEL.match(line):
            is_inside = True
            names.update(_POINTER.findall(line))
        elif line == "}":
            is_inside = False
        elif statement.startswith(("#include <tl_templates/", "#include <math_constants.h>", "#pragma")):
            line = ""
        elif is_inside and (array := _ARRAY.fullmatch(statement)):
            is_dynamic, is_shared, element, name, length = array.groups()
            names.add(name)
            if is_shared:
                memory = "dynamic_shared()" if is_dynamic else f"static_shared({number}, {length} * sizeof({element}))"
                line = f"{element}* {name} = ({element}*)cuda_sim::{memory};"
            else:
                line += f" cuda_sim::poison({name});"
        elif is_inside and statement:
            if pointer := _POINTER.match(statement):
                names.add(pointer[1])
            line = with_line(wrap_accesses(statement, _ACCESS, hook), "cuda_sim::source_line", number)
        lines.append(line)
    return "\n".join(['#include "cuda_sim/cuda.h"', "#line 1", *lines])
