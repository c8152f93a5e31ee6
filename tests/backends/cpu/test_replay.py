"""A repeated call on the CPU does all that the first one did."""

import pytest
import torch

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import replay
from cann_ops_tilelang.engram.cpu.engram_fused_weight import fused_weight
from cann_ops_tilelang.evaluation import benchmark, cases, checking
from cann_ops_tilelang.evaluation.case import Case
from cann_ops_tilelang.testing.params import for_operator

SHAPE = 2, 16


def multiply(a, b, product=None):
    product = cpu.empty(a.shape, torch.float32) if product is None else product
    fused_weight(torch.float32)(len(a), 0, a, b, product)
    return product


def require_positive(a):
    if a.min() <= 0:
        raise ValueError("a must be positive")


def checked(a, b):
    cpu.check_values(require_positive, a)
    return multiply(a, b)


def cleared_in_part(a, b):
    product = multiply(a, b)
    product[0].zero_()
    return product


def assigned_to(a, b):
    product = multiply(a, b)
    product[0, 0] = 7
    return product


REPLAYED = {
    "one launch": (multiply, lambda a, b: a * b),
    "a scratch tensor": (lambda a, b: multiply(multiply(a, b), b), lambda a, b: a * b * b),
    "views": (lambda a, b: multiply(a.view(1, -1), b.reshape(1, -1)).view(SHAPE).T, lambda a, b: (a * b).T),
    "a check of values": (checked, lambda a, b: a * b),
}
NOT_REPLAYED = {
    "zero_": (cleared_in_part, lambda a, b: a * b * torch.tensor([[0.0], [1.0]])),
    "an assignment": (assigned_to, lambda a, b: (a * b).index_put((torch.tensor(0),) * 2, torch.tensor(7.0))),
    "a branch": (lambda a, b: multiply(a, a if a[0, 0] > 2 else b), lambda a, b: a * (a if a[0, 0] > 2 else b)),
    "tolist": (lambda a, b: multiply(a, a if a.tolist()[0][0] > 2 else b), lambda a, b: a * (a if a[0, 0] > 2 else b)),
    "numpy": (lambda a, b: multiply(a, a if a.numpy()[0, 0] > 2 else b), lambda a, b: a * (a if a[0, 0] > 2 else b)),
    "a copy": (lambda a, b: multiply(a.T.contiguous(), b.T.contiguous()), lambda a, b: (a * b).T.contiguous()),
    "a copy in the launch": (lambda a, b: multiply(a.T, b.T), lambda a, b: (a * b).T.contiguous()),
    "an offset": (lambda a, b: multiply(a[1:], b[1:]), lambda a, b: (a * b)[1:]),
    "arithmetic": (lambda a, b: multiply(a, b) + 1, lambda a, b: a * b + 1),
    "PyTorch's memory": (lambda a, b: multiply(a, b, torch.empty(SHAPE)), lambda a, b: a * b),
}


@pytest.mark.parametrize("name", [*REPLAYED, *NOT_REPLAYED])
def test_a_step_is_repeated_or_the_call_is_not(name, assert_same):
    (function, formula), runs = (REPLAYED | NOT_REPLAYED)[name], []
    replayer = replay.Replayer(lambda a, b: runs.append(0) or function(a, b), [0, 1], [])
    for step in range(5):
        a, b = torch.rand(SHAPE) + 0.1 + step, torch.rand(SHAPE)
        assert_same(replayer.run((a, b)), formula(a, b))
    assert len(runs) == (2 if name in REPLAYED else 5)


def test_values_are_checked_at_each_repetition():
    replayer = replay.Replayer(checked, [0, 1], [])
    for _ in range(3):
        replayer.run((torch.ones(SHAPE), torch.ones(SHAPE)))
    with pytest.raises(ValueError, match="must be positive"):
        replayer.run((torch.zeros(SHAPE), torch.ones(SHAPE)))


def test_a_call_on_one_tensor_twice_is_no_plan_for_two(assert_same):
    replayer, a, b = replay.Replayer(multiply, [0, 1], []), torch.rand(SHAPE), torch.rand(SHAPE)
    for _ in range(3):
        replayer.run((a, a))
    assert_same(replayer.run((a, b)), a * b)


def test_a_call_that_could_not_be_watched_is_not_repeated(assert_same):
    replayer, a, b = replay.Replayer(cleared_in_part, [0, 1], []), torch.rand(SHAPE), torch.rand(SHAPE)
    with torch._C.DisableTorchFunction():
        results = [replayer.run((a, b)) for _ in range(4)]
    assert_same(results[-1], results[0])


# Without its launch, the lossless cast would read back a flag that nothing has set.
@pytest.mark.parametrize(
    "operator", [for_operator(each) for each in cases.operators() if each.name != "per_block_cast_lossless"]
)
def test_a_check_sees_a_fault_that_only_a_repetition_has(operator, monkeypatch):
    """So each operator is replayed at one token where that is declared, and `check` takes that path."""
    run = replay._Plan.run
    monkeypatch.setattr(replay._Plan, "run", lambda plan, *tensors: run(plan._replace(launches=[]), *tensors))
    case = benchmark.with_tokens(Case(operator, operator.benchmarks[0]), 1)
    assert bool(checking.case_faults(case, torch.device("cpu"))) == operator.is_replayed
