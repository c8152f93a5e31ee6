"""The gates: known values, their buffers, what they refuse, and the gradients of routing."""

import importlib
import math

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import nn
from cann_ops_tilelang.evaluation import cases
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.moe import reference
from cann_ops_tilelang.moe.scoring import ScoringFunc

from ..gradients import assert_matches_float64
from .test_rows import on_accelerators

EVERYTHING = "bias+mask+image+map+random+fixed"
arguments_of = cases.OPERATORS["moe_topk_gate"].arguments


def gate(logits, topk, **options):
    return ops.moe_topk_gate(logits, topk, False, 0, 1.0, 0, **options)


def test_the_names_are_where_programs_import_them_from():
    for name in ("topk_gate", "normalize_weight", "moe_topk_gate"):
        module = importlib.import_module(f"cann_ops_tilelang.moe.{name}")
        assert getattr(module, name) is getattr(ops.moe, name) is getattr(ops, name)
    assert [(str(each), int(each)) for each in ScoringFunc] == list(
        zip(["sigmoid", "sqrtsoftplus", "softmax", "identity"], range(4), strict=True)
    )
    assert ScoringFunc.from_str("SoftMax") is ScoringFunc.SOFTMAX


def test_ties_and_values_that_are_not_finite_have_a_known_order(device):
    scores = torch.tensor([[-math.inf, 0.0, -0.0, math.inf, -math.inf, math.nan, 0.0, -1e-45]])
    assert ops.topk_gate(scores.to(device), 8).tolist() == [[5, 3, 1, 2, 6, 7, 0, 4]]


def test_known_routes(device):
    logits = torch.tensor([[9.0, 0.0, 5.0, 5.0, 1.0, 3.0]], device=device)
    bias = torch.tensor([0.0, 0.0, 0.0, 0.0, 7.0, 0.0], device=device)

    def route(**options):
        return [each[0].tolist() for each in ops.moe_topk_gate(logits, 2, True, 1, 7.0, 0, **options)]

    assert route() == [[0, 2, 6], pytest.approx([4.5, 2.5, 1])]
    assert route(bias=bias) == [[0, 4, 6], pytest.approx([6.3, 0.7, 1])]
    assert route(num_groups=3, num_topk_groups=1) == [[2, 3, 6], [3.5, 3.5, 1]]
    assert route(num_groups=3, num_topk_groups=1, bias=bias) == [[4, 5, 6], [1.75, 5.25, 1]]
    assert route(num_groups=3, num_topk_groups=3) == route()


def test_small_scores_keep_their_digits(device):
    logits, scores = torch.linspace(-80, 30, 1024).view(4, 256), torch.empty(4, 256, device=device)
    for name in ("sigmoid", "sqrtsoftplus", "softmax"):
        gate(logits.to(device), 1, scoring_func=name, scores=scores)
        torch.testing.assert_close(scores.cpu().double(), reference.score(logits, name), rtol=3e-6, atol=0)


def test_a_replica_is_chosen_in_64_bits():
    tokens, table = 100_000, torch.arange(7, dtype=torch.int32)[None]
    counts = torch.tensor([7], dtype=torch.int32)
    topk_idx, _ = ops.moe_topk_gate(
        torch.ones(tokens, 1), 1, False, 0, 1.0, 3, to_physical_map=table, logical_count=counts
    )
    assert torch.equal(topk_idx[:, 0], (3 + 23333 * torch.arange(tokens)) % 7)


def test_random_routing_is_uniform_and_leaves_pytorchs_generator_alone():
    logits, everyone = torch.zeros(8000, 30), torch.ones(8000, dtype=torch.bool)
    state = torch.get_rng_state()
    (experts, weights), (others, _) = (
        ops.moe_topk_gate(logits, 6, True, 2, 1.0, rank, force_random=everyone) for rank in (0, 1)
    )
    assert torch.equal(state, torch.get_rng_state())
    assert (experts.sort().values.diff() > 0).all()
    for slot in experts.T:
        assert ((slot.bincount(minlength=32) - 250) ** 2 / 250).sum() < 80  # χ² has 31 degrees of freedom
    assert 0 < weights.min() < weights.max() <= 1
    assert weights.mean() == pytest.approx(0.5, abs=0.01)
    assert (experts == others).float().mean() < 0.05


def test_buffers_are_filled_and_returned_and_their_gaps_are_left(device, assert_same):
    arguments = arguments_of(13, experts=40, shared=1, given=EVERYTHING)
    wide = torch.full((13, 12), 99)
    wide[:, 1:9] = arguments["unmapped_topk_idx"]
    expected = reference.moe_topk_gate(**arguments)
    moved = {name: each.to(device) if isinstance(each, torch.Tensor) else each for name, each in arguments.items()}
    for _ in range(3):  # the last is a replay
        spaced, out = wide.to(device, copy=True), tuple(torch.full_like(each, 5, device=device) for each in expected)
        assert ops.moe_topk_gate(**moved | {"unmapped_topk_idx": spaced[:, 1:9]}, out=out) is out
        assert_same(out[0], expected[0])
        assert_same(out[1], expected[1], tolerance=1e-12)
        assert torch.equal(spaced[:, 1:9].cpu(), arguments["unmapped_topk_idx"])
        assert (spaced[:, [0, 9, 10, 11]] == 99).all()


