"""Image tokens, the gate in place, and the tables' optimizer."""

import copy
import importlib
import math

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import nn
from cann_ops_tilelang.evaluation import cases
from cann_ops_tilelang.evaluation.case import map_tensors
from cann_ops_tilelang.evaluation.compare import bits, diff
from cann_ops_tilelang.evaluation.targets import TARGETS

from ..gradients import assert_matches_float64

gate_arguments = cases.OPERATORS["engram_gate_fwd"].arguments

# An accelerator has a kernel of its own for a mask or for work in place, which is dear to build.
on_each_device = pytest.mark.parametrize(
    "device",
    [pytest.param(each, marks=[pytest.mark.backend(each), pytest.mark.level(int("sim" in each))]) for each in TARGETS],
    indirect=True,
)


@on_each_device
@pytest.mark.parametrize("residual", [True, False])
def test_the_gate_in_place_has_the_same_bits_and_an_image_token_keeps_its_own(device, residual, assert_same):
    made = gate_arguments(23, 200, images=True, save_for_backward=False, residual=residual)
    made["image_token_mask"][0], bits(made["hidden_states"])[0, 0, :2] = True, torch.tensor([0x7FA1, -0x8000])
    arguments = map_tensors(lambda _, tensor: tensor.to(device), made)
    x, is_image = arguments.pop("hidden_states"), arguments["image_token_mask"]
    expected = ops.engram_gate_fwd(x, **arguments)[0]
    assert_same(expected[is_image], x[is_image] if residual else torch.zeros_like(x[is_image]))
    for _ in range(3):  # the last is a replay
        output, *statistics = ops.engram_gate_fwd(own := x.clone(), **arguments, inplace=True)
        assert (output is own, statistics) == (True, [None] * 4)
        assert_same(output, expected)


def test_the_gate_in_place_refuses_what_would_spoil_a_gradient_and_compiles(assert_same):
    arguments = gate_arguments(3, 200)
    before = arguments["hidden_states"].clone()
    with pytest.raises(ValueError, match="needs save_for_backward=False"):
        ops.engram_gate_fwd(**arguments, inplace=True)
    arguments["save_for_backward"] = False
    with pytest.raises(ValueError, match="has no gradient"):
        ops.engram_gate_fwd(**arguments | {"kv": arguments["kv"].clone().requires_grad_()}, inplace=True)
    with pytest.raises(ValueError, match="hidden_states is written"):
        ops.engram_gate_fwd(**arguments | {"hidden_states": before.mT.contiguous().mT}, inplace=True)
    with pytest.raises(TypeError, match="inplace must be a bool"):
        ops.engram_gate_fwd(**arguments, inplace=1)
    assert_same(arguments["hidden_states"], before)
    expected = ops.engram_gate_fwd(**arguments)[0]
    torch.compile(ops.engram_gate_fwd, fullgraph=True, backend="aot_eager")(**arguments, inplace=True)
    assert_same(arguments["hidden_states"], expected)


def test_the_layers_gradients_skip_image_tokens():
    mask = torch.tensor([[True, False, False], [False, True, True]])
    shapes = {"hidden_states": (2, 3, 4, 32), "kv": (2, 3, 160), "weight_hidden": (4, 32), "weight_embed": (4, 32)}
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()}
    inputs["kv"][mask] = torch.nan
    functions = (
        lambda module=module, **tensors: module.engram_gate(**tensors, image_token_mask=mask)
        for module in (nn, nn.reference)
    )
    assert_matches_float64(*functions, inputs)
    assert torch.equal(
        nn.EngramGate(32)(inputs["hidden_states"], inputs["kv"], mask)[0, 0], inputs["hidden_states"][0, 0]
    )


def test_the_steps_are_where_programs_import_them_from():
    module = importlib.import_module("cann_ops_tilelang.engram.engram_sinkhorn")
    for step in ("momentum_update", "step", "step_reduce", "finalize"):
        assert getattr(module, name := f"engram_sinkhorn_{step}") is getattr(ops.engram, name) is getattr(ops, name)


def test_the_update_uses_the_momentum_before_it_is_rounded():
    buffer = torch.ones(3, dtype=torch.bfloat16)
    update = ops.engram_sinkhorn_momentum_update(torch.full((3,), 1 + 2**-10), buffer, 0.5, nesterov=False)
    assert (update.tolist(), buffer.tolist()) == ([1 + 2**-11] * 3, [1] * 3)


