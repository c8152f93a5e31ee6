"""What the families' Ascend tests share: simulated runs, lowering, and the comparison with TileKernels 2.1.

comparison = Comparison()
comparison.measure("cast_back", "384x4096", lambda: quant.cast_back(...), lambda tk: tk.quant.cast_back(...))
comparison.conclude(capsys)
"""

import importlib
import inspect
import os
import statistics
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

from cann_ops_tilelang import simulate
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.evaluation import cases, checking

from ...calls import arguments_for
from .tile_kernels_simulation import simulate_tile_kernels

ALL_CORES = 72
MOST_BYTES = 1.05
"""The bound on the ratio of GM bytes, in every row."""
MOST_INSTRUCTIONS = 1.15
"""The bound on the geometric mean of the ratios of vector instructions."""

each_target = pytest.mark.parametrize("target", ["ascend", "pto"])


@contextmanager
def simulate_on(cores):
    """Simulate Ascend with this many vector cores, and yield the record."""
    with mock.patch.dict(os.environ, OPS_TILELANG_NUM_VECTOR_CORES=str(cores)), simulate("ascend") as record:
        yield record


def run(name, arguments, cores=ALL_CORES):
    """Return an operator's results and its one launch."""
    with simulate_on(cores) as record:
        results = cases.OPERATORS[name].function(**arguments)
    (launch,) = record.launches
    return results, launch


def assert_matches_reference(name, cores, **parameters):
    with simulate_on(cores) as record:
        faults = checking.faults(cases.OPERATORS[name], arguments_for(name, **parameters), torch.device("cpu"))
    assert faults == [], faults
    assert record.launches


def assert_lowers_within_ub(target, module, function, *parameters):
    """Lower a kernel whose module is named from inside the package, and return it."""
    lowered = getattr(importlib.import_module(f"cann_ops_tilelang.{module}"), function)(*parameters).lower(target)
    assert lowered.entry in lowered.source
    assert 0 < lowered.ub_bytes <= ascend.UB_BYTES
    return lowered


@dataclass(frozen=True)
class Cost:
    """The totals of a record's launches."""

    gm_bytes: int
    instructions: int
    simt_threads: int

    @classmethod
    def of(cls, record):
        assert record.launches

        def total(*keys):
            return sum(launch.counts[key] for launch in record.launches for key in keys)

        return cls(total("gm_read_bytes", "gm_written_bytes"), total("vector_instructions"), total("simt_threads"))


@dataclass(frozen=True)
class Row:
    operator: str
    case: str
    cores: int
    ours: Cost
    theirs: Cost

    @property
    def byte_ratio(self):
        return self.ours.gm_bytes / self.theirs.gm_bytes

    @property
    def instruction_ratio(self):
        """`None` where a side only copies, or works on SIMT threads, whose instructions are not counted."""
        if any(cost.simt_threads or not cost.instructions for cost in (self.ours, self.theirs)):
            return None
        return self.ours.instructions / self.theirs.instructions

    def __str__(self):
        ratio = "none" if self.instruction_ratio is None else f"{self.instruction_ratio:.3f}"
        return (
            f"| `{self.operator}` | {self.case} | {self.cores} "
            f"| {self.ours.gm_bytes:,} | {self.theirs.gm_bytes:,} | {self.byte_ratio:.3f} "
            f"| {self.ours.instructions:,} | {self.theirs.instructions:,} | {ratio} |"
        )


class Comparison:
    """A table of our costs beside those of TileKernels. It skips the test if that is not installed.

    With `ignore_their_simt`, what TileKernels does on SIMT threads counts as free, so that there is a ratio. Without
    `bounds_instructions`, their ratio is only printed.
    """

    def __init__(self, ignore_their_simt=False, bounds_instructions=True):
        self._ignore_their_simt, self._bounds_instructions = ignore_their_simt, bounds_instructions
        self._peer = pytest.importorskip("tile_kernels", reason="the comparison needs TileKernels 2.1 (tile_kernels)")
        self._rows = []

    def measure(self, operator, case, ours, theirs, cores=ALL_CORES):
        """Add the row of `ours()` and `theirs(tile_kernels)`, and return the results of both."""
        with simulate_on(cores) as our_record:
            our_results = ours()
        with simulate_tile_kernels(cores) as their_record:
            their_results = theirs(self._peer)
        their_cost = Cost.of(their_record)
        if self._ignore_their_simt:
            their_cost = replace(their_cost, simt_threads=0)
        self._rows.append(Row(operator, case, cores, Cost.of(our_record), their_cost))
        return our_results, their_results

    def measure_case(self, name, peer_name, case, cores, **parameters):
        """Add a row for an operator of the case list whose peer, such as `mhc.expand_to_mhc_fwd`, has its arguments."""
        ours = cases.OPERATORS[name].function
        arguments = inspect.signature(ours).bind(**arguments_for(name, **parameters)).args
        family, function = peer_name.split(".")
        theirs = getattr(getattr(self._peer, family), function)
        self.measure(name, case, lambda: ours(*arguments), lambda _: theirs(*arguments), cores)

    def conclude(self, capsys):
        """Print the table in Markdown, and assert both bounds."""
        ratios = [row.instruction_ratio for row in self._rows if row.instruction_ratio]
        mean = statistics.geometric_mean(ratios) if ratios else None
        with capsys.disabled():
            print("\n| Operator | Case | Cores | GM bytes | TileKernels | Ratio | Instructions | TileKernels | Ratio |")
            print("|---" * 9 + "|", *self._rows, sep="\n")
            if mean is not None:
                print(f"Geometric mean of the instruction ratios: {mean:.3f}")
        heavy = [str(row) for row in self._rows if row.byte_ratio > MOST_BYTES]
        assert not heavy, f"more than {MOST_BYTES} times the bytes: {heavy}"
        if self._bounds_instructions:
            assert mean is None or mean <= MOST_INSTRUCTIONS, f"{mean:.3f} times the instructions"
