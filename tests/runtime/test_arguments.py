"""Refused calls: the error's class, the argument that it names, and that nothing is written."""

import math
import re

import numpy
import pytest
import torch
from torch._subclasses import FakeTensorMode

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation import benchmark, cases
from cann_ops_tilelang.evaluation.case import Case, map_tensors, tensors

each_operator = pytest.mark.parametrize("operator", cases.operators(), ids=lambda operator: operator.name)


def valid_arguments(operator):
    return benchmark.with_tokens(Case(operator, operator.benchmarks[0]), 4).arguments()


def argument_of(name):
    """Return a pattern for a tensor's name in a message. A member of a list may go by that of the list."""
    return re.sub(r"^x\.|\.\d+$", "", name)


def replacing(arguments, target, change):
    return map_tensors(lambda name, tensor: change(tensor) if name == target else tensor, arguments)


def is_free(operator, name, what):
    return what in operator.free.get(name.partition(".")[0], ())


CHANGES = {
    "none": (lambda tensor: None, (TypeError, ValueError)),
    "no tensor": (lambda tensor: tensor.shape, TypeError),
    "dtype": (lambda tensor: torch.zeros(tensor.shape, dtype=torch.float64), TypeError),
    "rank": (lambda tensor: tensor[(None,) * 6], ValueError),
    "device": (lambda tensor: tensor.to("meta"), ValueError),
}


@each_operator
@pytest.mark.parametrize("what", CHANGES)
def test_each_tensor_is_checked(operator, what, assert_same):
    arguments, (change, error) = valid_arguments(operator), CHANGES[what]
    operator.function(**arguments)  # a plan for the valid call must not serve the others
    before = [tensor.clone() for _, tensor in tensors(arguments)]
    for name in [name for name, _ in tensors(arguments) if not is_free(operator, name, what)]:
        with pytest.raises(error, match=f"{argument_of(name)}|device meta"):
            operator.function(**replacing(arguments, name, change))
    assert_same([tensor for _, tensor in tensors(arguments)], before)


@each_operator
def test_a_tensor_that_disagrees_with_the_others_is_refused(operator):
    arguments = valid_arguments(operator)
    sized = {name for name, tensor in tensors(arguments) if tensor.numel() > 1}  # a single number fixes no shape
    for name in [name for name, _ in tensors(arguments) if sized - {name} and not is_free(operator, name, "last size")]:
        with pytest.raises(ValueError, match="must have shape"):
            operator.function(**replacing(arguments, name, lambda tensor: torch.cat([tensor, tensor], -1)))
    assert operator.outputs(arguments, operator.function(**arguments))


@pytest.mark.parametrize(
    "operator", [op for op in cases.operators() if op.writes or op.updates], ids=lambda op: op.name
)
def test_a_written_buffer_must_be_contiguous(operator):
    arguments = valid_arguments(operator)
    for name in filter(operator.changes, dict(tensors(arguments))):
        with pytest.raises(ValueError, match=rf"{argument_of(name)}\S* is written"):
            operator.function(**replacing(arguments, name, lambda tensor: torch.stack([tensor, tensor], -1)[..., 0]))


