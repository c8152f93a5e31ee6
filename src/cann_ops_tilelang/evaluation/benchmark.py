"""Measuring a case beside a copy of its bytes and beside PyTorch."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from cann_ops_tilelang.backends.simulation import simulate
from cann_ops_tilelang.evaluation import checking
from cann_ops_tilelang.evaluation.case import DTYPES, Arguments, Case, NamedMatrix, Operator, map_tensors, tensors
from cann_ops_tilelang.evaluation.timing import copy_of, time_in_turns

_MODEL_TOKENS = 2048
_SIMULATED_TOKENS = 256
_COUNTS = ("gm_read_bytes", "gm_written_bytes", "vector_instructions")


@dataclass(frozen=True)
class Timing:
    """A case's time and those of its rivals, in seconds."""

    case: Case
    bytes: int
    seconds: float
    copy_seconds: float
    eager_seconds: float
    compiled_seconds: float | None = None

    def figures(self) -> dict[str, Any]:
        """Return what is reported. A ratio above 1 is in the operator's favour."""
        return {
            "bytes": self.bytes,
            "microseconds": self.seconds * 1e6,
            "gigabytes_per_second": self.bytes / self.seconds / 1e9,
            "share_of_copy": self.copy_seconds / self.seconds,
            "over_eager": self.eager_seconds / self.seconds,
            "over_compiled": self.compiled_seconds and self.compiled_seconds / self.seconds,
        }


def select(operators: Iterable[Operator], quick: bool, matching: str = "") -> list[Case]:
    """Return the operators' benchmarks whose label holds `matching`, or the first such of each."""
    selected = []
    for operator in operators:
        own = [case for variant in operator.benchmarks if matching in f"{(case := Case(operator, variant)).label},"]
        selected += own[:1] if quick else own
    return selected


def on_weights(cases: Sequence[Case], path: Path) -> list[Case]:
    """Return the casts among `cases`, each on the first matrix of each shape and dtype in a safetensors file."""
    casts = [case for case in cases if "shape" in case.variant.parameters and _tokens(case) >= _MODEL_TOKENS]
    if not casts:
        raise ValueError("real weights are for the casts, and none is selected")
    matrices = list(_matrices(path))
    if not matrices:
        raise ValueError(f"{path} holds no bf16, fp16 or fp32 matrix with an even number of columns")
    names = {dtype: name for name, dtype in DTYPES.items()}
    return [
        _changed(case, shape=tuple(matrix.tensor.shape), dtype=names[matrix.tensor.dtype], fill=matrix)
        for case in casts
        for matrix in matrices
    ]


def with_tokens(case: Case, tokens: int) -> Case:
    """Return a benchmark at another token count, if it has one."""
    parameters = case.variant.parameters
    if "shape" in parameters:
        return _changed(case, shape=(tokens, *parameters["shape"][1:]))
    return _changed(case, tokens=tokens) if "tokens" in parameters else case


def for_simulator(cases: Sequence[Case]) -> list[Case]:
    """Return the cases with few enough tokens to simulate. Real weights keep their shapes."""
    return [case if _has_weights(case) else with_tokens(case, min(_tokens(case), _SIMULATED_TOKENS)) for case in cases]


def time_case(case: Case, device: torch.device, rounds: int, compiled: bool) -> Timing:
    """Check a case, then time it as users call it, with the allocation of its results."""
    operator = case.operator
    arguments, size = _checked_arguments(case, device)
    formula = operator.formula or operator.reference
    calls: dict[str, Callable[[], object]] = {
        "seconds": partial(operator.function, **arguments),
        "copy_seconds": copy_of(size, device),
        "eager_seconds": partial(formula, **arguments),
    }
    if compiled:
        torch.compiler.reset()  # cases share formulas, and each should get a graph for its own shapes
        calls["compiled_seconds"] = partial(torch.compile(formula, fullgraph=True, dynamic=False), **arguments)
    return Timing(case, size, **time_in_turns(calls, rounds, torch.get_device_module(device).synchronize))


def count_case(case: Case, simulator: str) -> dict[str, int]:
    """Check a case in a simulator, and return its bytes and the sums of the simulator's counts."""
    with simulate(simulator):
        arguments, size = _checked_arguments(case, torch.device("cpu"))
    with simulate(simulator) as record:
        case.operator.function(**arguments)
    return {"bytes": size} | {name: sum(launch.counts[name] for launch in record.launches) for name in _COUNTS}


def is_headline(case: Case) -> bool:
    """Tell whether a case counts towards the means: a streaming operator at a model's size, or on its weights."""
    return case.operator.streaming and (_tokens(case) >= _MODEL_TOKENS or _has_weights(case))


def geometric_means(timings: Sequence[Timing]) -> dict[str, float]:
    """Return the mean ratios over the headline cases. Each operator weighs the same, however many cases it has."""
    by_operator: dict[str, list[Timing]] = {}
    for timing in timings:
        if is_headline(timing.case):
            by_operator.setdefault(timing.case.operator.name, []).append(timing)
    means = {}
    for ratio in ("share_of_copy", "over_eager", "over_compiled"):
        groups = [[timing.figures()[ratio] for timing in group] for group in by_operator.values()]
        if groups and all(None not in group for group in groups):
            means[ratio] = statistics.geometric_mean(map(statistics.geometric_mean, groups))
    return means


def _checked_arguments(case: Case, device: torch.device) -> tuple[Arguments, int]:
    """Return a case's arguments on `device`, and its bytes: inputs plus outputs. An updated tensor is both."""
    operator, arguments = case.operator, case.arguments()
    if faults := checking.faults(operator, arguments, device):
        raise checking.WrongResult("\n".join(faults))
    arguments = map_tensors(lambda _, tensor: tensor.to(device), arguments)
    outputs = operator.outputs(arguments, operator.function(**arguments)).values()
    inputs = [tensor for name, tensor in tensors(arguments) if not operator.overwrites(name)]
    return arguments, sum(tensor.nbytes for tensor in (*inputs, *outputs) if tensor is not None)


def _matrices(path: Path) -> Iterator[NamedMatrix]:
    seen = set()
    try:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                header = file.get_slice(name)
                shape, dtype = tuple(header.get_shape()), header.get_dtype()
                is_matrix = len(shape) == 2 and math.prod(shape) > 0 and shape[1] % 2 == 0
                if is_matrix and dtype in ("BF16", "F16", "F32") and (shape, dtype) not in seen:
                    seen.add((shape, dtype))
                    yield NamedMatrix(name, file.get_tensor(name))
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from error


def _has_weights(case: Case) -> bool:
    return isinstance(case.variant.parameters.get("fill"), NamedMatrix)


def _tokens(case: Case) -> int:
    parameters = case.variant.parameters
    return parameters["shape"][0] if "shape" in parameters else parameters.get("tokens", 0)


def _changed(case: Case, **parameters: object) -> Case:
    return Case(case.operator, dataclasses.replace(case.variant, parameters={**case.variant.parameters, **parameters}))