def test_a_known_step_with_a_row_of_zeros(device):
    matrix = torch.zeros(3, 256, device=device)
    matrix[0, :2], matrix[2, 1] = torch.tensor([3.0, 2.0]), 1
    row_scale, col_scale = torch.tensor([2.0, 1.0, -1.0], device=device), torch.arange(1.0, 257, device=device)
    row_norm, col_sumsq = ops.engram_sinkhorn_step(matrix, row_scale, col_scale, 1e-20)
    assert row_norm.tolist() == [10, 0, 2]
    assert row_scale.tolist() == pytest.approx([0.2, 1e20, -0.5])
    assert col_sumsq.tolist() == pytest.approx([0.36, 1.64] + [0] * 254)
    out = torch.ones_like(matrix)
    assert ops.engram_sinkhorn_finalize(matrix, row_scale, col_scale, 1e-20, 5, out) is out
    assert out[:, :2].flatten().tolist() == pytest.approx([3, 4, 0, 0, 0, -5])
    assert not out[:, 2:].any()


def plain_update(update, iters, threshold):
    """The optimizer's formula, on the matrix itself."""
    norms = update.norm(dim=1, keepdim=True)
    for turn in range(iters):
        update = torch.nn.functional.normalize(update, dim=1, eps=1e-300)
        columns = update.norm(dim=0)
        update = update / columns.where(columns > 0, 1) * (norms > threshold * norms.mean() if turn == 0 else 1)
    return torch.nn.functional.normalize(update, dim=1, eps=1e-300) * math.sqrt(update.shape[1])


@pytest.mark.parametrize("nesterov", [True, pytest.param(False, marks=pytest.mark.level(1))])
def test_the_optimizer_follows_its_formula_in_float64(nesterov, device):
    table = torch.nn.Parameter(torch.randn(40, 256, device=device))
    optimizer = nn.EngramSinkhorn([table], 0.1, beta1=0.9, nesterov=nesterov, iters=3, weight_decay=0.5)
    expected, momentum = table.detach().cpu().double(), 0
    for _ in range(3):
        grad = torch.randn(40, 256) * torch.rand(256).pow(3)
        grad[:9], grad[9], grad[:, 7] = 0, grad[9] * 1e-6, 0  # unused rows, a faded one and an unused column
        table.grad = grad.to(device)
        optimizer.step()
        momentum = 0.9 * momentum + 0.1 * grad.double()
        update = plain_update(0.9 * momentum + 0.1 * grad if nesterov else momentum, 3, 1e-3)
        assert not update[:10].any()
        expected = expected * 0.95 - 0.1 * update
    assert diff(table.detach().cpu(), expected) < 1e-10


def test_many_rounds_balance_a_tall_table_without_overflow():
    table = torch.nn.Parameter(torch.zeros(20000, 4))
    table.grad = torch.randn(20000, 4) * torch.tensor([1, 10, 100, 1000])
    nn.EngramSinkhorn([table], 1.0, iters=40, threshold=0).step()
    for axis in (0, 1):
        assert table.detach().square().mean(axis).tolist() == pytest.approx([1] * table.shape[1 - axis], rel=1e-3)


def test_the_optimizer_trains_a_sparse_embedding_and_resumes_from_its_state():
    def train(embedding, optimizer, steps):
        def closure():
            optimizer.zero_grad()
            (loss := (embedding(ids) - target).float().square().mean()).backward()
            return loss.item()

        return [optimizer.step(closure) for _ in range(steps)]

    ids, target = torch.randint(1000, (2, 16)), torch.randn(2, 16, 64)
    embedding = nn.NgramEmbedding(64, 500, heads=2, sparse=True, dtype=torch.bfloat16)
    start, optimizer = embedding.weight.detach().clone(), nn.EngramSinkhorn(embedding.parameters(), 0.1, beta1=0.5)
    losses = train(embedding, optimizer, 20)
    assert losses[-1] < losses[0] / 20
    assert (embedding.weight != start).any(1).nonzero().flatten().tolist() == embedding.indices(ids).unique().tolist()
    twin = copy.deepcopy(embedding)
    resumed = nn.EngramSinkhorn(twin.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert train(twin, resumed, 3) == train(embedding, optimizer, 3)


@pytest.mark.parametrize(
    ("group", "error", "message"),
    [
        ({"params": [torch.ones(4)]}, ValueError, "a table must have shape"),
        ({"params": [torch.ones(4, 4).half()]}, TypeError, "a table must have dtype"),
        ({"params": [torch.ones(1, 65537)]}, NotImplementedError, "column count of at most 65536"),
        *(({name: -1}, ValueError, name) for name in ("lr", "beta1", "iters", "threshold", "eps", "weight_decay")),
        ({"nesterov": 1}, TypeError, "nesterov"),
    ],
)
def test_the_optimizer_refuses_a_bad_group_and_stays_as_it_was(group, error, message):
    optimizer = nn.EngramSinkhorn([torch.ones(2, 2)])
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": [torch.ones(2, 2)]} | group)
    assert len(optimizer.param_groups) == 1
