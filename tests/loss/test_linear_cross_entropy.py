"""`nn.linear_cross_entropy`: its values, the products that it does, and the memory that it takes."""

import math
from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from cann_ops_tilelang import config, nn
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.loss import slabs

from ..gradients import assert_matches_float64, leaves, results_and_gradients
from ..test_transforms import REFUSED, RIGHT, gradients, vmap_of_grad
from ..test_transforms import pytestmark as quiet_tracing

pytestmark = [quiet_tracing, pytest.mark.level(1)]

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SLAB, PANEL, RUN = 8, 40, slabs.run
VOCABULARY, HIDDEN = 101, 24
each_reduction = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """So that a small call has several slabs and panels, with ragged last ones."""
    monkeypatch.setattr(
        slabs, "run", lambda call, head, tiling, *rest: RUN(call, head, tiling._replace(slab=SLAB, panel=PANEL), *rest)
    )


def sample(leading=(3, 9), x_dtype=FP32, weight_dtype=FP32, vocabulary=VOCABULARY, hidden=HIDDEN):
    """Return the inputs, and targets of which every third is ignored."""
    x, weight = torch.randn(*leading, hidden), torch.randn(vocabulary, hidden) / math.sqrt(hidden)
    targets = torch.randint(vocabulary, leading)
    targets.view(-1)[1::3] = -100
    return {"x": x.to(x_dtype), "weight": weight.to(weight_dtype)}, targets


def both(targets, device="cpu", **options):
    ours = partial(nn.linear_cross_entropy, targets=targets.to(device), **options)
    return ours, partial(nn.reference.linear_cross_entropy, targets=targets, **options)


@each_reduction
@pytest.mark.parametrize("leading", [(), (5,), (3, 9)], ids=str)
def test_bf16(device, leading, reduction):
    inputs, targets = sample(leading, BF16, BF16)
    assert_matches_float64(*both(targets, device, reduction=reduction), inputs, device)


@each_reduction
@pytest.mark.parametrize("ignore_index", [-100, 5])
def test_fp32(reduction, ignore_index):
    inputs, targets = sample()
    targets[targets == -100] = ignore_index
    inputs["weight"] = inputs["weight"].T.contiguous().T
    assert_matches_float64(*both(targets, reduction=reduction, ignore_index=ignore_index), inputs)


@pytest.mark.level(2)
@pytest.mark.parametrize("dtypes", [(FP32, FP32), (FP32, BF16), (BF16, FP32)], ids=str)
def test_products_in_fp32(device, dtypes):
    inputs, targets = sample((3, 9), *dtypes)
    assert_matches_float64(*both(targets, device), inputs, device)


@pytest.mark.parametrize(
    ("tokens", "vocabulary", "hidden"), [(1600, 300, 16), (3, 1100, 4100)], ids=["slabs", "panels"]
)
def test_the_cpus_own_tiling(monkeypatch, tokens, vocabulary, hidden):
    monkeypatch.setattr(slabs, "run", RUN)
    inputs, targets = sample((tokens,), BF16, BF16, vocabulary, hidden)
    assert_matches_float64(*both(targets), inputs)


@pytest.mark.parametrize("dtypes", [(FP32, FP32), (BF16, FP32), (FP32, BF16)], ids=str)
def test_autocast(device, dtypes):
    inputs, targets = sample((3, 9), *dtypes)
    ours, plain = both(targets, device)
    with torch.autocast(device.type, BF16):
        actual = results_and_gradients(ours, leaves(inputs, lambda tensor: tensor.to(device)))
    expected = results_and_gradients(plain, leaves(inputs, torch.Tensor.double))
    assert [each.dtype for each in actual.values()] == [FP32, *dtypes]
    assert all(diff(actual[name].cpu(), expected[name]) < 2e-5 for name in expected)


