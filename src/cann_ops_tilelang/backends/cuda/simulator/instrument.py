"""Adds the simulator's hooks to generated CUDA. Every line keeps its number, and computes what it would on a GPU."""

import re
from collections.abc import Mapping

from cann_ops_tilelang.backends.simulator.rewriting import STRING, with_line, wrap_accesses

# Each header beyond cuda.h, and what shows that a source needs it. Parsing all would slow every build.
_HEADERS = {
    "accesses.h": r"DP4A|__ldg|tl::(load_|store_|prefetch|Any|All\b)",
    "atomics.h": r"Atomic",
    "copies.h": r"cp_async",
    "halves.h": r"\b(__)?h(?!alf)\w+\(|numeric_limits|2_nan",
    "intrinsics.h": r"__(\w+f|\w+_r[dnuz]|popc|ffs|fns|clz)(ll)?[(<]|\brsqrt\(|tl::(fast_|Round|abs2|clamp_|pow_)",
    "mbarriers.h": r"\bBarrier\b|tl::fence_",
    "places.h": r"tl::(get_|tl_shuffle|warpgroup_reg|raster)|\bcuda[A-Z]|this_grid",
    "printing.h": r"print",
    "reductions.h": r"tl::(AllReduce|warp_reduce|Cum)",
    "small_types.h": r"fp4|fp8_e8|int4(_packed|x2)|__tl_cvt_(fp8x?2?_to_(half|bfloat)|half|bfloat16_|e\dm\d)",
    "tensor_cores.h": r"tl::(mma_|ptx_)",
    "tma.h": r"CUtensorMap|tl::tma_",
    "votes.h": r"__(ballot|any|all|match_\w+|reduce_\w+)_sync|__syncthreads_",
    "warpgroups.h": r"wgmma|tl::warpgroup_(?!reg)",
}
_REPLACED_LINES = re.compile(r"#pragma|#include <(tl_templates/|math_constants|cuda|cooperative_groups|curand)")

_KERNEL = re.compile(r'extern "C" __global__ .*\{$')
_POINTER = re.compile(r"(\w+) ?\* ?(?:__restrict__ )?(\w+)(?:[,)]| =)")
_ARRAY = re.compile(
    r"(extern )?(__shared__ )?(?:(?:__align__|alignas)\((\d+)\) )?((?:signed |unsigned )?\w+) (\w+)\[(\d*)\];"
)
# The ways in which TileLang starts an access to a named pointer or array, each up to its opening bracket.
_ELEMENT = r"""
    \(\((?P<type>[\w ]+)\*\)(?P<cast>\w+)\)\[     # ((float*)name)[
    | (?<![.\w])(?P<name>\w+)\[                   # name[
"""
_VECTOR = r"""
    \*\([\w ]+\*\)\((?=(?:\(\((?P<vector_type>[\w ]+)\*\))?(?P<vector>\w+)\)?\ \+)
    # *(float4*)(name + and *(float4*)(((float*)name) +
"""
_ACCESS = re.compile(f"{STRING} | {_VECTOR} | {_ELEMENT}", re.VERBOSE)
_ADDRESS = re.compile(rf"{STRING} | (?<=\()(?=&\((?:{_VECTOR} | {_ELEMENT}))", re.VERBOSE)
_REGISTERS = re.compile(r"(?<=\()(?=(\w+) \+ )")  # an operand of a product
# A cast to an integer, of anything that may be a float.
_TO_INTEGER = re.compile(
    rf"{STRING}|(?<!\w)\((u?(?:int(?:64_t)?|short|char)|signed char)\)(?![-\d]|(?:\(\(int\))?(?:thread|block)Idx)"
)


class _Kernel:
    """Knows the names that one kernel has declared so far."""

    def __init__(self, signature: str, shared_buffers: Mapping[str, int]) -> None:
        self._shared_buffers = shared_buffers
        self._bytes: dict[str, int] = {}
        self._pointers = {name: element for element, name in _POINTER.findall(signature)}
        self._arrays: set[str] = set()

    def rewrite(self, statement: str, number: int) -> str:
        if array := _ARRAY.fullmatch(statement):
            is_dynamic, is_shared, alignment, element, name, length = array.groups()
            if not is_shared:
                self._arrays.add(name)
                return f"{statement} cuda_sim::poison({name});"
            self._pointers[name] = element
            static = f"static_shared({number}, {length} * sizeof({element}), {max(int(alignment or 0), 16)})"
            return f"{element}* {name} = ({element}*)cuda_sim::{'dynamic_shared()' if is_dynamic else static};"
        if pointer := _POINTER.match(statement.removeprefix("const ").removeprefix("signed ")):
            self._pointers[pointer[2]] = pointer[1]
            if "buf_dyn_shmem" in statement:
                # The generator numbers a name that is taken.
                names = pointer[2], re.sub(r"_\d+$", "", pointer[2])
                self._bytes[pointer[2]] = max(self._shared_buffers.get(name, 0) for name in names)
        checked = _ADDRESS.sub(self._name_address, wrap_accesses(statement, _ACCESS, self._hook))
        if "mma_" in statement:
            checked = _REGISTERS.sub(self._name_registers, checked)
        return with_line(_TO_INTEGER.sub(_saturating, checked), "cuda_sim::source_line", number)

    def _hook(self, access: re.Match[str], action: str) -> str | None:
        if (name := _name_in(access)) in self._arrays:
            return f'cuda_sim::own(cuda_sim::Access::k{action.title()}, "{name}", {name}, '
        buffer = self._buffer(access)
        return buffer and f"cuda_sim::{action}({buffer}, "

    def _name_address(self, address: re.Match[str]) -> str:
        buffer = self._buffer(address)
        return f"cuda_sim::Buffer{buffer} << " if buffer else address[0]

    def _name_registers(self, operand: re.Match[str]) -> str:
        name = operand[1]
        return f'cuda_sim::Buffer{{"{name}", {name}, sizeof *{name}}} << ' if name in self._arrays else ""

    def _buffer(self, access: re.Match[str]) -> str | None:
        name, element = _name_in(access), access["type"] or access["vector_type"]
        if name not in self._pointers:
            return None
        size = f"sizeof({element})" if element else "1" if self._pointers[name] == "void" else f"sizeof *{name}"
        return f'{{"{name}", {name}, {size}, {self._bytes.get(name, 0)}}}'


def _saturating(cast: re.Match[str]) -> str:
    return f"{cast[0]}(cuda_sim::Integer<{cast[1]}>)" if cast[1] else cast[0]


def _name_in(access: re.Match[str]) -> str:
    return access["name"] or access["cast"] or access["vector"]


def instrument(source: str, shared_buffers: Mapping[str, int]) -> str:
    """Return `source` as C++ that reports its lines and its accesses. `shared_buffers` gives bytes by name."""
    lines = []
    kernel = None
    for number, line in enumerate(source.splitlines(), 1):
        statement = line.strip()
        if _KERNEL.match(line):
            kernel = _Kernel(line, shared_buffers)
        elif line == "}":
            kernel = None
        elif _REPLACED_LINES.match(statement):
            line = ""
        elif kernel and statement and not statement.startswith("#"):
            line = kernel.rewrite(statement, number)
        lines.append(line)
    code = "\n".join(line for line in source.splitlines() if not line.startswith("#"))
    headers = ["cuda.h", *(header for header, sign in _HEADERS.items() if re.search(sign, code))]
    return "\n".join([*(f'#include "cuda_sim/{header}"' for header in headers), "#line 1", *lines])
