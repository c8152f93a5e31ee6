"""MX quantization against fixed vectors and torchao. The vectors named `trap_*` pin mistakes that ports have made."""

import builtins
import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends.allocation import allocating_with
from cann_ops_tilelang.evaluation import cases, checking, timing
from cann_ops_tilelang.evaluation.fences import Fences
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.quant.cases.mx import TYPE_NUMBERS
from cann_ops_tilelang.quant.cases.values import values

VECTORS = json.loads((Path(__file__).parent / "data/mx.json").read_bytes())
each_vector = pytest.mark.parametrize("vector", VECTORS["cases"], ids=lambda vector: vector["name"])


def options_of(vector):
    options = dict(vector["args"])
    fmt = options.pop("dst")
    return options | {"dst_type": TYPE_NUMBERS.get(fmt, fmt)}


def input_of(vector):
    dtype, data = getattr(torch, vector["dtype"]), bytearray.fromhex(vector["x_hex"])
    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(vector["shape"])


def assert_matches(vector, results):
    for name, result in zip(("data", "scale"), results, strict=True):
        assert list(result.shape) == vector[f"{name}_shape"]
        assert result.is_contiguous()
        assert result.cpu().view(torch.uint8).numpy().tobytes().hex() == vector[f"{name}_hex"]


@each_vector
@pytest.mark.level(1, backend="ascend-sim")
@pytest.mark.level(1, backend="cuda-sim")
@pytest.mark.level(1, backend="cpu")
def test_vectors(vector, device):
    """The outputs start dirty, so padding that is not written shows."""
    fences = Fences()
    with allocating_with(fences.empty):
        assert_matches(vector, ops.dynamic_mx_quant(fences.place(input_of(vector), device), **options_of(vector)))
    assert fences.are_intact()


@each_vector
def test_vectors_in_the_reference(vector):
    assert_matches(vector, reference.dynamic_mx_quant(input_of(vector), **options_of(vector)))


@pytest.mark.parametrize("vector", VECTORS["invalid"], ids=lambda vector: vector["name"])
@pytest.mark.parametrize("library", [ops, reference], ids=["kernel", "reference"])
def test_invalid_calls(vector, library):
    with pytest.raises(getattr(builtins, vector["error"]), match="must"):
        library.dynamic_mx_quant(
            torch.zeros(vector["shape"], dtype=getattr(torch, vector["dtype"])), **options_of(vector)
        )


@pytest.mark.parametrize("dst_type", [35, 36, 40, 41, True, "e4m3", None])
def test_other_type_numbers_are_refused(dst_type):
    with pytest.raises((ValueError, TypeError), match="dst_type"):
        ops.dynamic_mx_quant(torch.zeros(32), dst_type=dst_type)


def test_a_nan_range_is_refused():
    for scale_alg in (0, 2):
        with pytest.raises(ValueError, match="dst_type_max"):
            ops.dynamic_mx_quant(torch.zeros(32), scale_alg=scale_alg, dst_type_max=math.nan)


@pytest.mark.parametrize(
    "names", [(torch.float8_e4m3fn, 24, 292), (torch.float8_e5m2, 23, 291), (torch.float4_e2m1fn_x2, 296)], ids=str
)
def test_a_format_has_several_names(names, assert_same):
    x = torch.randn(3, 64).bfloat16()
    y, mxscale = reference.dynamic_mx_quant(x, dst_type=names[-1])
    restored = reference.dynamic_mx_dequant(y, mxscale, src_type=names[-1])
    for name in names:
        assert_same(ops.dynamic_mx_quant(x, dst_type=name, scale_alg=None), (y, mxscale))
        assert_same(
            ops.dynamic_mx_dequant(y.view(names[0]), mxscale.view(torch.float8_e8m0fnu), src_type=name), restored
        )


@pytest.mark.level(1, backend="ascend-sim")
def test_dequantizing_by_hand(device):
    y = torch.tensor([[0x21] * 16, [0x77] * 16, [0x00] * 16], dtype=torch.uint8)
    mxscale = torch.tensor([[[0, 0xFF]], [[254, 0xFF]], [[0xFF, 0]]], dtype=torch.uint8)  # the padding is not read
    result = ops.dynamic_mx_dequant(y.to(device), mxscale.to(device), out_dtype=torch.float32)
    assert result[:2, :2].tolist() == [[2.0**-128, 2.0**-127], [math.inf, math.inf]]
    assert result[2].isnan().all()