@pytest.mark.level(2)
@pytest.mark.parametrize(("size", "scale"), [(1e-3, 2.0**16), (2e4, 2.0**-4)], ids=["small", "large"])
def test_fp16_gradients_are_limited_only_by_their_own_range(device, size, scale):
    """Small: all but the targets' rows underflow without the loss scale. Large: a slab's sum overflows without it."""
    x, targets = torch.full((16, HIDDEN), size, dtype=FP16), torch.zeros(16, dtype=torch.int64)
    weight = (torch.randn(1000, HIDDEN) * min(0.1 / size, 1)).half()
    found = []
    for function, convert in zip(
        both(targets, device), (lambda each: each.to(device), torch.Tensor.double), strict=True
    ):
        inputs = leaves({"x": x, "weight": weight}, convert)
        found.append([each.cpu() for each in torch.autograd.grad(function(**inputs) * scale, list(inputs.values()))])
    (grad_x, grad_weight), (wanted_x, wanted_weight) = found
    assert diff(grad_weight[:1], wanted_weight[:1]) < 2e-5
    assert diff(grad_weight[1:], wanted_weight[1:]) < 2e-5
    assert size > 1 or diff(grad_x, wanted_x) < 2e-5  # beside a large x, it is below fp16's range


@each_reduction
@pytest.mark.parametrize("tokens", [0, 3])
def test_no_token_counts(device, tokens, reduction):
    inputs, targets = sample((tokens,), BF16, BF16)
    ours, plain = both(targets.fill_(-100), device, reduction=reduction)
    actual = results_and_gradients(ours, leaves(inputs, lambda tensor: tensor.to(device)))
    expected = results_and_gradients(plain, leaves(inputs))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


@each_reduction
def test_an_ignored_token_may_hold_anything(device, reduction, assert_same):
    inputs, targets = sample((3, 9), BF16, BF16)
    ours, _ = both(targets, device, reduction=reduction)
    expected = results_and_gradients(ours, leaves(inputs, lambda tensor: tensor.to(device)))
    inputs["x"][targets == -100] = math.nan
    assert_same(
        results_and_gradients(ours, leaves(inputs, lambda tensor: tensor.to(device))).values(), expected.values()
    )


def test_a_graph_that_is_kept_serves_again():
    inputs, targets = sample()
    ours, plain = both(targets)
    tensors = list(leaves(inputs).values())
    loss, expected = ours(*tensors), torch.autograd.grad(plain(*tensors), tensors)
    for factor, is_kept in ((3.0, True), (0.0, True), (-2.0, False)):
        for found, wanted in zip(
            torch.autograd.grad(factor * loss, tensors, retain_graph=is_kept), expected, strict=True
        ):
            torch.testing.assert_close(found, factor * wanted)
            found.zero_()  # as clipping writes to a gradient
    batched = torch.autograd.grad(ours(*tensors), tensors, torch.tensor([1.0, 2.0]), is_grads_batched=True)
    torch.testing.assert_close(batched, [torch.stack([each, 2 * each]) for each in expected])


@pytest.fixture
def products(monkeypatch):
    """Lists the dtype and the multiplications of each product inside the operators."""
    seen, run = [], slabs.run

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if "mm" in function.name():
                left, right = arguments[-2:]
                seen.append((left.dtype, left.numel() * right.shape[1]))
            return function(*arguments, **(keywords or {}))

    def watched(*arguments):
        with Watching():
            run(*arguments)

    monkeypatch.setattr(slabs, "run", watched)
    return seen


@pytest.mark.parametrize(
    ("reduction", "trained", "count"),
    [("mean", "x weight", 3), ("sum", "x", 2), ("sum", "weight", 2), ("none", "x weight", 4), ("none", "x", 3)],
)
def test_no_product_is_in_vain(products, reduction, trained, count):
    def done():
        return sum(size for _, size in products) / (int((targets != -100).sum()) * VOCABULARY * HIDDEN)

    inputs, targets = sample()
    ours, plain = both(targets, reduction=reduction)
    tensors = [inputs[name].requires_grad_() for name in trained.split()]
    with torch.no_grad():
        ours(**inputs)
    assert done() == 1
    actual = torch.autograd.grad(ours(**inputs).sum(), tensors)
    assert done() == 1 + count
    torch.testing.assert_close(actual, torch.autograd.grad(plain(**inputs).sum(), tensors))


@pytest.mark.parametrize(
    ("unit", "dtype", "used"), [("fp32", BF16, FP32), ("matrix", BF16, BF16), ("matrix", FP16, FP32)]
)
def test_the_cpu_multiplies_in_16_bits_only_where_it_has_the_instructions(products, monkeypatch, unit, dtype, used):
    monkeypatch.setattr(isa, "bfloat_unit", lambda: unit)
    inputs, targets = sample((3, 9), dtype, dtype)
    ours, plain = both(targets)
    actual, expected = results_and_gradients(ours, leaves(inputs)), results_and_gradients(plain, leaves(inputs))
    assert all(diff(actual[name], expected[name]) < 1e-5 for name in expected)
    assert {each for each, _ in products} == {used}


