"""Every case of the list against its reference, on every back end."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import cann_ops_tilelang
from cann_ops_tilelang import config
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.evaluation import benchmark, cases, checking, compare, targets
from cann_ops_tilelang.evaluation.case import Case, map_tensors

CPU = torch.device("cpu")
CHECKS = cases.checks()
OPERATORS = cases.operators()
each_case = pytest.mark.parametrize("case", CHECKS, ids=lambda case: case.id)
each_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)


def with_tokens(operator, tokens):
    """Return the operator's first benchmark, at another token count."""
    return benchmark.with_tokens(Case(operator, operator.benchmarks[0]), tokens)


def run(operator, arguments):
    own = map_tensors(lambda _, tensor: tensor.clone(), arguments)
    return operator.outputs(own, operator.function(**own))


def test_every_public_operator_is_in_the_list():
    helpers = {"config", "release_memory", "simulate", "simulate_kernel", "unpack_from_e2m1fn_x2", "QuantTensor"}
    assert set(cann_ops_tilelang.__all__) - helpers == set(cases.OPERATORS)
    assert len({case.id for case in CHECKS}) == len(CHECKS)


@each_case
def test_cpu(case):
    assert checking.case_faults(case, CPU) == []


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=case.id, marks=[pytest.mark.sweep] * case.variant.portable) for case in CHECKS],
)
def test_other_instruction_sets(case, each_isa):
    """By default the ragged cases run, which have both whole and partial vectors."""
    assert isa.current().name == each_isa
    assert checking.case_faults(case, CPU, seed=1) == []


@each_case
@pytest.mark.parametrize("target", ["ascend-sim", pytest.param("ascend", marks=pytest.mark.npu)])
def test_ascend(case, target, monkeypatch):
    with targets.running_on(target) as device:
        counts = [1, 16, config.get_num_vector_cores()]
        cores = counts[list(case.operator.checks).index(case.variant) % 3]
        monkeypatch.setenv("OPS_TILELANG_NUM_VECTOR_CORES", str(max(cores, case.variant.parameters.get("partials", 1))))
        try:
            assert checking.case_faults(case, device) == []
        except NotImplementedError as refusal:
            if case.variant.portable:
                raise
            pytest.skip(f"beyond Ascend's limits: {refusal}")


@each_operator
def test_large_results_match(operator):
    """These pass the sizes at which results are pooled and streamed, and work is shared between threads."""
    assert checking.case_faults(with_tokens(operator, 2049 if operator.tolerance is None else 300), CPU) == []


@each_operator
def test_a_repeated_small_call_follows_its_own_tensors(operator):
    case = with_tokens(operator, 3)
    for seed in range(3):
        arguments = case.arguments(seed)
        actual = run(operator, arguments)
        for name, expected in checking.expected_outputs(operator, arguments).items():
            assert compare.judge(operator, arguments, name, actual[name], expected) == ""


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
    results = sum(outputs[name].nbytes for name in operator.results)
    scratch = torch.get_num_threads() * 4 * 4096 * 4 + 64  # one weight gradient for each thread
    assert results <= allocated <= results + scratch


@pytest.mark.parametrize("case", benchmark.select(OPERATORS, quick=False), ids=lambda case: case.id)
def test_the_rival_in_benchmarks_computes_the_same(case):
    operator, arguments = case.operator, benchmark.with_tokens(case, 130).arguments()
    expected = checking.expected_outputs(operator, arguments)
    actual = operator.outputs(arguments, (operator.formula or operator.reference)(**arguments))
    assert [compare.judge(operator, arguments, name, actual[name], expected[name]) for name in expected] == [""] * len(
        expected
    )
