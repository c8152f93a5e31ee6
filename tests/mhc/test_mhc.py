import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cann_ops_tilelang as ops
from cann_ops_tilelang import config
from cann_ops_tilelang.evaluation import cases, checking, compare
from cann_ops_tilelang.evaluation.case import map_tensors

CPU = torch.device("cpu")
HEAD_BACKWARD = cases.OPERATORS["mhc_head_compute_mix_backward"]


@given(st.integers(0, 70), st.sampled_from([1, 4, 8]), st.integers(1, 300), st.sampled_from(["forward", "backward"]))
def test_expand_takes_any_shape(tokens, streams, hidden, direction):
    torch.manual_seed(tokens)
    operator = cases.OPERATORS[f"expand_to_mhc_{direction}"]
    assert checking.faults(operator, operator.arguments(tokens=tokens, streams=streams, hidden=hidden), CPU) == []


@given(st.integers(0, 3000), st.sampled_from([3, 4]), st.integers(1, 100))
def test_the_head_takes_any_shape(tokens, streams, partials):
    torch.manual_seed(tokens)
    forward = cases.OPERATORS["mhc_head_compute_mix_forward"]
    assert checking.faults(forward, forward.arguments(tokens, streams), CPU) == []
    assert checking.faults(HEAD_BACKWARD, HEAD_BACKWARD.arguments(tokens, streams, partials=partials), CPU) == []


def test_expanding_copies_every_bit_pattern(device, assert_same):
    x = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).view(-1, 128)
    output = torch.empty(len(x), 4, 128, dtype=x.dtype, device=device)
    ops.expand_to_mhc_forward(x.to(device), output)
    assert_same(output, x.view(torch.int16)[:, None].repeat(1, 4, 1).view(x.dtype))


def test_the_streams_are_added_in_order(device, assert_same):
    columns = [[2.0**24, 1, 1, -(2.0**24)], [1, 1, 2.0**24, -(2.0**24)], [-0.0] * 4, [math.inf, 1, 1, 1]]
    x_grad = torch.empty(1, 128, dtype=torch.bfloat16, device=device)
    ops.expand_to_mhc_backward(torch.tensor(columns).T.repeat(1, 1, 32).bfloat16().to(device), x_grad)
    assert_same(x_grad, torch.tensor([0, 2, -0.0, math.inf]).repeat(1, 32).bfloat16())


def test_the_sigmoid_is_accurate_over_its_whole_range(each_isa):
    logits = torch.cat([torch.linspace(-86, 100, 40001), torch.tensor([-1e30, math.inf, math.nan])]).view(-1, 4)
    mix = torch.empty_like(logits)
    ops.mhc_head_compute_mix_forward(logits, torch.ones(1), torch.zeros(4), mix, 0)
    torch.testing.assert_close(mix, logits.double().sigmoid().float(), rtol=4e-7, atol=0, equal_nan=True)


def test_the_head_matches_autograd():
    arguments = HEAD_BACKWARD.arguments(tokens=1001, partials=3)
    x, scale, base = (arguments[name].double().requires_grad_() for name in ("input_mix", "mhc_scale", "mhc_base"))
    (x * scale + base).sigmoid().backward(arguments["output_mix_grad"].double())
    ops.mhc_head_compute_mix_backward(**arguments)
    assert compare.diff(arguments["input_mix_grad"], x.grad) < 1e-12
    assert compare.diff(arguments["mhc_scale_grad_partial"].sum(0), scale.grad) < 1e-10
    assert compare.diff(arguments["mhc_base_grad_partial"].sum(0), base.grad) < 1e-10


@pytest.mark.parametrize("tokens", [0, 7])
def test_ascend_bounds_the_partials_by_its_cores(tokens):
    arguments = HEAD_BACKWARD.arguments(tokens=tokens, partials=5)
    ops.mhc_head_compute_mix_backward(**arguments)
    with ops.simulate("ascend"):
        config.set_num_ai_cores(2)
        with pytest.raises(ValueError, match="num_vec_cores must not exceed the 4 vector cores"):
            ops.mhc_head_compute_mix_backward(**arguments)


