"""The rotary embedding: known values, slices, positions out of range, and the layer."""

import math

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import nn
from cann_ops_tilelang.attention import reference
from cann_ops_tilelang.attention.rope import rotary_embedding
from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.testing.params import for_backend
from cann_ops_tilelang.transform import apply_rotary

from ..backends.ascend import kernel_checks as checks

on_accelerators = pytest.mark.parametrize(
    "device", list(map(for_backend, ["ascend-sim", "cuda-sim", "ascend", "cuda"])), indirect=True
)


def eighths(*shape):
    """Their products and sums are exact in fp32, so every back end must give the same bits."""
    return torch.randint(-16, 17, shape) / 8


@pytest.mark.parametrize(
    ("is_neox", "conjugate", "expected"),
    [
        (True, False, [1 * 2 - 3 * 5, 2 * 3 - 4 * 7, 1 * 5 + 3 * 2, 2 * 7 + 4 * 3, 9]),
        (False, False, [1 * 2 - 2 * 5, 1 * 5 + 2 * 2, 3 * 3 - 4 * 7, 3 * 7 + 4 * 3, 9]),
        (False, True, [1 * 2 + 2 * 5, 2 * 2 - 1 * 5, 3 * 3 + 4 * 7, 4 * 3 - 3 * 7, 9]),
    ],
)
def test_known_values(is_neox, conjugate, expected):
    query, table = torch.tensor([[1, 2, 3, 4, 9]]).bfloat16(), torch.tensor([[0.0] * 4, [2, 3, 5, 7]])
    rotary_embedding(torch.tensor([1]), query, None, None, None, 5, table, is_neox, conjugate)
    assert query.tolist() == [expected]


def test_slices_of_one_tensor_are_rotated_in_place_and_the_rest_is_left(device, assert_same):
    fused, table, positions = eighths(2, 9, 7, 192).bfloat16(), eighths(20, 64), torch.arange(3, 12).expand(2, 9)
    actual = fused.to(device, copy=True)
    for function, x in ((apply_rotary, actual), (reference.apply_rotary, fused)):
        for _ in range(3):  # the CPU replays the third
            function(x[:, :, :5, -64:], table.to(x.device), x[:, :, 5:6, -64:], positions.to(x.device), True, False, -3)
    assert_same(actual, fused)


@pytest.mark.level(1, backend="cuda-sim")
def test_one_tensor_may_go_to_a_spaced_buffer_and_the_other_stay(device, assert_same):
    tensors = eighths(9, 5 * 108 + 1).bfloat16(), torch.zeros(9, 2, 120).bfloat16()
    table, positions = eighths(9, 48), torch.randperm(9)
    tensors[0].view(torch.int16)[:, 100] = -2  # a NaN that is not rotated keeps its bits
    actual = [each.to(device, copy=True) for each in tensors]
    for function, (fused, out) in ((rotary_embedding, actual), (reference.rotary_embedding, tensors)):
        query, key, on = fused[:, 1:217].unflatten(1, (2, 108)), fused[:, 217:], fused.device
        function(positions.to(on), query, key, out[..., 3:111], None, 108, table.to(on), True)
    assert_same(actual, tensors)


def test_a_buffers_rows_may_lie_between_those_of_its_input(device, assert_same):
    both, table, positions = eighths(9, 2, 3, 128).bfloat16(), eighths(9, 128), torch.randperm(9)
    actual = both.to(device, copy=True)
    for function, x in ((rotary_embedding, actual), (reference.rotary_embedding, both)):
        function(positions.to(x.device), x[:, 0], None, x[:, 1], None, 128, table.to(x.device), True)
    assert_same(actual, both)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.level(2, backend="cuda-sim")
def test_every_width(neox, device):
    """The width is a constant of a kernel only on CUDA."""
    is_cuda = device.type == "cuda" or ops.config.thread_state.simulated == "cuda"
    for rotated in (2, 16, 24, 32, 96, 126) if is_cuda else range(2, 129, 2):
        arguments = checks.arguments_for("rotary_embedding", tokens=3, size=128, rotated=rotated, neox=neox)
        assert checking.faults(cases.OPERATORS["rotary_embedding"], arguments, device) == [], rotated


@pytest.mark.parametrize(("wrong", "offset"), [(4, 0), (-1, 0), (2**32, 0), (3, 1), (0, -1)])
def test_the_cpu_refuses_a_position_outside_the_table(wrong, offset):
    query, table, positions = torch.ones(2, 1, 4).bfloat16(), torch.zeros(4, 4), torch.tensor([1, 2])
    for _ in range(3):  # a replay must check too
        apply_rotary(query.clone(), table, None, positions, seqlen_offset=offset)
    positions[1] = wrong
    with pytest.raises(ValueError, match=f"positions must have entries from {-offset} to {3 - offset}, got {wrong}"):
        apply_rotary(query, table, None, positions, seqlen_offset=offset)
    assert (query == 1).all()


def test_each_step_of_decoding_takes_its_own_row(assert_same):
    table = eighths(7, 64)
    for offset in range(7):
        query = eighths(1, 3, 64).bfloat16()
        expected = nn.reference.rope(query, table, offset=offset)
        assert_same(nn.rope(query, table, offset=offset), expected)
        apply_rotary(query, table, seqlen_offset=offset)
        assert_same(query, expected)


