"""Measuring a case beside a copy of its bytes and beside PyTorch."""

import dataclasses
import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from cann_ops_tilelang.backends.simulation import simulate
from cann_ops_tilelang.evaluation import checking, compare, peer, timing
from cann_ops_tilelang.evaluation.case import DTYPES, Arguments, Case, NamedMatrix, Operator, map_tensors, tensors

_MODEL_TOKENS = 2048
_SIMULATED_TOKENS = 256
_SIMULATED_PRODUCT_TOKENS = 16  # where the simulator does each multiplication of a matrix product
_REPEATED_TOKENS = 512  # whole blocks, words and padding in every layout
_COUNTS = {
    "ascend": ("gm_read_bytes", "gm_written_bytes", "vector_instructions"),
    "cuda": ("global_read_bytes", "global_written_bytes", "global_accesses"),
}


@dataclass(frozen=True)
class Timing:
    """A case's time and those of its rivals, in seconds."""

    case: Case
    bytes: int
    seconds: float
    copy_seconds: float
    eager_seconds: float
    compiled_seconds: float | None = None
    peer_seconds: float | None = None

    def figures(self) -> dict[str, Any]:
        """Return what is reported. A ratio above 1 is in the operator's favour."""
        return {
            "bytes": self.bytes,
            "microseconds": self.seconds * 1e6,
            "gigabytes_per_second": self.bytes / self.seconds / 1e9,
            "share_of_copy": self.copy_seconds / self.seconds,
            "over_eager": self.eager_seconds / self.seconds,
            "over_compiled": self.compiled_seconds and self.compiled_seconds / self.seconds,
            "over_tile_kernels": self.peer_seconds and self.peer_seconds / self.seconds,
        }


def select(operators: Iterable[Operator], quick: bool, matching: str = "", on_device: bool = False) -> list[Case]:
    """Return the operators' benchmarks whose label holds `matching`, or the first such of each."""
    selected = []
    for operator in operators:
        variants = *operator.benchmarks, *(operator.device_benchmarks if on_device else ())
        own = [case for variant in variants if matching in f"{(case := Case(operator, variant)).label},"]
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


def at_model_size(cases: Sequence[Case], tokens: int) -> list[Case]:
    """Return the cases with this many tokens in each that has a model's size."""
    return [with_tokens(case, tokens) if _tokens(case) >= _MODEL_TOKENS else case for case in cases]


def for_simulator(cases: Sequence[Case], simulator: str) -> list[Case]:
    """Return the cases with few enough tokens to simulate. Real weights keep their shapes."""

    def shortened(case: Case) -> Case:
        is_slow = simulator == "cuda" and case.operator.multiplies
        usual = _SIMULATED_PRODUCT_TOKENS if is_slow else _SIMULATED_TOKENS
        return with_tokens(case, min(_tokens(case), case.operator.simulated_tokens or usual))

    return [case if _has_weights(case) else shortened(case) for case in cases]


def time_case(case: Case, device: torch.device, rounds: int, compiled: bool) -> Timing:
    """Check a case, then time it as users call it, with the allocation of its results.

    With `compiled` the rivals include compiled PyTorch, and on a GPU TileKernels.
    """
    operator = case.operator
    arguments, size = checked_arguments(case, device)
    copies = timing.sets_to_rotate(size, device) - 1
    sets = [
        arguments,
        *(map_tensors(lambda _, tensor: compare.copy_to(tensor, device), arguments) for _ in range(copies)),
    ]
    formula = operator.formula or operator.reference
    functions = {"seconds": operator.function, "eager_seconds": formula}
    if compiled:
        torch.compiler.reset()  # cases share formulas, and each should get a graph for its own shapes
        functions["compiled_seconds"] = torch.compile(formula, fullgraph=True, dynamic=False)
    if compiled and device.type == "cuda" and (twin := _working_twin(case, arguments)):
        functions["peer_seconds"] = twin
    calls = {name: timing.rotating([partial(each, **own) for own in sets]) for name, each in functions.items()}
    calls["copy_seconds"] = timing.rotating([timing.copy_of(size, device) for _ in sets])
    return Timing(case, size, **timing.time_in_turns(calls, rounds, device.type))