def test_the_first_index_of_comb_is_the_source(device):
    """Stream 0 goes to stream 1, 1 to 2, and so on."""
    residual = torch.arange(1.0, 5).view(1, 1, 4, 1).repeat(1, 1, 1, 64).bfloat16()
    comb, post = torch.eye(4).roll(1, 1).view(1, 1, 4, 4), torch.tensor([0.0, 1, 0, 2]).view(1, 1, 4, 1)
    inputs = torch.full((1, 1, 64), 10).bfloat16(), residual, post, comb
    assert ops.mhc_post_forward(*(tensor.to(device) for tensor in inputs))[0, 0, :, 0].tolist() == [4, 11, 2, 23]


def test_the_final_mix_fills_and_returns_a_given_buffer(assert_same):
    arguments = cases.OPERATORS["mhc_post_forward"].arguments(tokens=5, hidden=77, batch=2)
    for function in (ops.mhc_post_forward, torch.compile(ops.mhc_post_forward, backend="aot_eager", fullgraph=True)):
        out = torch.zeros_like(arguments["residual"])
        assert function(**arguments, out=out).data_ptr() == out.data_ptr()
        assert_same(out, ops.mhc_post_forward(**arguments))
    with pytest.raises(ValueError, match="out must not overlap residual"):
        ops.mhc_post_forward(**arguments, out=arguments["residual"])


@pytest.mark.parametrize(("outputs", "hidden"), [(3, 77), (2, 4500)])
def test_the_recomputation_equals_the_chain(outputs, hidden, assert_same):
    arguments = cases.OPERATORS["mhc_multilayer_recompute"].arguments(6, hidden, outputs=outputs)
    arguments = map_tensors(lambda _, tensor: tensor.unflatten(0, (2, 3)), arguments)
    ops.mhc_multilayer_recompute(**arguments)
    residual, pre, layer_outputs, post, comb, layer_inputs, residuals = arguments.values()
    for layer, layer_input in enumerate(layer_inputs):
        expected = torch.empty(6, hidden, dtype=torch.bfloat16)
        ops.mhc_pre_apply_mix_forward(residual.flatten(0, 1), pre[layer].view(6, 4), expected)
        assert_same(layer_input.flatten(0, 1), expected)
        if layer < outputs:
            residual = ops.mhc_post_forward(layer_outputs[layer], residual, post[layer], comb[layer])
            assert_same(residuals[layer], residual)


def test_sinkhorn_ends_with_the_columns():
    result = torch.empty(50, 4, 4)
    ops.mhc_sinkhorn_forward(3 * torch.randn(50, 4, 4), result, 1, 0)
    torch.testing.assert_close(result.sum(1), torch.ones(50, 4))
    assert (result.sum(2) - 1).abs().max() > 0.1


@pytest.mark.parametrize("repeat", [2, 32, 33, 70])
def test_sinkhorn_goes_back_through_any_number_of_rounds(repeat):
    operator = cases.OPERATORS["mhc_sinkhorn_backward"]
    assert checking.faults(operator, operator.arguments(tokens=40, repeat=repeat, spread=6), CPU) == []


@given(st.integers(0, 70), st.integers(1, 2200), st.sampled_from(["forward", "backward"]))
def test_the_projection_takes_any_shape(tokens, width, direction):
    torch.manual_seed(tokens)
    operator = cases.OPERATORS[f"mhc_gemm_with_sqrsum_{direction}"]
    assert checking.faults(operator, operator.arguments(tokens, width), CPU) == []


def test_the_mixes_refuse_more_than_64_streams():
    with pytest.raises(NotImplementedError, match=r"on the CPU .* at most 64, got 65"):
        ops.mhc_sinkhorn_forward(torch.zeros(1, 65, 65), torch.zeros(1, 65, 65), 1, 0)


@pytest.mark.parametrize("name", ["mhc_post_forward", "mhc_post_backward", "mhc_multilayer_recompute"])
@pytest.mark.level(1)
def test_more_streams_than_are_unrolled(name):
    operator = cases.OPERATORS[name]
    assert checking.faults(operator, operator.arguments(tokens=3, hidden=170, streams=17), CPU) == []


SMALL_STACK = """
import torch
from cann_ops_tilelang import nn

torch.set_num_threads(4)
residual = torch.randn(2048, 4, 256, dtype=torch.bfloat16, requires_grad=True)
sum(result.sum() for result in nn.HyperConnection(256)(residual)).backward()
assert residual.grad.isfinite().all()
"""


@pytest.mark.level(1)
def test_a_layer_trains_on_threads_with_small_stacks(python):
    """The projection's tiles alone are larger than these stacks."""
    result = python("-c", SMALL_STACK, OMP_STACKSIZE="64K")
    assert result.returncode == 0, result.stderr
