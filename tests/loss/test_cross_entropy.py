"""`cross_entropy_forward` beside PyTorch's cross entropy. By default every test uses the kernel for bf16."""

import math

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.profiler import ProfilerActivity, profile

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends.allocation import allocating_with
from cann_ops_tilelang.evaluation import compare
from cann_ops_tilelang.evaluation.fences import Fences
from cann_ops_tilelang.evaluation.targets import TARGETS
from cann_ops_tilelang.testing.params import for_backend

from ..backends.ascend import kernel_checks

DTYPES = [torch.bfloat16, *(pytest.param(each, marks=pytest.mark.level(2)) for each in (torch.float16, torch.float32))]


def plain(logits, targets, **options):
    return cross_entropy(logits.double(), targets, **{"reduction": "none"} | options).float()


def loss_and_gradient(function, logits, targets, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, targets, **options)
    grad = torch.linspace(-1, 2, loss.numel(), device=loss.device).view(loss.shape)
    return loss.detach().cpu(), torch.autograd.grad(loss, logits, grad)[0].cpu().contiguous()


def assert_like_pytorch(logits, targets, device, layout="dense", **options):
    fences = Fences()
    placed = [fences.place(each, device, layout) for each in (logits, targets)]
    with allocating_with(fences.empty):
        actual = loss_and_gradient(ops.cross_entropy_forward, *placed, **options)
    for found, wanted in zip(actual, loss_and_gradient(plain, logits, targets, **options), strict=True):
        assert compare.mismatch(found, wanted, 1e-8) is None
    assert fences.are_intact()


