"""What SwiGLU promises beyond its cases."""

import math
from functools import partial

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import config, nn
from cann_ops_tilelang.codec.reference import SCALE_FLAGS
from cann_ops_tilelang.evaluation import benchmark, cases, checking
from cann_ops_tilelang.evaluation.case import Case, everywhere
from cann_ops_tilelang.quant import reference

from ..calls import arguments_for, needs_further_kernels
from ..gradients import assert_matches_float64

FORWARD, BACKWARD = "swiglu_forward_and_per_token_cast", "swiglu_backward_and_per_token_cast"
NAMES = "swiglu_forward", "swiglu_backward", FORWARD, BACKWARD


def test_known_values():
    x, count = torch.tensor([[0.0, 1.0, 100.0, -100.0, 5.0, 2.0, -7.0, 3.0]]), torch.tensor([10, 20, 30, 40])
    y = ops.swiglu_forward(x, "fp32", None, torch.tensor([0.5]), 4.0, 3.0, count)
    expected = [0.0, 2 * 2 / (1 + math.exp(-1)), 2 * -3 * 3 / (1 + math.exp(-3)), 0.0]
    torch.testing.assert_close(y[0], torch.tensor(expected), rtol=3e-7, atol=0)
    assert count.tolist() == [11, 21, 31, 44]  # a value at the clamp is not beyond it


def test_fp32_results_are_within_a_few_ulps_for_every_gate():
    gate = torch.linspace(-87, 100, 200_001)
    y = ops.swiglu_forward(torch.cat([gate, torch.ones_like(gate)])[None], "fp32")[0]
    exact = torch.nn.functional.silu(gate.double())
    # log2(e) in fp32 is off by 1.4e-8, which the gate multiplies.
    assert ((y - exact).abs() <= exact.abs() * (3e-7 + 1.4e-8 * (-gate).clamp(min=0))).all()


@pytest.mark.parametrize("clamp", [None, 0.3])
def test_every_bf16_gate(clamp):
    gate = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(-1, 512)
    x = torch.cat([gate, torch.full_like(gate, 0.25)], 1)
    # Below -87 the sigmoid is subnormal or zero in fp32.
    actual, expected = (
        ops.swiglu_forward(x, "bf16", clamp_value=clamp),
        reference.swiglu_forward(x, "fp32", clamp_value=clamp),
    )
    torch.testing.assert_close(actual.float(), expected, rtol=2**-8 + 1e-6, atol=1e-36, equal_nan=True)


def test_each_half_is_masked_by_its_own_clamp_and_a_value_at_it_passes():
    x = torch.tensor([[2.0, 2.5, 2.0, 2.0, 1.0, -2.5]])
    (x_grad,) = ops.swiglu_backward(x, torch.ones(3), "fp32", clamp_value=2.0)
    assert (x_grad[0] != 0).tolist() == [True, False, True, True, True, False]
    assert x_grad[0, 0] == -x_grad[0, 2]


def test_a_nan_reaches_its_own_result_only(device):
    arguments = arguments_for("swiglu_forward", device, tokens=2, hidden=64, clamp=0.5)
    arguments["x"][0, 3] = arguments["x"][1, 64 + 5] = math.nan
    assert ops.swiglu_forward(**arguments).isnan().nonzero().tolist() == [[0, 3], [1, 5]]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("alignment", [1, 3, 4, 224])
def test_any_alignment(name, alignment, device):
    config.set_token_alignment(alignment)
    arguments = arguments_for(name, tokens=3 * alignment + 9, hidden=64, experts=(0, 3, 0, 5))
    assert checking.faults(cases.OPERATORS[name], arguments, device) == []


@pytest.mark.parametrize("name", NAMES)
def test_widths(name, device):
    step = 1 if name in NAMES[:2] and config.thread_state.simulated != "cuda" else 32
    for hidden in {-(-width // step) * step for width in (1, 15, 17, 127, 129, 511, 513, 1023, 1025, 2047, 2049, 4100)}:
        assert checking.faults(cases.OPERATORS[name], arguments_for(name, tokens=3, hidden=hidden), device) == [], (
            hidden
        )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("ends", [[-5, 3], [2, 1], [2**31 - 1], [-(2**31)]], ids=str)
def test_a_wrong_layout_is_refused_or_stays_within_the_tensors(name, ends, device):
    arguments = arguments_for(name, device, tokens=9, hidden=64)
    call = partial(getattr(ops, name), **arguments, psum_num_tokens_per_expert=torch.tensor(ends, device=device).int())
    if device.type == "cpu" and config.thread_state.simulated is None:
        with pytest.raises(ValueError, match=r"psum_num_tokens_per_expert\[\d\] must lie between"):
            call()
    else:  # a simulator raises at an access out of bounds
        assert all(each.float().isfinite().all() for each in cases.OPERATORS[name].outputs(arguments, call()).values())


@needs_further_kernels
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"group": 128, "scales": "packed-col"}, marks=pytest.mark.level(2)),
        pytest.param({"group": 16, "scales": "exact"}, marks=pytest.mark.level(2)),
    ],
    ids=str,
)
def test_the_fused_casts_equal_their_two_steps(options, device, assert_same):
    def split(name):
        arguments = arguments_for(name, device, tokens=260, hidden=2304, experts=(70, 0, 120), clamp=2.0, **options)
        fused = getattr(ops, name)(**arguments)
        return fused, {key: arguments.pop(key) for key in ("fmt", "num_per_channels", *SCALE_FLAGS)}, arguments

    fused, cast, arguments = split(FORWARD)
    assert_same(fused, ops.per_token_cast(ops.swiglu_forward(**arguments, fmt="fp32"), **cast))
    fused, cast, arguments = split(BACKWARD)
    x, grad = ops.per_token_cast_back(arguments.pop("x"), "fp32", cast["num_per_channels"]), arguments.pop("act_x_grad")
    x_grad, _ = ops.swiglu_backward(x, grad.float(), "fp32", **arguments)
    assert_same(fused[:2], (x_grad.bfloat16(), ops.per_token_cast(x_grad, **cast)))


