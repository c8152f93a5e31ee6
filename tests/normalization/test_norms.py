"""What the norms promise beyond their cases."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cann_ops_tilelang as ops
from cann_ops_tilelang import config, nn
from cann_ops_tilelang.codec.reference import SCALE_FLAGS
from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.normalization import reference

from ..calls import arguments_for, needs_further_kernels
from ..gradients import assert_matches_float64

FUSED = "norm_forward_and_per_token_cast"
BF16 = torch.bfloat16


def test_the_norms_are_pytorchs():
    x, weight, bias = torch.randn(5, 77) + 3, torch.randn(77), torch.randn(77)
    torch.testing.assert_close(ops.layer_norm_fn(x, weight, bias), F.layer_norm(x, (77,), weight, bias, 1e-6))
    out, rstd, norm_input = ops.norm_forward(x, weight, 0.5)
    torch.testing.assert_close(out, F.rms_norm(x, (77,), weight, 0.5))
    assert rstd is None
    assert norm_input is x


def test_the_variance_survives_a_large_mean():
    x = torch.tensor([[4096.0, 4098.0] * 32])
    assert ops.layer_norm_fn(x, torch.ones(64), eps=0.0).tolist() == [[-1.0, 1.0] * 32]


def test_a_pair_is_a_sum_or_a_scale_and_the_results_nest(assert_same):
    x, other, residual = torch.randn(3, 2, 5, 64).bfloat16()
    norm = partial(ops.layer_norm_fn, weight=torch.randn(64).bfloat16())
    assert_same(norm((x, other)), norm(x + other))
    assert_same(norm((x, 0.3)), norm(x * 0.3))
    ((data, sf), y), total = norm(
        x, residual=residual, fmt="e4m3", num_per_channels=32, round_sf=True, return_bf16=True
    )
    assert_same((y, total), norm(x, residual=residual))
    assert_same((data.flatten(0, 1), sf.flatten(0, 1)), ops.per_token_cast(y.flatten(0, 1), "e4m3", 32, round_sf=True))


@pytest.mark.parametrize("name", ["norm_forward", FUSED, "norm_backward"])
def test_widths(name, device):
    is_cpu = device.type == "cpu" and config.thread_state.simulated is None
    for hidden in (1, 15, 17, 127, 129, 2047, 2049, 4100, 9000) if is_cpu else (3856, 3968, 4080, 4096):
        assert checking.faults(cases.OPERATORS[name], arguments_for(name, tokens=3, hidden=hidden), device) == [], (
            hidden
        )


@needs_further_kernels
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"group": 128, "scales": "packed-col"}, marks=pytest.mark.level(2)),
        pytest.param({"group": 16, "scales": "exact", "dtype": "fp32"}, marks=pytest.mark.level(2)),
    ],
    ids=str,
)
def test_the_fused_cast_equals_its_two_steps(options, device, assert_same):
    arguments = arguments_for(FUSED, device, tokens=131, hidden=4064, **options)
    arguments["x"][5, 7] = math.inf
    pair, *_ = ops.norm_forward_and_per_token_cast(**arguments)
    cast = {key: arguments.pop(key) for key in ("fmt", "num_per_channels", *SCALE_FLAGS)}
    assert_same(pair, ops.per_token_cast(ops.norm_forward(**arguments)[0], **cast))


def test_spaced_buffers_are_filled_in_place_and_nothing_between_their_rows(device, assert_same):
    arguments = arguments_for("norm_forward", device, tokens=3, hidden=4064, batches=2)
    expected = ops.norm_forward(**arguments)
    for _ in range(3):  # the last call is a replay
        memory = torch.full((2, 2, 4, 4064 + 32), 7, dtype=BF16, device=device)
        x, residual = memory[0, :, :3, :4064].copy_(arguments["x"]), memory[1, :, :3, 32:].copy_(arguments["residual"])
        results = ops.norm_forward(**arguments | {"x": x, "residual": residual}, out=x[:], residual_out=residual)
        assert results[2] is residual
        assert_same((x.contiguous(), results[1], residual.contiguous()), expected)
        x.fill_(7), residual.fill_(7)
        assert (memory == 7).all()


@pytest.mark.parametrize("offset", [0, 4])
def test_codes_and_scales_may_share_the_rows_of_one_buffer(offset, device, assert_same):
    arguments = arguments_for(FUSED, device, tokens=5, hidden=4064)
    memory = torch.zeros(5, offset + 4064 + 4 * 127, dtype=torch.uint8, device=device)
    data, sf = (
        memory[:, offset : offset + 4064].view(torch.float8_e4m3fn),
        memory[:, offset + 4064 :].view(torch.float32),
    )
    pair, *_ = ops.norm_forward_and_per_token_cast(**arguments, out=(data, sf))
    assert pair[0] is data
    assert_same([each.contiguous() for each in pair], ops.norm_forward_and_per_token_cast(**arguments)[0])


def test_a_compiled_call_works_in_place(assert_same):
    x, residual, weight = *torch.randn(2, 1, 5, 64).bfloat16(), torch.randn(64).bfloat16()
    x, residual, expected = x.clone(), residual.clone(), ops.layer_norm_fn(x, weight, residual=residual)

    def norm(x, residual):
        return ops.layer_norm_fn(x, weight, residual=residual, out=x, residual_out=residual)

    assert_same(torch.compile(norm, fullgraph=True, backend="aot_eager")(x, residual), expected)
    assert_same((x, residual), expected)


SQUARE = torch.ones(64, 64, dtype=BF16)


@pytest.mark.parametrize(
    ("name", "changes", "error", "text"),
    [
        ("norm_forward", {"eps": -1.0}, ValueError, "eps"),
        ("norm_fn", {"weight": torch.ones(64)}, TypeError, "weight"),
        ("norm_forward", {"with_rstd": 1}, TypeError, "with_rstd"),
        ("norm_forward", {"residual": None, "residual_out": SQUARE}, ValueError, "needs a residual"),
        ("norm_forward", {"out": SQUARE.T}, ValueError, "out is written"),
        ("norm_forward", {"out": SQUARE[:1].expand(64, 64)}, ValueError, "out is written"),
        ("norm_forward", {"residual": SQUARE, "out": SQUARE}, ValueError, "out must not overlap residual"),
        (FUSED, {"fmt": "e2m1"}, ValueError, "fmt"),
        (FUSED, {"out_bf16": SQUARE}, ValueError, "with_out_bf16"),
        (FUSED, {"out": (None, torch.ones(64, 2)), "use_tma_aligned_col_major_sf": True}, ValueError, "row by row"),
        ("norm_backward", {"weight": None, "weight_grad": torch.ones(64)}, ValueError, "needs a weight"),
        ("norm_fn", {"x": SQUARE}, ValueError, r"x must have shape \(batch"),
        ("norm_fn", {"out_dtype": torch.float8_e4m3fn}, ValueError, "out_dtype"),
        ("norm_fn", {"do_fp8_cast": True}, ValueError, "num_per_channels"),
        ("layer_norm_fn", {"fmt": "e2m1", "num_per_channels": 32}, ValueError, "fmt"),
        ("layer_norm_fn", {"num_per_channels": 32}, ValueError, "need each other"),
        ("layer_norm_fn", {"residual": None}, ValueError, "need a residual"),
    ],
)
def test_a_bad_argument_is_named(name, changes, error, text):
    with pytest.raises(error, match=text):
        getattr(ops, name)(**arguments_for(name, tokens=64, hidden=64) | changes)
    assert (SQUARE == 1).all()


@pytest.mark.parametrize("is_rms_norm", [False, True])
def test_every_argument_of_the_general_norm_gets_its_gradient(is_rms_norm):
    def norm(function, x, x2, **others):
        return function((x, x2), is_rms_norm=is_rms_norm, **others)

    def scaled(function, x, **others):
        return function(x, eps=1e-6, is_rms_norm=is_rms_norm, x_scale=0.7, out_scale=1.5, **others)[0]

    inputs = {name: torch.randn(2, 3, 40) for name in ("x", "x2", "residual")}
    inputs |= {"weight": torch.randn(40), "bias": torch.randn(40)}
    assert_matches_float64(partial(norm, ops.layer_norm_fn), partial(norm, reference.layer_norm_fn), inputs)
    assert_matches_float64(partial(scaled, ops.norm_fn), partial(scaled, reference.norm_fn), inputs)


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3)], ids=str)
def test_the_layers_gradients_match_float64(leading, device):
    inputs = {name: torch.randn(*leading, 4064).bfloat16() for name in ("x", "residual")}
    inputs["weight"] = torch.randn(4064).bfloat16()
    assert_matches_float64(nn.add_rms_norm, nn.reference.add_rms_norm, inputs, device)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(BF16, marks=pytest.mark.level(2))], ids=str)
@needs_further_kernels
def test_the_module_trains_an_fp32_weight_and_takes_pytorchs_state(dtype, device):
    theirs, ours = torch.nn.RMSNorm(72, 1e-6), nn.RMSNorm(72, device=device)
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())

    def call(module, x, weight):
        return torch.func.functional_call(module, {"weight": weight}, (x,))

    inputs = {"x": torch.randn(5, 72).to(dtype), "weight": ours.weight.detach().cpu()}
    assert_matches_float64(partial(call, ours), partial(call, theirs), inputs, device)


def test_a_layer_saves_one_activation():
    x, residual = torch.randn(2, 5, 64, requires_grad=True)
    for arguments in [(x,), (x, residual)]:
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor, saved=saved: saved.append(tensor.numel()), id):
            nn.RMSNorm(64)(*arguments)
        assert sorted(saved) == [5, 64, 5 * 64]