def count_case(case: Case, simulator: str) -> dict[str, int]:
    """Check a case in a simulator, and return its bytes and the sums of the simulator's counts."""
    with simulate(simulator):
        arguments, size = checked_arguments(case, torch.device("cpu"))
    with simulate(simulator) as record:
        case.operator.function(**arguments)
    return {"bytes": size} | {
        name: sum(launch.counts[name] for launch in record.launches) for name in _COUNTS[simulator]
    }


def is_headline(case: Case) -> bool:
    """Tell whether a case counts towards the means: a streaming operator at a model's size, or on its weights."""
    return case.operator.streaming and (_tokens(case) >= _MODEL_TOKENS or _has_weights(case))


def geometric_means(timings: Sequence[Timing]) -> dict[str, float]:
    """Return the mean ratios over the headline cases. Each operator weighs the same, however many cases it has."""
    means = {}
    for ratio in ("share_of_copy", "over_eager", "over_compiled", "over_tile_kernels"):
        by_operator: dict[str, list[float]] = {}
        for each in timings:
            if is_headline(each.case) and (figure := each.figures()[ratio]):
                by_operator.setdefault(each.case.operator.name, []).append(figure)
        if by_operator:
            means[ratio] = statistics.geometric_mean(map(statistics.geometric_mean, by_operator.values()))
    return means


def checked_arguments(case: Case, device: torch.device) -> tuple[Arguments, int]:
    """Return a case's arguments on `device`, and its `traffic`."""
    operator = case.operator
    # A GPU runs the same kernel for any token count, and would otherwise spend minutes waiting for the references.
    is_shortened = device.type == "cuda" and is_headline(case) and not _has_weights(case)
    arguments = (with_tokens(case, _SIMULATED_TOKENS) if is_shortened else case).arguments()
    if faults := checking.faults(operator, arguments, device):
        raise checking.WrongResult("\n".join(faults))
    if is_shortened and _tokens(case) % _REPEATED_TOKENS == 0:
        arguments = repeated_arguments(case, device)
    elif device.type != "cpu":
        arguments = map_tensors(
            lambda _, each: compare.copy_to(each, device), case.arguments() if is_shortened else arguments
        )
    return arguments, traffic(operator, arguments)


def traffic(operator: Operator, arguments: Arguments) -> int:
    """Make a call, and return its bytes: inputs plus outputs. An updated tensor is both."""
    outputs = operator.outputs(arguments, operator.function(**arguments)).values()
    inputs = [tensor for name, tensor in tensors(arguments) if not operator.overwrites(name)]
    return sum(tensor.nbytes for tensor in (*inputs, *outputs) if tensor is not None)


def repeated_arguments(case: Case, device: torch.device) -> Arguments:
    """Make the arguments of a few tokens, and repeat them on the device. A reference would take seconds for all."""
    few, fewer = (with_tokens(case, tokens).arguments() for tokens in (_REPEATED_TOKENS, _REPEATED_TOKENS // 2))
    shapes, times = {name: tensor.shape for name, tensor in tensors(fewer)}, _tokens(case) // _REPEATED_TOKENS

    def repeated(name: str, tensor: torch.Tensor) -> torch.Tensor:
        counts = [1 if size == other else times for size, other in zip(tensor.shape, shapes[name], strict=True)]
        tensor = tensor.to(device)
        if name in case.operator.row_indices:
            return torch.cat([tensor + turn * _REPEATED_TOKENS for turn in range(times)], -1)
        return tensor.repeat(counts) if tensor.is_contiguous() else tensor.T.repeat(counts[::-1]).T

    return map_tensors(repeated, few)


def _working_twin(case: Case, arguments: Arguments) -> Callable[..., Any] | None:
    try:
        if twin := peer.twin_of(case.operator):
            twin(**arguments)
    except Exception as error:  # it asserts its limits
        warnings.warn(f"TileKernels does not run {case.id}: {error!r}", stacklevel=2)
        return None
    return twin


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
