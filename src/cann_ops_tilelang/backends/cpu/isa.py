"""The instruction sets that CPU kernels are built for."""

import functools
import os
from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True, eq=False)
class InstructionSet:
    """One build target. `lanes` is the length of the dialect's vector, which is two registers of fp32."""

    name: str
    lanes: int
    flags: tuple[str, ...]


_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
AVX512 = InstructionSet("avx512", 32, (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"))
AVX2 = InstructionSet("avx2", 16, _AVX2_FLAGS)
PORTABLE = InstructionSet("portable", 8, ())
_ALL = (AVX512, AVX2, PORTABLE)

Unit = Literal["fp32", "pairs", "matrix"]
"""What multiplies matrices: the fp32 vector unit, AVX-512's products of bf16 pairs, or AMX."""


def supported() -> tuple[InstructionSet, ...]:
    """Return the instruction sets that this processor runs, fastest first."""
    return {"AVX512": _ALL, "AVX2": _ALL[1:]}.get(torch.backends.cpu.get_cpu_capability(), _ALL[2:])


def current() -> InstructionSet:
    """Return the instruction set that `OPS_TILELANG_CPU_ISA` names, else the fastest."""
    return _named(os.environ.get("OPS_TILELANG_CPU_ISA", ""))


@functools.cache
def _named(name: str) -> InstructionSet:
    for candidate in supported():
        if name.strip().lower() in ("", candidate.name):
            return candidate
    choices = ", ".join(candidate.name for candidate in supported())
    raise ValueError(f"OPS_TILELANG_CPU_ISA must be one that this processor runs ({choices}), got {name!r}")


def bfloat_unit() -> Unit:
    """Return the fastest unit for products of bf16."""
    return _best_unit() if current() is AVX512 else "fp32"


@functools.cache
def _best_unit() -> Unit:
    if torch.cpu._init_amx():  # a process must ask the system for it
        return "matrix"
    return "pairs" if torch.cpu._is_avx512_bf16_supported() else "fp32"


@functools.cache
def multiplies_subnormals_quickly() -> bool:
    """Tell whether a subnormal factor costs a few cycles, as at AMD, and not over a hundred, as at Intel."""
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # only AMD's designs have it