def test_known_values(device):
    logits = torch.tensor([[0, 0, 0, 0], [7, -math.inf, 7, -math.inf], [0, 200, 0, 0], [0, 200, 0, 0]])
    targets = torch.tensor([3, 2, 1, 0], device=device)
    loss, gradient = loss_and_gradient(ops.cross_entropy_forward, logits.bfloat16().to(device), targets)
    assert loss.tolist() == pytest.approx([math.log(4), math.log(2), 0, 200], rel=1e-6)
    assert gradient.tolist() == [[-0.25, -0.25, -0.25, 0.75], [0] * 4, [0] * 4, [-2, 2, 0, 0]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(("ignore_index", "layout"), [(-100, "dense"), (2, "spaced"), (2**40, "transposed")])
def test_loss_and_gradient(device, dtype, reduction, ignore_index, layout):
    logits, targets = (3 * torch.randn(7, 1003)).to(dtype), torch.randint(1003, (7,))
    targets[::3] = ignore_index
    assert_like_pytorch(logits, targets, device, layout, reduction=reduction, ignore_index=ignore_index)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_logits_that_are_large_or_not_finite(device, dtype):
    width, largest = 20011, torch.finfo(dtype).max
    logits, targets = torch.randn(12, width), torch.full((12,), 15000)
    logits[0] += 3e4
    logits[1] -= 3e4
    logits[2] = torch.linspace(-300, 300, width)  # the maximum keeps rising
    logits[3] = -largest
    logits[4, 7], logits[4, 8], logits[4, 15000] = largest, -largest, largest
    logits[5, :14000] = -math.inf
    logits[6, 15000] = -math.inf
    logits[7] = -math.inf
    logits[8, 3], logits[9, -1], logits[10, 15000] = math.inf, math.nan, math.nan
    logits[11], logits[11, 5], logits[11, 15000] = -math.inf, math.nan, 0
    for row, target in zip(logits.to(dtype), targets, strict=True):  # one row's size must not hide another's error
        assert_like_pytorch(row[None], target[None], device)


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_no_row_counts(device, tokens, reduction):
    assert_like_pytorch(torch.randn(tokens, 50).bfloat16(), torch.full((tokens,), -100), device, reduction=reduction)


def test_an_ignored_row_may_hold_anything(device, assert_same):
    logits, targets = torch.randn(3, 50).bfloat16().to(device), torch.tensor([4, -100, 9], device=device)
    expected = loss_and_gradient(ops.cross_entropy_forward, logits, targets, reduction="mean")
    logits[1] = math.nan
    assert_same(loss_and_gradient(ops.cross_entropy_forward, logits, targets, reduction="mean"), expected)


def test_a_row_has_the_same_bits_in_any_batch_and_at_any_address(device, assert_same):
    logits, targets = torch.randn(9, 3001).bfloat16().to(device), torch.randint(3001, (9,), device=device)
    alone = [ops.cross_entropy_forward(logits[t : t + 1], targets[t : t + 1]) for t in range(9)]
    assert_same(torch.cat(alone), ops.cross_entropy_forward(logits, targets))


def widths_around(*steps):
    return sorted({width + change for width in steps for change in (-1, 0, 1)})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "widths",
    [
        pytest.param(widths_around(2, 16, 32, 128, 1024, 8192, 16384), id="edges"),
        pytest.param(
            [*range(1, 300), *widths_around(*range(1024, 34000, 1024)), 50257, 151936, 262144],
            id="all",
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_widths(encoder_device, dtype, widths):
    """The targets are a row's two ends."""
    for width in widths:
        assert_like_pytorch((2 * torch.randn(2, width)).to(dtype), torch.tensor([0, width - 1]), encoder_device)


def test_a_gradient_that_bypasses_the_caches():
    targets = torch.randint(32000, (140,))
    targets[::7] = -100
    assert_like_pytorch(torch.randn(140, 32000).bfloat16(), targets, torch.device("cpu"))


@pytest.mark.parametrize("tokens", [2, 100])
@pytest.mark.parametrize("wrong", [-1, 50, 2**32 + 1])
def test_the_cpu_refuses_a_target_that_is_no_class(tokens, wrong):
    logits, targets = torch.randn(tokens, 50).bfloat16(), torch.full((tokens,), -100)
    for _ in range(4):  # a replayed call checks too
        ops.cross_entropy_forward(logits, targets)
    targets[-1] = wrong
    with pytest.raises(ValueError, match=f"targets must have entries from 0 to 49, .* -100, got {wrong}"):
        ops.cross_entropy_forward(logits, targets)


@pytest.mark.parametrize("device", [for_backend(each) for each in TARGETS if each != "cpu"], indirect=True)
def test_an_accelerator_gives_nan_for_a_target_that_is_no_class(device):
    """The simulators fault at any access out of bounds."""
    targets = torch.tensor([-1, 3, 50, 2**32 + 1, -(2**63), 2**63 - 1], device=device)
    loss, gradient = loss_and_gradient(ops.cross_entropy_forward, torch.randn(6, 50).bfloat16().to(device), targets)
    assert loss.isnan().tolist() == gradient.isnan().all(1).tolist() == [True, False, True, True, True, True]
    assert gradient[1].isfinite().all()


@pytest.mark.parametrize(
    ("backend", "memory"),
    [
        pytest.param(*each, marks=pytest.mark.backend(f"{each[0]}-sim"))
        for each in (("ascend", "gm"), ("cuda", "global"))
    ],
)
def test_each_direction_reads_spaced_logits_once_and_where_they_lie(backend, memory):
    logits, targets = torch.randn(3, 40008).bfloat16()[:, 8:], torch.randint(40000, (3,))
    with ops.simulate(backend) as record, profile(activities=[ProfilerActivity.CPU]) as trace:
        loss_and_gradient(ops.cross_entropy_forward, logits, targets)
    assert [launch.counts[f"{memory}_read_bytes"] / logits.nbytes for launch in record.launches] == pytest.approx(
        [1, 1], abs=0.1
    )
    assert "aten::clone" not in {event.name for event in trace.events()}


@pytest.mark.sweep
@pytest.mark.backend("ascend-sim")
@kernel_checks.each_target
def test_the_ascend_kernel_lowers(target):
    kernel_checks.assert_lowers_within_ub(target, "loss.ascend.cross_entropy", "cross_entropy_rows", torch.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reduction": "average"}, ValueError, "reduction must be 'none', 'sum' or 'mean'"),
        ({"reduction": None}, TypeError, "reduction must be a string"),
        ({"ignore_index": 1.0}, TypeError, "ignore_index must be an int"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "logits must not be empty"),
        ({"targets": torch.zeros(2, dtype=torch.int32)}, TypeError, "targets must have dtype"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ops.cross_entropy_forward(**{"logits": torch.zeros(2, 5), "targets": torch.tensor([0, 1])} | change)
