"""The CPU's figures that `ops-tilelang bench` does not give. Each benchmark records its ratios as extras."""

from functools import partial

import pytest
import torch

from cann_ops_tilelang.evaluation import benchmark, cases, timing
from cann_ops_tilelang.evaluation.case import tensors
from cann_ops_tilelang.testing import memory_profiles
from cann_ops_tilelang.testing.params import for_case

pytestmark = pytest.mark.benchmark

CPU = torch.device("cpu")
WITH_TOKENS = [
    case
    for case in benchmark.select(cases.operators(), quick=True)
    if {"tokens", "shape"} & case.variant.parameters.keys()
]
HEADLINE = list(filter(benchmark.is_headline, benchmark.select(cases.operators(), quick=False)))


def each_of(selected):
    return pytest.mark.parametrize(("case", "device"), list(map(for_case, selected)), indirect=["device"])


@pytest.fixture
def compare(benchmark_record):
    """Times `calls` in turns, and records the time of `ours` with the extras that `ratios` makes of all times."""

    def compare(name, operation, params, size, calls, ratios):
        seconds = timing.time_in_turns(calls | {"copy": timing.copy_of(size, CPU)}, timing.ROUNDS)
        benchmark_record(
            kernel=name,
            operation=operation,
            params=params,
            time_us=seconds["ours"] * 1e6,
            share_of_copy=seconds["copy"] / seconds["ours"],
            extras={key: round(ratio, 2) for key, ratio in ratios(**seconds).items()},
        )

    return compare


def entry(**arguments):
    """Compiled, this costs what any function of these arguments does: its guards, its wrappers and one allocation."""
    return torch.empty(sum(tensor.dim() for _, tensor in tensors(arguments)))


@each_of([benchmark.with_tokens(case, tokens) for case in WITH_TOKENS for tokens in (1, 16)])
def test_few_tokens(case, device, compare):
    operator, (arguments, size) = case.operator, benchmark.checked_arguments(case, device)
    formula = operator.formula or operator.reference
    torch.compiler.reset()
    compiling = partial(torch.compile, fullgraph=True, dynamic=False)
    functions = {"ours": operator.function, "eager": formula, "compiled": compiling(formula)}
    functions |= {"ours_compiled": compiling(operator.function), "entry": compiling(entry)}

    def ratios(ours, eager, compiled, ours_compiled, entry, copy):
        return {"speedup": eager / ours, "over_compiled": compiled / ours, "in_graph": ours_compiled / (ours + entry)}

    calls = {name: partial(function, **arguments) for name, function in functions.items()}
    compare(operator.name, "few tokens", case.parameters, size, calls, ratios)


@each_of([benchmark.with_tokens(case, 2048) for case in WITH_TOKENS])
def test_ten_times_the_tokens(case, device, compare):
    operator, calls, sizes, peaks = case.operator, {}, [], []
    for name, tokens in (("tenth", 2048), ("ours", 20480)):
        sized = benchmark.with_tokens(case, tokens)
        # The slots of repeated tokens would share their rows.
        arguments = sized.arguments() if operator.family == "moe" else benchmark.repeated_arguments(sized, device)
        sizes.append(benchmark.traffic(operator, arguments))
        calls[name] = partial(operator.function, **arguments)
        measure = memory_profiles.start_measuring("cpu")
        calls[name]()
        peak = measure() * 2**20 + sum(tensor.nbytes for _, tensor in tensors(arguments))
        peaks.append(max(peak, sizes[-1]))  # a small result may land in heap that is resident already

    def ratios(ours, tenth, copy, tenth_copy):
        return {"time": ours / tenth, "memory": peaks[1] / peaks[0], "time_of_copy": copy / tenth_copy}

    calls["tenth_copy"] = timing.copy_of(sizes[0], device)
    compare(operator.name, "ten times the tokens", case.parameters, sizes[1], calls, ratios)


@each_of(benchmark.select(cases.operators(["mhc_gemm_with_sqrsum_forward"]), quick=False, matching="tokens=2048,"))
def test_projection_beside_mm(case, device, compare):
    """`torch.mm` gets its input in fp32 already, and leaves out the sums of squares."""
    arguments, size = benchmark.checked_arguments(case, device)
    x, fn = arguments["x"].flatten(1).float(), arguments["fn"]
    calls = {"ours": partial(case.operator.function, **arguments), "mm": partial(torch.mm, x, fn.T)}
    compare(
        case.operator.name, "beside mm", case.parameters, size, calls, lambda ours, mm, copy: {"speedup": mm / ours}
    )


@each_of(HEADLINE)
def test_avx2_beside_avx512(case, device, use_isa, compare):
    use_isa("avx512")
    arguments, size = benchmark.checked_arguments(case, device)

    def call(instructions):
        use_isa(instructions)
        case.operator.function(**arguments)

    calls = {"ours": partial(call, "avx2"), "wide": partial(call, "avx512")}
    compare(
        case.operator.name, "AVX2", case.parameters, size, calls, lambda ours, wide, copy: {"of_avx512": wide / ours}
    )
