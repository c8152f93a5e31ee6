import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cann_ops_tilelang as ops
from cann_ops_tilelang.engram import reference
from cann_ops_tilelang.evaluation import cases, checking, compare
from cann_ops_tilelang.evaluation.case import map_tensors

FORWARD, BACKWARD = cases.OPERATORS["engram_gate_fwd"], cases.OPERATORS["engram_gate_bwd"]


def on(device, arguments):
    return map_tensors(lambda _, tensor: tensor.to(device), arguments)


@given(st.integers(0, 70), st.sampled_from([1, 3, 4]), st.integers(8, 300), st.sampled_from([FORWARD, BACKWARD]))
def test_any_shape(tokens, streams, hidden, operator):
    torch.manual_seed(tokens)
    arguments = operator.arguments(tokens=tokens, streams=streams, hidden=hidden)
    assert checking.faults(operator, arguments, torch.device("cpu")) == []


@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("clamp_value", [1e-6, 0.5])
def test_the_training_sequence_matches_autograd(residual, clamp_value):
    x, kv, grad = torch.randn(37, 4, 100), torch.randn(37, 5, 100), torch.randn(37, 4, 100)
    weights = torch.randn(4, 100), torch.randn(4, 100)
    leaves = [tensor.double().requires_grad_() for tensor in (x, kv, *weights)]
    output = reference.engram_gate_fwd(*leaves[:2], leaves[2] * leaves[3], 1e-6, clamp_value, residual=residual)[0]
    output.backward(grad.double())

    fused = ops.engram_fused_weight(*weights)
    statistics = ops.engram_gate_fwd(x, kv, fused, 1e-6, clamp_value, residual=residual)[1:]
    *gradients, partial = ops.engram_gate_bwd(grad, x, kv, fused, *statistics, clamp_value, residual=residual)
    gradients += torch.zeros(4, 100), torch.zeros(4, 100)
    ops.engram_grad_w_reduce(partial, *weights, *gradients[2:])
    assert max(compare.diff(gradient, leaf.grad) for gradient, leaf in zip(gradients, leaves, strict=True)) < 1e-10


def test_a_token_has_the_same_bits_in_any_batch(device, assert_same):
    arguments = on(device, FORWARD.arguments(tokens=157, hidden=128))
    together = ops.engram_gate_fwd(**arguments)
    alone = ops.engram_gate_fwd(**arguments | {name: arguments[name][99:100] for name in ("hidden_states", "kv")})
    assert_same(alone, [result[99:100] for result in together])
    assert_same(ops.engram_gate_fwd(**arguments, save_for_backward=False), (together[0], None, None, None, None))


def test_the_gate_jumps_at_zero_and_passes_nan_on(device):
    x = torch.zeros(4, 4, 128, dtype=torch.bfloat16)
    x[:, :, 0] = torch.tensor([0, 1e-3, -1e-3, math.nan])[:, None]
    x[:, :, 1] = 1
    weight = torch.zeros(4, 128)
    weight[:, 0] = 1
    arguments = {"hidden_states": x, "kv": torch.ones(4, 640, dtype=torch.bfloat16), "weight_fused": weight}
    output, _, gate, *_ = ops.engram_gate_fwd(**on(device, arguments), eps=1e-20, clamp_value=0.25)
    expected = torch.tensor([0, 0.5, -0.5, math.nan]).sigmoid()
    torch.testing.assert_close(gate[:, 0].cpu(), expected, equal_nan=True)
    assert output.isnan().flatten(1).all(1).tolist() == [False, False, False, True]


def test_the_hash_of_known_ngrams(device):
    """The hashes are 3 ^ 10 = 9 and 9 ^ 21 = 28, and -3 for both lengths of the second token."""
    ids = torch.tensor([[1, 2, 3], [-1, 0, 0]], dtype=torch.int32)
    sizes, offsets = torch.tensor([[[5, 7], [11, 13]]]).int(), torch.tensor([[0, 5, 12, 23]]).int()
    indices = ops.engram_hash(*(tensor.to(device) for tensor in (ids, torch.tensor([[3, 5, 7]]), sizes, offsets)))
    assert indices.tolist() == [[[4, 7, 18, 25], [2, 9, 20, 33]]]


@pytest.mark.parametrize("size", [0, -1])
def test_the_cpu_refuses_a_table_without_rows(size):
    arguments = cases.OPERATORS["engram_hash"].arguments(tokens=3)
    for _ in range(3):  # a plan of the valid call must not skip the check
        ops.engram_hash(**arguments)
    arguments["vocab_sizes"][0, 1, 2] = size
    with pytest.raises(ValueError, match="vocab_sizes"):
        ops.engram_hash(**arguments)