def test_the_backward_fills_a_buffer_and_gives_a_masked_token_plus_zero(device, assert_same):
    arguments = cases.OPERATORS["moe_topk_gate_backward"].arguments(12, experts=40, given="mask", sequences=2)
    arguments["mask"] = arguments["topk_idx"][:, 0] >= 0
    moved = {name: each.to(device) if isinstance(each, torch.Tensor) else each for name, each in arguments.items()}
    out = torch.ones(12, 40, device=device)
    assert ops.moe_topk_gate_backward(**moved, out=out) is out
    assert_same(out, ops.moe_topk_gate_backward(**moved))
    assert not arguments["mask"].all()
    assert not out[~arguments["mask"]].view(torch.int32).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_topk": 0}, ValueError, "num_topk"),
        ({"num_topk": 33}, ValueError, "num_topk must be from 1 to 32"),
        ({"num_topk": True}, TypeError, "num_topk"),
        ({"num_shared_experts": 3}, ValueError, "num_shared_experts"),
        ({"routed_scaling_factor": math.inf}, ValueError, "routed_scaling_factor"),
        ({"ep_rank": -1}, ValueError, "ep_rank"),
        ({"scoring_func": "relu"}, ValueError, "scoring_func"),
        ({"scoring_func": ScoringFunc.SIGMOID}, TypeError, "scoring_func"),
        ({"image_bias": None}, ValueError, "image_bias and image_token_mask"),
        ({"logical_count": None}, ValueError, "to_physical_map and logical_count"),
        ({"unmapped_topk_idx": None}, ValueError, "fix_routing_mask needs"),
        ({"unmapped_topk_idx": torch.zeros(1, 8, dtype=torch.int64).expand(9, 8)}, ValueError, "is written"),
        ({"unmapped_topk_idx": torch.full((9, 8), -1)}, ValueError, "from 0 to 39 for fixed routing, got -1"),
        ({"unmapped_topk_idx": torch.full((9, 8), 40)}, ValueError, "from 0 to 39 for fixed routing, got 40"),
        ({"logical_count": torch.zeros(41, dtype=torch.int32)}, ValueError, "logical_count must have entries"),
        ({"logical_count": torch.full((41,), 4, dtype=torch.int32)}, ValueError, "from 1 to 3, got 4"),
        ({"mask": torch.ones(9)}, TypeError, "mask"),
        ({"num_groups": 4}, ValueError, "num_topk_groups"),
        ({"num_groups": 3, "num_topk_groups": 2}, ValueError, "num_groups must divide"),
        ({"num_groups": 40, "num_topk_groups": 20}, ValueError, "groups of 2 or more"),
        ({"num_groups": 8, "num_topk_groups": 1}, ValueError, "at most the 5 experts"),
        ({"out": [torch.empty(9, 9).long(), torch.empty(9, 9)]}, TypeError, "out must be a tuple"),
        ({"out": (torch.empty(9, 8).long(), torch.empty(9, 9))}, ValueError, r"out\[0\] must have shape"),
    ],
)
def test_a_bad_call_is_refused_and_writes_nothing(change, error, message):
    arguments = arguments_of(9, experts=40, shared=1, given=EVERYTHING)
    arguments["mask"][0] = arguments["fix_routing_mask"][0] = True
    arguments["force_random"][0], arguments["unmapped_topk_idx"][0] = False, 1
    scores = torch.empty(9, 40)
    for _ in range(3):  # a replay must check the values too
        ops.moe_topk_gate(**arguments | {"unmapped_topk_idx": arguments["unmapped_topk_idx"].clone()}, scores=scores)
    with pytest.raises(error, match=message):
        ops.moe_topk_gate(**arguments | change, scores=scores.fill_(7))
    assert (scores == 7).all()


def test_the_two_names_have_different_defaults():
    logits = torch.tensor([[1.0, 3.0]])
    assert ops.moe_topk_gate(logits, 2, False, 0, 1.0, 0)[1].tolist() == [[0.75, 0.25]]
    assert torch.equal(
        ops.moe_topk_gate_forward(logits, 2, False, 0, 1.0, 0)[1], gate(logits, 2, scoring_func="SqrtSoftplus")[1]
    )
    with pytest.raises(ValueError, match="scoring_func must be 'sqrtsoftplus'"):
        ops.moe_topk_gate_forward(logits, 2, False, 0, 1.0, 0, "sigmoid")