@pytest.mark.parametrize(
    ("operator", "name", "value", "error"),
    [
        ("engram_gate_fwd", "eps", -1e-9, ValueError),
        ("engram_gate_fwd", "eps", math.nan, ValueError),
        ("engram_gate_fwd", "eps", "0", TypeError),
        ("engram_gate_fwd", "clamp_value", 0, ValueError),
        ("engram_gate_fwd", "save_for_backward", 1, TypeError),
        ("engram_gate_bwd", "clamp_value", math.inf, ValueError),
        ("mhc_head_compute_mix_forward", "mhc_pre_eps", True, TypeError),
        ("mhc_head_compute_mix_forward", "mhc_pre_eps", None, TypeError),
        ("mhc_head_compute_mix_forward", "mhc_pre_eps", -1, ValueError),
        ("mhc_head_compute_mix_forward", "token_block_size", 128, ValueError),
        ("mhc_head_compute_mix_forward", "token_block_size", 2.0, TypeError),
        ("mhc_head_compute_mix_backward", "num_vec_cores", 4.0, TypeError),
        ("mhc_head_compute_mix_backward", "num_vec_cores", 0, ValueError),
        ("mhc_gemm_with_sqrsum_forward", "n_splits", 0, ValueError),
        ("mhc_reduce_partials_and_rmsnorm_forward", "rms_group_size", 0, ValueError),
        ("mhc_reduce_partials_and_rmsnorm_forward", "n_splits", True, TypeError),
        ("mhc_reduce_partials_and_rmsnorm_backward", "rms_eps", -1e-6, ValueError),
        ("mhc_pre_split_mixes_forward", "mhc_post_mult_value", math.inf, ValueError),
        ("mhc_pre_split_mixes_backward", "mhc_post_mult_value", 0, ValueError),
        ("mhc_sinkhorn_forward", "repeat", 0, ValueError),
        ("mhc_sinkhorn_forward", "repeat", 2**31, ValueError),
        ("mhc_sinkhorn_backward", "repeat", 20.0, TypeError),
        ("mhc_sinkhorn_backward", "eps", math.nan, ValueError),
        ("mhc_pre_big_fuse", "sinkhorn_repeat", -1, ValueError),
        ("mhc_pre_big_fuse", "mhc_sinkhorn_eps", -1, ValueError),
        ("mhc_multilayer_recompute", "pre_mix_list", [], ValueError),
        ("mhc_multilayer_recompute", "layer_output_list", [], ValueError),
        ("mhc_multilayer_recompute", "residual_list", (), TypeError),
        ("per_block_cast", "fmt", "e5m2", ValueError),
        ("per_block_cast", "fmt", torch.float8_e4m3fn, TypeError),
        ("per_block_cast", "block_size", 128, TypeError),
        ("per_block_cast", "block_size", (128.0, 128), TypeError),
        ("per_block_cast", "block_size", (128,), ValueError),
        ("per_block_cast", "block_size", (0, 128), ValueError),
        ("per_channel_cast", "round_sf", False, ValueError),
        ("per_channel_cast", "num_per_tokens", -32, ValueError),
        ("per_channel_cast", "num_per_channels", 128, ValueError),
        ("per_token_cast", "x_block_size", (1, 128), ValueError),
        ("per_token_cast", "num_per_channels", 0, ValueError),
        ("per_token_cast", "out", torch.empty(4, 4096), TypeError),
        ("per_block_cast_lossless", "fmt", "e2m1", ValueError),
        ("per_block_cast_lossless", "out_block_size", (1, 48), ValueError),
        ("cast_back", "fmt", "e4m3", ValueError),
        ("cast_back", "x_special_fmt", "e5m6", ValueError),
        ("dynamic_mx_quant", "dst_type", torch.int8, ValueError),
        ("dynamic_mx_quant", "axis", 1.0, TypeError),
        ("dynamic_mx_dequant", "out_dtype", torch.float64, ValueError),
        ("dynamic_mx_dequant", "src_type", torch.float8_e5m2, TypeError),
    ],
)
def test_a_bad_scalar_is_named(operator, name, value, error):
    operator = cases.OPERATORS[operator]
    with pytest.raises(error, match=name):
        operator.function(**valid_arguments(operator) | {name: value})


def test_other_kinds_of_number_are_accepted(assert_same):
    x = torch.randn(4, 256)
    assert_same(ops.per_block_cast(x, "e4m3", [numpy.int64(2), 128]), ops.per_block_cast(x, "e4m3", (2, 128)))
    gate = cases.OPERATORS["engram_gate_fwd"].arguments(tokens=2, hidden=64)
    for one in (True, 1, numpy.float32(1)):
        assert_same(ops.engram_gate_fwd(**gate | {"eps": one}), ops.engram_gate_fwd(**gate | {"eps": 1.0}))


def test_fp4_needs_an_even_width():
    with pytest.raises(ValueError, match="even number of columns"):
        ops.per_token_cast(torch.ones(2, 33), "e2m1", 32)


def test_overlap_is_refused_and_disjoint_views_are_not():
    memory = torch.arange(64.0).view(8, 8)
    ops.expand_to_mhc_forward(memory[:2], memory[2:6].view(2, 2, 8))
    with pytest.raises(ValueError, match="output must not overlap x"):
        ops.expand_to_mhc_forward(memory[:2], memory[1:5].view(2, 2, 8))
    ops.expand_to_mhc_forward(memory[0::7], memory[1:5].view(2, 2, 8))  # the output lies between the input's rows
    assert memory[:, 0].tolist() == [0, 0, 0, 56, 56, 8, 48, 56]
    with pytest.raises(ValueError, match="output must not overlap x"):
        ops.expand_to_mhc_forward(memory[0::4], memory[1:5].view(2, 2, 8))


def test_autograd_notices_a_write_to_a_tensor_that_it_saved():
    weight, x = torch.ones(2, 128, requires_grad=True), torch.ones(2, 128)
    loss = (weight * x).sum()
    ops.per_token_cast_and_cast_back(x, "e4m3", 128)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_default_device_and_dtype_do_not_matter(assert_same):
    x = torch.randn(3, 256)
    pair = ops.per_token_cast(x, "e2m1", 32, round_sf=True)
    expected = ops.per_block_cast_lossless(pair, "e4m3", (1, 32), (1, 128))
    with torch.device("meta"):
        assert_same(ops.per_token_cast(x, "e2m1", 32, round_sf=True), pair)
        actual = ops.per_block_cast_lossless(pair, "e4m3", (1, 32), (1, 128))
    assert_same(actual, expected)


def test_the_refusal_of_an_amd_gpu_names_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with FakeTensorMode(), pytest.raises(ValueError, match="cuda:0, an AMD GPU under ROCm"):
        ops.engram_fused_weight(torch.empty(4, 8, device="cuda"), torch.empty(4, 8, device="cuda"))
