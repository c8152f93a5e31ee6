"""Every case of the list against its reference, on every back end."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import cann_ops_tilelang
from cann_ops_tilelang import config
from cann_ops_tilelang.evaluation import benchmark, cases, checking, compare, targets
from cann_ops_tilelang.evaluation.case import Case, map_tensors
from cann_ops_tilelang.testing.params import for_case, for_operator, is_like_a_smoke_test

CPU = torch.device("cpu")
OTHER_ISAS = "avx2", "portable"
CHECKS = cases.checks()
OPERATORS = cases.operators()
BENCHMARKS = benchmark.select(OPERATORS, quick=False)
each_operator = pytest.mark.parametrize("operator", list(map(for_operator, OPERATORS)))


def on_the_cpu():
    for case in CHECKS:
        yield for_case(case, level=0 if is_like_a_smoke_test(case) else 1, isa=None)
        if not case.variant.is_smoke_test:
            yield from (for_case(case, level=2 if case.variant.portable else 1, isa=name) for name in OTHER_ISAS)


def on_ascend():
    """The cases take the core counts in turn."""
    for index, case in enumerate(CHECKS):
        level = 0 if case.variant.is_smoke_test else 1
        for position, cores in enumerate(["all", 16, 1]):
            is_its_turn = index % 3 == position
            yield for_case(case, "ascend-sim", level=level if is_its_turn else 2, cores=cores)
            yield for_case(case, "ascend", level=0 if is_its_turn else 2, cores=cores)
        for backend in ("ascend-sim", "ascend"):
            yield for_case(case, backend, level=level + 1, cores="fewer")


def on_cuda():
    for case in CHECKS:
        yield for_case(case, "cuda-sim", level=0 if case.variant.is_smoke_test else 1)
        yield for_case(case, "cuda", level=0 if case.variant.portable else 1)


def with_tokens(operator, tokens):
    """Return the operator's first benchmark, at another token count."""
    return benchmark.with_tokens(Case(operator, operator.benchmarks[0]), tokens)


def run(operator, arguments):
    own = map_tensors(lambda _, tensor: tensor.clone(), arguments)
    return operator.outputs(own, operator.function(**own))


def test_every_public_operator_is_in_the_list():
    helpers = {"checkpoint", "config", "nn", "release_memory", "simulate", "simulate_kernel", "transform"}
    helpers |= {"unpack_from_e2m1fn_x2", "nvfp4_importance", "nvfp4_tensor_scale", "QuantTensor"}
    helpers |= cases.families()
    assert set(cann_ops_tilelang.__all__) - helpers == set(cases.OPERATORS)
    assert len({case.id for case in CHECKS}) == len(CHECKS)


@pytest.mark.parametrize(("case", "device", "isa"), list(on_the_cpu()), indirect=["device"])
def test_cpu(case, device, isa, use_isa, seed):
    if isa:
        use_isa(isa)
    assert checking.case_faults(case, device, seed) == []


@pytest.mark.parametrize(
    ("case", "device", "isa"),
    [for_case(case, level=1, isa=name) for case in CHECKS if case.variant.is_smoke_test for name in OTHER_ISAS],
    indirect=["device"],
)
def test_smoke_on_other_instruction_sets(case, device, isa, use_isa, seed):
    use_isa(isa)
    assert checking.case_faults(case, device, seed) == []


@pytest.mark.parametrize(("case", "device", "cores"), list(on_ascend()), indirect=["device"])
def test_ascend(case, device, cores, monkeypatch, seed):
    available = config.get_num_vector_cores()
    count = {"all": available, "fewer": available - 2 * 19}.get(cores, cores)
    monkeypatch.setenv("OPS_TILELANG_NUM_VECTOR_CORES", str(max(count, case.parameters.get("partials", 1))))
    assert checking.case_faults(case, device, seed) == []


@pytest.mark.parametrize(("case", "device"), list(on_cuda()), indirect=["device"])
def test_cuda(case, device, seed):
    assert checking.case_faults(case, device, seed) == []


LARGE_AT_LEVEL_0 = ("engram_gate_bwd", "mhc_post_forward", "per_token_cast", "cast_back")


@pytest.mark.parametrize("operator", [for_operator(each, int(each.name not in LARGE_AT_LEVEL_0)) for each in OPERATORS])
def test_large_results_match(operator, seed):
    """These pass the sizes at which results are pooled and streamed, and work is shared between threads."""
    case = with_tokens(operator, 2049 if operator.tolerance is None else 300)
    assert checking.faults(operator, case.arguments(seed), CPU) == []


@each_operator
def test_the_thread_count_changes_no_token(operator, assert_same):
    arguments = with_tokens(operator, 131).arguments()
    outputs = {}
    for threads in (1, 3):
        torch.set_num_threads(threads)
        outputs[threads] = run(operator, arguments)
        assert_same(run(operator, arguments).values(), outputs[threads].values())
    for name, output in outputs[1].items():
        assert output.shape == outputs[3][name].shape
        if name not in operator.partials:
            assert_same(outputs[3][name], output)


@each_operator
def test_nothing_large_is_allocated_but_the_results(operator):
    arguments = with_tokens(operator, 512).arguments()
    config.set_cpu_pool_limit(0)  # so that the profiler sees every allocation
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        outputs = operator.outputs(arguments, operator.function(**arguments))
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in trace.events())
    results = sum(each.nbytes for name, each in outputs.items() if name.partition(".")[0] in operator.results)
    scratch = torch.get_num_threads() * 4 * 4096 * 4 + 64  # one weight gradient for each thread
    scratch += operator.scratch(arguments) if operator.scratch else 0
    assert results <= allocated <= results + scratch


@pytest.mark.parametrize(("case", "device"), list(map(for_case, BENCHMARKS)), indirect=["device"])
def test_the_rival_in_benchmarks_computes_the_same(case, device):
    operator, arguments = case.operator, benchmark.with_tokens(case, 33).arguments()
    expected = checking.expected_outputs(operator, arguments)
    actual = operator.outputs(arguments, (operator.formula or operator.reference)(**arguments))
    for name in expected:
        assert compare.judge(operator, arguments, name, actual[name], expected[name]) == ""


@pytest.mark.parametrize(("case", "device"), list(map(for_case, BENCHMARKS)), indirect=["device"])
def test_the_rival_in_benchmarks_stays_on_the_device_of_its_inputs(case, device):
    operator = case.operator
    arguments = map_tensors(lambda _, tensor: tensor.to("meta"), benchmark.with_tokens(case, 2).arguments())
    outputs = operator.outputs(arguments, (operator.formula or operator.reference)(**arguments))
    assert all(output.is_meta for output in outputs.values())


def measured():
    for on in targets.TARGETS:
        for case in BENCHMARKS:
            if on != "cpu" and not (case.variant.portable and targets.backend_of(on) in case.operator.backends):
                continue
            own = for_case(case, on)
            is_first = case.variant is case.operator.benchmarks[0]
            yield own if is_first else pytest.param(*own.values, id=own.id, marks=[*own.marks, pytest.mark.further])


@pytest.mark.benchmark
@pytest.mark.parametrize(("case", "device"), list(measured()), indirect=["device"])
def test_speed(case, device, benchmark_case):
    benchmark_case(case, device)