@on_accelerators
def test_an_accelerator_takes_the_nearest_row(device, assert_same):
    query, table = eighths(4, 1, 64).bfloat16(), eighths(5, 64)
    actual, positions = query.to(device, copy=True), torch.tensor([-(2**63), -3, 2**32 + 1, 2**63 - 1])
    apply_rotary(actual, table.to(device), None, positions.to(device), True, seqlen_offset=2)
    reference.apply_rotary(query, table, None, torch.tensor([0, 0, 4, 4]), True)
    assert_same(actual, query)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"positions": None, "seqlen_offset": 1}, "has 4 rows, but the positions are 1 to 4"),
        ({"positions": None, "seqlen_offset": -1}, "the positions are -1 to 2"),
        ({"cos_sin_cache": torch.zeros(0, 64)}, "needs a row"),
        ({"key": torch.zeros(3, 1, 64).bfloat16()}, r"key must have shape \(4, 1, 64\)"),
        ({"key": torch.zeros(1, 1, 64).bfloat16().expand(4, 1, 64)}, "key is written.*no element twice"),
        ({"query": torch.zeros(4, 1, 3), "key": None, "cos_sin_cache": torch.zeros(4, 3)}, "an even R"),
    ],
)
def test_what_needs_no_values_is_refused_everywhere(changes, message, device):
    arguments = checks.arguments_for("apply_rotary", tokens=4) | changes
    with pytest.raises(ValueError, match=message):
        apply_rotary(**{name: each.to(device) if torch.is_tensor(each) else each for name, each in arguments.items()})


def test_a_key_buffer_needs_a_key():
    with pytest.raises(ValueError, match="key_out must be None"):
        rotary_embedding(**checks.arguments_for("rotary_embedding", tokens=4) | {"key": None})


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("leading", "positions", "interleaved"), [((2, 5), (2, 5), False), ((5,), None, True), ((3, 2, 5), (5,), True)]
)
def test_the_gradient_is_that_of_float64(leading, positions, interleaved, is_compiled):
    x, table = torch.randn(*leading, 3, 40).bfloat16().requires_grad_(), torch.randn(9, 32)
    positions, grad = positions and torch.randint(7, positions), torch.randn_like(x)
    torch.compiler.reset()
    rope = torch.compile(nn.rope, fullgraph=True, dynamic=True, backend="aot_eager") if is_compiled else nn.rope
    wide = x.detach().double().requires_grad_()
    actual, expected = (
        function(own, table, positions, interleaved=interleaved, offset=2)
        for function, own in ((rope, x), (nn.reference.rope, wide))
    )
    actual.backward(grad), expected.backward(grad.double())
    assert diff(actual.detach(), expected.detach().bfloat16()) < 1e-8
    assert diff(x.grad, wide.grad.bfloat16()) < 1e-7


@on_accelerators
def test_the_backward_runs_on_an_accelerator(device, assert_same):
    x, table, positions = eighths(1, 5, 2, 128).bfloat16(), eighths(5, 128), torch.randperm(5)
    grads = []
    for function, on in ((nn.rope, device), (nn.reference.rope, "cpu")):
        leaf = x.to(on, copy=True).requires_grad_()
        grads += torch.autograd.grad(function(leaf, table.to(on), positions.to(on)), leaf, x.flip(1).to(on))
    assert_same(*grads)


def test_derivatives_that_there_are_not_raise():
    x, table = torch.ones(2, 1, 4).bfloat16().requires_grad_(), torch.ones(2, 4)
    (slope,) = torch.autograd.grad(nn.rope(x, table).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        slope.sum().backward()
    with pytest.raises(NotImplementedError, match="no derivative in cos_sin_cache"):
        nn.rope(x, table.requires_grad_())


def test_the_layer_has_the_usual_angles_in_fp32_whatever_its_dtype():
    layer = nn.RotaryEmbedding(4, 5000, base=100.0, interleaved=True, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    angles = 4999, 499.9
    expected = torch.tensor([*map(math.cos, angles), *map(math.sin, angles)])
    assert torch.equal(layer.bfloat16().cos_sin_cache[4999], expected)
    assert layer.state_dict() == {}
    rotated = layer(torch.tensor([[[1, 0, 1, 0, 7]]]).bfloat16(), offset=4999)
    assert torch.equal(rotated.flatten(), torch.tensor([*expected[[0, 2, 1, 3]], 7]).bfloat16())


@pytest.mark.sweep
@pytest.mark.backend("ascend-sim")
def test_beside_tile_kernels(capsys):
    """It has one register for two heads where R is 64, and no gathers, so only the bytes are bounded."""
    comparison = checks.Comparison(bounds_instructions=False)
    for heads, size, neox in ((1, 64, False), (32, 64, True), (128, 64, False), (128, 128, True)):
        parameters = {"tokens": 150, "heads": heads, "size": size, "neox": neox}
        comparison.measure_case("apply_rotary", "transform.apply_rotary", f"{heads}x{size}", 72, **parameters)
    comparison.conclude(capsys)