def test_scales_may_start_at_an_odd_address(assert_same):
    y, mxscale = ops.dynamic_mx_quant(torch.randn(3, 64).bfloat16())
    shifted = torch.cat([mxscale.new_zeros(1), mxscale.flatten()])[1:].view_as(mxscale)
    assert_same(ops.dynamic_mx_dequant(y, shifted), ops.dynamic_mx_dequant(y, mxscale))


@given(st.data(), st.sampled_from(["dynamic_mx_quant", "dynamic_mx_dequant"]), st.sampled_from(["e4m3", "e2m1"]))
def test_any_shape_and_axis(data, name, fmt):
    shape = data.draw(st.lists(st.integers(0, 4), max_size=4))
    axis = data.draw(st.integers(0, len(shape)))
    shape.insert(axis, data.draw(st.integers(0, 200)))
    shape[-1] += shape[-1] % 2 if fmt == "e2m1" else 0
    torch.manual_seed(sum(shape))
    operator = cases.OPERATORS[name]
    arguments = operator.arguments(shape=shape, fmt=fmt, axis=axis, fill="wide")
    layout = data.draw(st.sampled_from(["dense", "spaced", "transposed"]))
    assert checking.faults(operator, arguments, torch.device("cpu"), layout) == []


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("mode", ["FLOOR", "RCEIL"])
@pytest.mark.parametrize("dst_type", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2], ids=str)
def test_results_equal_torchaos(dst_type, mode, dtype):
    """The input is finite. Blocks whose scale byte is 0 are left out: torchao does not divide those by 2^-127."""
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = torch.cat([values((2000, 128), dtype, "wide"), values((500, 128), dtype, "normal")])
    scale_alg = 0 if mode == "FLOOR" else 2 if dst_type == torch.float4_e2m1fn_x2 else 1
    y, mxscale = ops.dynamic_mx_quant(x, dst_type=dst_type, scale_alg=scale_alg)
    their_scales, their_y = mx.to_mx(x, dst_type, 32, mx.ScaleCalculationMode[mode])
    compared = mxscale.flatten() > 0
    assert compared.float().mean() > 0.85
    assert torch.equal(mxscale.flatten()[compared], their_scales.view(torch.uint8).flatten()[compared])
    ours, theirs = (codes.view(torch.uint8).view(len(compared), -1)[compared] for codes in (y, their_y))
    assert torch.equal(ours, theirs)


@pytest.mark.benchmark
@pytest.mark.parametrize("axis", [1, 0])
@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
@pytest.mark.parametrize("name", ["dynamic_mx_quant", "dynamic_mx_dequant"])
def test_speed_beside_torchao(name, fmt, axis, benchmark_record):
    """torchao has only the last axis. For axis 0 it gets a transposed copy, which is made outside its time."""
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    dtype = {"e4m3": torch.float8_e4m3fn, "e2m1": torch.float4_e2m1fn_x2}[fmt]
    x = values((4096, 7168), "bf16", "normal")
    ours = partial(ops.dynamic_mx_quant, x, axis=axis, dst_type=dtype)
    theirs = partial(mx.to_mx, x if axis == 1 else x.T.contiguous(), dtype, 32)
    pair = ours()
    if name == "dynamic_mx_dequant":
        ours = partial(ops.dynamic_mx_dequant, *pair, axis=axis, src_type=dtype)
        theirs = partial(mx.to_dtype, *reversed(theirs()), dtype, 32, torch.bfloat16)
    copy = timing.copy_of(sum(tensor.nbytes for tensor in (x, *pair)), x.device)
    seconds = timing.time_in_turns({"ours": ours, "theirs": theirs, "copy": copy}, timing.ROUNDS)
    benchmark_record(
        kernel=name,
        operation="beside torchao",
        params={"shape": tuple(x.shape), "fmt": fmt, "axis": axis},
        time_us=seconds["ours"] * 1e6,
        share_of_copy=seconds["copy"] / seconds["ours"],
        extras={"speedup": round(seconds["theirs"] / seconds["ours"], 1)},
    )