@on_accelerators
def test_an_accelerator_follows_no_index_out_of_range(device):
    logits, given = torch.tensor([[1.0, 3.0]], device=device), torch.tensor([[2**32, 1]], device=device)
    table, counts = (torch.tensor(each, dtype=torch.int32, device=device) for each in ([[4, 5], [6, 7]], [0, 9]))
    options = {"fix_routing_mask": logits[0, :1] > 0, "to_physical_map": table, "logical_count": counts}
    found = ops.moe_topk_gate(logits, 2, False, 0, 1.0, 5, unmapped_topk_idx=given, **options)
    assert [each.tolist() for each in found] == [[[-1, 7]], [[0, 1]]]
    grad = ops.moe_topk_gate_backward(logits, torch.tensor([[2, -5]], device=device), logits, logits, 1.0)
    assert not grad.any()


@pytest.mark.parametrize("scoring", list(map(str, ScoringFunc)))
@pytest.mark.parametrize("is_fixed", [False, True])
def test_the_gradients_of_routing_match_float64(device, scoring, is_fixed):
    arguments = arguments_of(6, experts=40, topk=4, groups=4, scoring=scoring, given="bias+mask")
    logits, bias, mask = arguments.pop("logits"), arguments["bias"], arguments["mask"]
    experts = logits.topk(4).indices[:, [3, 0, 0, 1]] if is_fixed else None
    fixed = {"fix_routing_mask": torch.ones_like(mask), "unmapped_topk_idx": experts.clone()} if is_fixed else {}
    options = {
        name: arguments[name] for name in ("scoring_func", "routed_scaling_factor", "num_groups", "num_topk_groups")
    }
    options |= {"bias": bias.to(device), "mask": mask.view(2, 3).to(device)}
    options |= {"experts": experts.view(2, 3, 4).to(device)} if is_fixed else {}
    assert_matches_float64(
        lambda logits: nn.moe_route(logits, 4, **options)[1],
        lambda logits: reference.moe_topk_gate(logits.flatten(0, 1), **arguments, **fixed)[1].view(2, 3, 4),
        {"logits": logits.view(2, 3, 40)},
        device,
    )


@pytest.mark.parametrize("scoring", ["sqrtsoftplus", "softmax"])
def test_the_gradient_passes_a_map_shared_slots_and_random_tokens(scoring):
    arguments = arguments_of(19, experts=40, shared=2, scoring=scoring, given="bias+mask+image+map+random")
    logits = arguments.pop("logits")
    functions = (
        lambda logits, module=module: module.moe_topk_gate(logits, **arguments)[1] for module in (ops, reference)
    )
    assert_matches_float64(*functions, {"logits": logits})


def test_a_softmax_whose_chosen_scores_are_tiny_has_the_gradient_of_its_sum():
    logits, bias = torch.tensor([[0.0, -46.0, -47.0, 1.0]]), torch.tensor([0.0, 99.0, 99.0, 0.0])
    functions = (
        lambda logits, module=module: module.moe_topk_gate(logits, 2, False, 0, 1.0, 0, "softmax", bias=bias)[1]
        for module in (ops, reference)
    )
    assert_matches_float64(*functions, {"logits": logits})


def test_the_backward_is_the_gradient_of_the_weights_and_of_a_balance_loss():
    arguments = arguments_of(12, experts=40, given="bias+mask")
    scores, grad, h = torch.empty(12, 40), torch.randn(12, 8), torch.randn(3, 40)
    topk_idx, weights = ops.moe_topk_gate_forward(**arguments, scores=scores)
    actual = ops.moe_topk_gate_backward(scores, topk_idx, weights, grad, 2.5, mask=arguments["mask"], grad_scores_sum=h)
    logits = arguments.pop("logits").double().requires_grad_()
    u = reference.score(logits, "sqrtsoftplus")
    shares = (u / u.sum(1, keepdim=True) * arguments["mask"][:, None]).view(3, 4, 40).sum(1)
    ((reference.moe_topk_gate(logits, **arguments)[1] * grad).sum() + (shares * h).sum()).backward()
    assert diff(actual, logits.grad) < 1e-10


def test_both_results_of_normalize_weight_have_gradients():
    assert_matches_float64(ops.normalize_weight, reference.normalize_weight, {"topk_weights": torch.rand(5, 6)})


def layer(x, router):
    topk_idx, topk_weights = nn.moe_route(x.float() @ router, 2, num_groups=2, num_topk_groups=1)
    rows, positions, _ = nn.moe_dispatch(x, topk_idx, 8, alignment=4)
    return nn.moe_combine(rows * 2, positions, topk_weights * topk_idx).float().square().sum()


def test_a_layer_compiles_to_one_graph_with_its_backward_and_takes_torch_func(assert_same):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 11):
        inputs = torch.randn(3, tokens, 16).bfloat16().requires_grad_(), torch.randn(16, 8, requires_grad=True)
        expected = torch.autograd.grad(layer(*inputs), inputs)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert_same(torch.autograd.grad(compiled(*inputs), inputs), expected)
    assert_same([each.detach() for each in torch.func.grad(layer, (0, 1))(*inputs)], expected)
