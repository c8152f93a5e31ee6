"""The expert-major layout: known values, indices out of range, and the layers' gradients."""

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import nn
from cann_ops_tilelang.evaluation import cases
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.moe import reference
from cann_ops_tilelang.runtime import experts
from cann_ops_tilelang.testing.params import for_backend

from ..gradients import assert_matches_float64

TOPK_IDX = torch.tensor([[2, 0], [-1, 2], [2, 2]])

on_accelerators = pytest.mark.parametrize(
    "device", list(map(for_backend, ["ascend-sim", "cuda-sim", "ascend", "cuda"])), indirect=True
)


def test_a_known_mapping(device):
    *tensors, listed = ops.get_fused_mapping(TOPK_IDX.to(device), 4, 0, 3)
    assert [each.tolist() for each in tensors] == [
        [0, -1, -1, 2, 2, 2, 2, -1, -1],
        [0, -1, -1, 0, 1, 2, 2, -1, -1],
        [1, -1, -1, 0, 3, 4, 5, -1, -1],
        [[3, 0], [-1, 4], [5, 6]],
        [0, 3, 3, 9],
        [3, 3, 9, 9],
        [3, 0, 6, 0],
    ]
    assert listed == [3, 0, 6, 0]
    assert ops.get_fused_mapping(TOPK_IDX.to(device), 4, 12, 3)[-1] == []


@pytest.mark.parametrize(("alignment", "rows", "psum"), [(1, 6, [1, 1, 5, 5]), (3, 12, [1, 3, 7, 9])])
def test_dispatch_gives_the_layout_of_the_grouped_product(device, alignment, rows, psum):
    x = torch.arange(1.0, 4.0)[:, None].expand(3, 8).bfloat16()
    for _ in range(3):  # the last is a replay
        expanded, positions, ends = nn.moe_dispatch(x.to(device), TOPK_IDX.to(device), 4, alignment=alignment)
        assert (len(expanded), ends.tolist()) == (rows, psum)
        held = [expanded[span, 0].tolist() for span in map(list, experts.spans(ends, alignment))]
        assert held == [[1], [], [1, 2, 3, 3], []]
        assert expanded.sum() == 8 * 10
        assert nn.moe_combine(expanded, positions)[:, 0].tolist() == [2, 2, 6]


@pytest.mark.parametrize("wrong", [-2, 6, 2**31 - 1])
@pytest.mark.parametrize("tokens", [3, 60])
def test_the_cpu_refuses_an_index_out_of_range(wrong, tokens):
    x, marks, out = (
        torch.ones(tokens, 8).bfloat16(),
        torch.zeros(6, dtype=torch.int32),
        torch.zeros(tokens, 8).bfloat16(),
    )
    calls = [
        ("topk_idx", lambda index: ops.get_fused_mapping(index.long(), 6, 0, 1)),
        ("topk_idx", lambda index: nn.moe_dispatch(x, index.long(), 6)),
        ("token_topk_to_pos", lambda index: ops.expand_to_fused(x, index, marks)),
        ("token_topk_to_pos", lambda index: ops.reduce_fused(x.new_ones(6, 8), None, index, out=out)),
    ]
    for name, call in calls:
        index = torch.full((tokens, 2), -1, dtype=torch.int32)
        for _ in range(3):
            call(index)
        index[0, 0], index[-1, 1] = 0, wrong
        with pytest.raises(ValueError, match=f"{name} must have entries from -1 to 5, got {wrong}"):
            call(index)
    assert not out.any()


def test_the_cpu_refuses_too_few_rows():
    for _ in range(3):
        with pytest.raises(ValueError, match="at least the 9 rows that are needed, got 8"):
            ops.get_fused_mapping(TOPK_IDX, 4, 8, 3)


