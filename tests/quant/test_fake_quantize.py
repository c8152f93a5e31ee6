"""`nn.fake_quantize`."""

from functools import partial

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import nn
from cann_ops_tilelang.quant import reference

FP4, FP8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn


def block_trip(fmt, block, **options):
    return lambda x: reference.cast_back(reference.per_block_cast(x, fmt, block, **options), "bf16", block)


def mx_trip(element, **rule):
    def trip(x):
        return reference.dynamic_mx_dequant(*reference.dynamic_mx_quant(x, dst_type=element, **rule), src_type=element)

    return trip


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, block_trip("e4m3", (1, 128))),
        ({"fmt": "e2m1", "block_size": 32, "round_sf": True}, block_trip("e2m1", (1, 32), round_sf=True)),
        ({"block_size": (128, 128)}, block_trip("e4m3", (128, 128))),
        ({"fmt": "fp8-block"}, block_trip("e4m3", (128, 128))),
        ({"fmt": "mxfp8"}, mx_trip(FP8, scale_alg=1)),
        ({"fmt": "mxfp4", "scale_alg": 0}, mx_trip(FP4)),
        ({"fmt": "mxfp4"}, mx_trip(FP4, scale_alg=2, dst_type_max=7)),
    ],
    ids=["default", "e2m1", "blocks", "fp8-block", "mxfp8", "ocp", "mxfp4"],
)
def test_the_values_are_cast_and_the_gradient_is_not(options, expected, assert_same):
    x, grad = torch.randn(2, 128, 200).bfloat16().requires_grad_(), torch.randn(2, 128, 200).bfloat16()
    result = nn.fake_quantize(x, **options)
    assert_same(result.detach(), torch.stack([expected(matrix) for matrix in x.detach()]))
    result.backward(grad)
    assert_same(x.grad, grad)


def rounded_in_place(x):
    y = x * 1
    ops.per_token_cast_and_cast_back(y, "e4m3", 128, True)
    return y


class Squared(torch.nn.Module):
    def __init__(self, rounded):
        super().__init__()
        self.rounded = rounded

    def forward(self, x):
        return self.rounded(3 * x).float().square().sum()


def by_autograd(module, x):
    return torch.autograd.grad(module(x.requires_grad_()), x)[0]


WAYS = {
    "eager": by_autograd,
    "func": lambda module, x: torch.func.grad(module)(x),
    "compiled": lambda module, x: by_autograd(torch.compile(module, backend="aot_eager", fullgraph=True), x),
    "exported": lambda module, x: by_autograd(torch.export.export(module, (x,)).module(), x),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "rounded",
    [
        nn.fake_quantize,
        partial(nn.fake_quantize, fmt="mxfp4"),
        partial(nn.fake_quantize, fmt="nvfp4"),
        rounded_in_place,
    ],
    ids=["e4m3", "mx", "nvfp4", "in-place"],
)
def test_the_gradient_is_that_at_the_rounded_values(rounded, way, assert_same):
    x = torch.randn(3, 256).bfloat16()
    assert not torch.equal(rounded(3 * x), 3 * x)
    assert_same(WAYS[way](Squared(rounded), x.clone()), 3 * (2 * rounded(3 * x)))


@pytest.mark.parametrize("shape", [(64,), (0, 64), (2, 0, 64)], ids=str)
@pytest.mark.parametrize("fmt", ["e4m3", "mxfp4", "nvfp4"])
def test_any_leading_sizes(shape, fmt):
    x = torch.full(shape, 3.0).bfloat16()
    assert torch.equal(nn.fake_quantize(x, fmt), x)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (torch.ones(4, 32), {"fmt": "int8"}, ValueError, "fmt must"),
        (torch.ones(4, 32).double(), {}, TypeError, "x must"),
        (torch.ones(4, 32), {"scale_alg": 1}, ValueError, "for the MX formats"),
        (torch.ones(()), {}, ValueError, "x must"),
        (torch.ones(4, 32), {"fmt": "mxfp8", "block_size": (1, 32)}, TypeError, "block_size must be an int"),
        (torch.ones(4, 32), {"block_size": 0}, ValueError, "block_size"),
        (torch.ones(2, 4, 32), {"block_size": (8, 32)}, ValueError, "would span two matrices"),
    ],
)
def test_bad_arguments_are_named(x, options, error, message):
    with pytest.raises(error, match=message):
        nn.fake_quantize(x, **options)