def test_a_step_allocates_one_tensor_of_the_weights_size_and_none_of_the_logits():
    inputs, targets = sample((64,), vocabulary=400, hidden=64)
    inputs = leaves(inputs)
    config.set_cpu_pool_limit(0)  # so that the profiler sees every allocation
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        (nn.linear_cross_entropy(**inputs, targets=targets) / 4).backward()
    sizes = [event.self_cpu_memory_usage for event in trace.events()]
    assert [size for size in sizes if size > inputs["weight"].nbytes / 4] == [inputs["weight"].nbytes]


@each_reduction
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.level(2))])
def test_one_graph_serves_any_token_count(device, backend, reduction):
    def loss(x, weight, targets):
        with torch.autocast(device.type, BF16):
            return nn.linear_cross_entropy(x, weight, targets, reduction=reduction)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((5, "default"), (11, "fail_on_recompile")):
        inputs, targets = sample((2, tokens), BF16, FP32)
        with torch.compiler.set_stance(stance):
            actual, expected = (
                results_and_gradients(partial(each, targets=targets.to(device)), leaves(inputs, lambda x: x.to(device)))
                for each in (compiled, loss)
            )
        torch.testing.assert_close(actual, expected)


class Loss(torch.nn.Module):
    def __init__(self, module, reduction):
        super().__init__()
        self.function, self.reduction = module.linear_cross_entropy, reduction

    def forward(self, x, weight):
        targets = 11 * torch.arange(10).view(2, 5)  # symbolic tracing takes no tensor from outside
        return self.function(x, weight, targets, ignore_index=33, reduction=self.reduction).square().sum()


def each_way(ways):
    slow = "compiled", "export", "symbolic"
    return pytest.mark.parametrize(
        "way", [pytest.param(way, marks=pytest.mark.level(2 * any(map(way.__contains__, slow)))) for way in ways]
    )


@each_way(RIGHT)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_derivative_is_right_under_each_transform(way, reduction):
    inputs, _ = sample((2, 5))
    actual = RIGHT[way](Loss(nn, reduction), tuple(inputs.values()))
    derive = vmap_of_grad if "vmap" in way else gradients
    expected = derive(Loss(nn.reference, reduction), [each.double() for each in inputs.values()])
    for found, wanted in zip(actual, expected, strict=True):
        assert found.shape == wanted.shape
        assert diff(found.detach(), wanted) < 1e-8


@each_way(REFUSED)
def test_a_derivative_that_there_is_not_is_refused(way):
    inputs, _ = sample((2, 5))
    with pytest.raises(RuntimeError, match=r"has no (second|forward-mode) derivative|double backward|donated buffers"):
        REFUSED[way](Loss(nn, "mean"), tuple(inputs.values()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(())}, ValueError, r"x must have shape \(..., hidden\)"),
        ({"x": torch.zeros(2, 3, 4).double()}, TypeError, "x must have dtype"),
        ({"weight": None}, TypeError, "weight must be a tensor"),
        ({"weight": torch.zeros(5, 3)}, ValueError, r"weight must have shape \(5, 4\)"),
        ({"weight": torch.zeros(0, 4)}, ValueError, "weight must not be empty"),
        ({"weight": torch.zeros(5, 4, device="meta")}, ValueError, "weight must be on the device of x"),
        ({"targets": torch.zeros(6, dtype=torch.int64)}, ValueError, r"targets must have shape \(2, 3\)"),
        ({"targets": torch.full((2, 3), 5)}, ValueError, "targets must have entries from 0 to 4"),
        ({"reduction": "batchmean"}, ValueError, "reduction must be"),
    ],
)
def test_bad_arguments(change, error, message):
    valid = {"x": torch.zeros(2, 3, 4), "weight": torch.zeros(5, 4), "targets": torch.zeros(2, 3, dtype=torch.int64)}
    with pytest.raises(error, match=message):
        nn.linear_cross_entropy(**valid | change)