@on_accelerators
def test_an_accelerator_takes_an_index_out_of_range_for_an_empty_slot(device, assert_same):
    for wrong in (-2, 4, 2**32 + 1):
        found = ops.get_fused_mapping(TOPK_IDX.masked_fill(TOPK_IDX < 0, wrong).to(device), 4, 9, 3)
        assert_same(found, reference.get_fused_mapping(TOPK_IDX, 4, 9, 3))
    marks, _, _, positions, *_ = found
    x = torch.randn(3, 8).bfloat16().to(device)
    rows = ops.expand_to_fused(x, positions, marks)
    for wrong in (-2, 9):
        outside = positions.masked_fill(positions < 0, wrong)
        assert_same(ops.expand_to_fused(x, outside, marks), rows)
        assert_same(ops.reduce_fused(rows, None, outside), ops.reduce_fused(rows, None, positions))
    _, _, _, positions, starts, ends, *_ = ops.get_fused_mapping(TOPK_IDX.to(device), 4, 5, 3)
    assert [each.tolist() for each in (positions, starts, ends)] == [
        [[3, 0], [-1, 4], [-1, -1]],
        [0, 3, 3, 5],
        [3, 3, 5, 5],
    ]


def layer(dispatch, combine):
    topk_idx = cases.OPERATORS["get_fused_mapping"].arguments(tokens=14, experts=7, topk=3, fill="uneven")["topk_idx"]

    def run(x, topk_weights):
        rows, positions, _ = dispatch(x, topk_idx.view(2, 7, 3).to(x.device), 7, alignment=4)
        signs = torch.arange(len(rows), device=x.device) % 3 - 1  # an expert's work that needs no rounding
        return combine(rows * signs[:, None].to(rows.dtype), positions, topk_weights)

    return run


def plain_dispatch(x, topk_idx, experts, alignment):
    marks, _, _, positions, *_ = reference.get_fused_mapping(topk_idx.flatten(0, 1), experts, 0, alignment, True)
    return reference.expand_to_fused(x.flatten(0, 1), positions, marks), positions, None


def plain_combine(rows, positions, topk_weights):
    return reference.reduce_fused(rows, topk_weights.flatten(0, 1), positions).unflatten(0, (2, 7))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.level(2))])
def test_the_layers_gradients_match_float64(device, dtype):
    functions = []
    for steps in (nn.moe_dispatch, nn.moe_combine), (plain_dispatch, plain_combine):
        torch.manual_seed(0)
        functions.append(layer(*steps))
    inputs = {"x": torch.randn(2, 7, 200).to(dtype), "topk_weights": torch.rand(2, 7, 3)}
    assert_matches_float64(*functions, inputs, device)


@pytest.mark.parametrize("factors", ["none", "scale", "weights+scale"])
def test_every_factor_of_the_reduction_gets_its_gradient(factors):
    arguments = cases.OPERATORS["reduce_fused"].arguments(
        9, 200, factors=factors, experts=5, alignment=2, fill="uneven"
    )
    x, scale = arguments["x"] if "scale" in factors else (arguments["x"], None)
    leaves = [each for each in (x, scale, arguments["topk_weights"]) if each is not None]
    for leaf in leaves:
        leaf.nan_to_num_(1.0).requires_grad_()
    grad = torch.randn(9, 200).bfloat16()
    actual, expected = (torch.autograd.grad(each.reduce_fused(**arguments), leaves, grad) for each in (ops, reference))
    assert max(map(diff, actual, expected)) < 1e-7


def test_a_result_in_e4m3_or_in_a_buffer_is_outside_autograd(assert_same):
    arguments = cases.OPERATORS["reduce_fused"].arguments(5, 200)
    arguments["x"].requires_grad_()
    out = torch.empty(5, 200).bfloat16()
    assert ops.reduce_fused(**arguments, out=out) is out
    assert_same(out, ops.reduce_fused(**arguments).detach())
    assert not out.requires_grad
    assert not ops.reduce_fused(**arguments | {"fp8_format": "e4m3"}).requires_grad
    with pytest.raises(ValueError, match="needs fp8_format"):
        ops.reduce_fused(**arguments, sf=torch.ones(1))