@pytest.mark.parametrize("fmt", ["e4m3", pytest.param("e2m1", marks=pytest.mark.level(2))])
def test_the_fused_cast_tells_a_tie_from_its_neighbours_in_fp32(fmt, assert_same):
    """A gate of 64 is its own SiLU. Each value is then exact in one row, and an ulp off in the two others."""
    values = torch.arange(0x7F80).short().view(torch.bfloat16).view(32, -1).T.flatten()
    values = torch.cat([values, -values.sort().values, values.repeat_interleave(32)[2**19 - 2**14 : 2**19]])
    x = torch.cat([torch.full_like(values, 64), values]).repeat(3, 1)
    weights = torch.tensor([1 - 2**-24, 1, 1 + 2**-23]) / 64
    cast = {"fmt": fmt, "num_per_channels": 32, "round_sf": True}
    fused = ops.swiglu_forward_and_per_token_cast(x, topk_weights=weights, **cast)
    assert_same(fused, reference.per_token_cast(64 * values.float() * weights[:, None], **cast))


@needs_further_kernels
def test_the_recomputed_result_has_the_forwards_bits(device, assert_same):
    arguments = arguments_for("swiglu_backward", device, tokens=33, hidden=520, clamp=2.0, recompute=True)
    act_out = ops.swiglu_backward(**arguments)[2]
    del arguments["act_x_grad"], arguments["do_recompute"]
    assert_same(act_out, ops.swiglu_forward(**arguments))


@pytest.mark.parametrize(
    ("name", "changes", "error", "text"),
    [
        ("swiglu_forward", {"fmt": "e4m3"}, ValueError, "fmt"),
        ("swiglu_forward", {"x": torch.ones(2, 7)}, ValueError, "even width"),
        ("swiglu_forward", {"topk_weights": None}, ValueError, "routed_scaling_factor"),
        ("swiglu_forward", {"clamp_value": -1.0}, ValueError, "clamp_value"),
        ("swiglu_forward", {"clamped_count": torch.zeros(4).long()}, ValueError, "clamp_value"),
        ("swiglu_forward", {"clamp_value": 1.0, "clamped_count": torch.zeros(4)}, TypeError, "clamped_count"),
        ("swiglu_backward", {"act_x_grad": torch.ones(2, 64)}, TypeError, "act_x_grad"),
        (FORWARD, {"use_packed_ue8m0": True, "round_sf": False}, ValueError, "round_sf"),
        (FORWARD, {"num_per_channels": 0}, ValueError, "num_per_channels"),
        (BACKWARD, {"fmt": "e2m1"}, ValueError, "fmt"),
        (BACKWARD, {"x": reference.per_token_cast(torch.ones(2, 96), "e4m3", 32)}, ValueError, "must divide"),
    ],
)
def test_a_bad_argument_is_named(name, changes, error, text):
    with pytest.raises(error, match=text):
        getattr(ops, name)(**arguments_for(name, tokens=2, hidden=64) | changes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.level(2))], ids=str)
@pytest.mark.parametrize("leading", [(), (2, 3)], ids=str)
def test_the_layers_gradients_match_float64(leading, dtype, device):
    inputs = {"x": torch.randn(*leading, 144).to(dtype), "weights": torch.randn(leading)}
    assert_matches_float64(nn.SwiGLU(1.0), partial(nn.reference.swiglu, clamp_value=1.0), inputs, device)


def test_a_backward_has_its_forwards_alignment():
    x = torch.randn(8, 64, requires_grad=True)
    y = nn.swiglu(x, psum_num_tokens_per_expert=torch.tensor([3, 6], dtype=torch.int32), alignment=4)
    y.sum().backward()
    is_real = [True, True, True, False, True, True, False, False]
    assert y.any(1).tolist() == x.grad.any(1).tolist() == is_real


def test_an_fp32_result_of_bf16_keeps_its_gradient_in_fp32_and_may_be_counted():
    x, count = torch.randn(5, 128).bfloat16().requires_grad_(), torch.zeros(4, dtype=torch.int64)
    grad = torch.randn(5, 64)
    (actual,) = torch.autograd.grad(ops.swiglu_forward(x, "fp32", clamp_value=1.0, clamped_count=count), x, grad)
    (expected,) = ops.swiglu_backward(x.detach().float(), grad, "fp32", clamp_value=1.0)
    assert torch.equal(actual, expected.bfloat16())
    assert count[3] == 5 * 64


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.backend(f"{name}-sim")) for name in ("ascend", "cuda")]
)
def test_each_byte_moves_once(name, backend):
    """No other kernel for the call can move fewer. On Ascend each tile reads its rows' weights."""
    counts = benchmark.count_case(Case(cases.OPERATORS[name], everywhere(tokens=32, hidden=2048)), backend)
    moved = sum(count for key, count in counts.items() if key.endswith("_bytes"))
    assert counts["bytes"] <= moved <= 1.005 * counts["bytes"]
