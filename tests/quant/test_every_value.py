"""Every 16-bit value through each encoder, and every code and scale through each decoder."""

import functools

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.codec.formats import E4M3, E5M2
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.quant.cases.mx import TYPE_NUMBERS

pytestmark = [pytest.mark.level(1, backend=backend) for backend in ("ascend-sim", "cuda-sim", "cuda")]
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def every_value(dtype):
    return torch.arange(2**16).to(torch.int16).view(dtype)


@functools.cache
def blocks_of_every_value(dtype):
    """Return rows of 32 in which each value is the maximum once, and an element under maxima of many sizes.

    An element's code depends on its mantissa and on how far its exponent is below the maximum's, so each value meets
    the distances at which it is at the top of a format, and at each format's subnormals and underflow.
    """
    values, generator = every_value(dtype), torch.Generator().manual_seed(0)
    rows = [(values.float()[:, None] * torch.rand(2**16, 32, generator=generator).mul(2).sub(1)).to(dtype)]
    rows[0][torch.arange(2**16), torch.arange(2**16) % 32] = values
    runs = values.view(-1, 16)
    for distance in (0, 1, 2, 3, 4, 5, 15, 16, 17, 18, 19, 30, 31, 32, 33):
        maxima = (runs.float().abs().amax(1, keepdim=True) * 2.0**distance).clamp_max(torch.finfo(dtype).max)
        rows.append(torch.cat([runs, maxima.to(dtype).expand(-1, 16)], 1))
    return torch.cat(rows)


@each_dtype
@pytest.mark.parametrize(
    ("fmt", "options"),
    [
        ("e4m3", {}),
        ("e4m3", {"scale_alg": 1}),
        ("e5m2", {}),
        ("e5m2", {"scale_alg": 1}),
        ("e2m1", {}),
        ("e2m1", {"scale_alg": 2, "round_mode": "round"}),
        ("e2m1", {"scale_alg": 2, "dst_type_max": 7.3, "round_mode": "floor"}),
        ("e1m2", {}),
        ("e1m2", {"round_mode": "round"}),
        ("e1m2", {"round_mode": "floor"}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(map(str, value.values())),
)
@pytest.mark.level(1)
def test_mx_encoders(fmt, options, dtype, encoder_device, assert_same):
    x = blocks_of_every_value(dtype).view(-1, 2048)
    options = {"dst_type": TYPE_NUMBERS[fmt], **options}
    assert_same(ops.dynamic_mx_quant(x.to(encoder_device), **options), reference.dynamic_mx_quant(x, **options))


@each_dtype
@pytest.mark.parametrize("fmt", TYPE_NUMBERS)
@pytest.mark.level(1)
def test_mx_encoders_off_the_last_axis(fmt, dtype, device, assert_same):
    x, options = blocks_of_every_value(dtype).T.contiguous(), {"dst_type": TYPE_NUMBERS[fmt], "axis": 0}
    assert_same(ops.dynamic_mx_quant(x.to(device), **options), reference.dynamic_mx_quant(x, **options))


@pytest.mark.parametrize("round_sf", [False, True])
@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
@pytest.mark.level(1)
def test_block_encoders(fmt, round_sf, encoder_device, assert_same):
    x = blocks_of_every_value(torch.bfloat16).view(-1, 2048)
    actual = ops.per_token_cast(x.to(encoder_device), fmt, 32, round_sf=round_sf)
    assert_same(actual, reference.per_token_cast(x, fmt, 32, round_sf=round_sf))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.level(1))], ids=["bf16", "fp16"]
)
@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
def test_given_scales(fmt, dtype, each_isa, assert_same):
    """Powers of two up to 2^±95 keep bf16 in 16-bit lanes. The other scales do not."""
    x = every_value(dtype).view(-1, 128)
    for scale in (1, 2.0**-95, 2.0**95, 2.0**-96, 2.0**96, 2.0**-126, 2.0**127, 3, -1):
        sf = torch.full((4, 1), scale, dtype=torch.float32)
        actual = ops.per_block_cast_with_precomputed_sf(x, fmt, (128, 128), sf)
        assert_same(actual, reference.per_block_cast_with_precomputed_sf(x, fmt, (128, 128), sf))


def each_alone(values, filler):
    """Return a row for each value. The CPU converts up to 64 at once, and all by a slower way if one is unusual."""
    rows = torch.full((len(values), 64), filler, dtype=values.dtype)
    rows[torch.arange(len(values)), torch.arange(len(values)) % 64] = values
    return rows


@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
def test_each_value_among_usual_ones(fmt, each_isa, assert_same):
    x = each_alone(every_value(torch.bfloat16), 0).view(-1, 128)
    for scale in (1, 2.0**95):
        sf = torch.full((len(x) // 128, 1), scale, dtype=torch.float32)
        actual = ops.per_block_cast_with_precomputed_sf(x, fmt, (128, 128), sf)
        assert_same(actual, reference.per_block_cast_with_precomputed_sf(x, fmt, (128, 128), sf))


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
@pytest.mark.level(1)
def test_each_code_and_each_small_value_among_usual_ones(fmt, each_isa, assert_same):
    y, number = each_alone(torch.arange(256).to(torch.uint8), 0x40), TYPE_NUMBERS[fmt]
    mxscale = torch.tensor([32, 222], dtype=torch.uint8).repeat(256, 1, 1)
    actual = ops.dynamic_mx_dequant(y, mxscale, src_type=number)
    assert_same(actual, reference.dynamic_mx_dequant(y, mxscale, src_type=number), decodes=True)
    x = each_alone(every_value(torch.bfloat16)[0x2C00:0x3F80], 1)
    assert_same(ops.dynamic_mx_quant(x, dst_type=number), reference.dynamic_mx_quant(x, dst_type=number))


@each_dtype
@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
@pytest.mark.level(1)
def test_round_trips(fmt, dtype, device, assert_same):
    x = blocks_of_every_value(dtype).view(-1, 2048).clone()
    actual = x.to(device, copy=True)
    ops.per_token_cast_and_cast_back(actual, fmt, 32)
    reference.per_token_cast_and_cast_back(x, fmt, 32)
    assert_same(actual, x, decodes=True)


@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
@pytest.mark.level(2)
def test_round_trips_under_powers_of_two(fmt, each_isa, assert_same):
    """A tile stays in 16-bit lanes only if all its scales are moderate, so the second matrix has no others."""
    blocks = blocks_of_every_value(torch.bfloat16)
    peaks = blocks.float().abs().amax(1)
    for rows in (blocks, blocks[(peaks > 2.0**-80) & (peaks < 2.0**95)]):
        actual, x = (rows[: len(rows) // 3 * 3].view(-1, 96).clone() for _ in range(2))
        ops.per_token_cast_and_cast_back(actual, fmt, 32, True)
        reference.per_token_cast_and_cast_back(x, fmt, 32, True)
        assert_same(actual, x, decodes=True)


@pytest.mark.parametrize("tensor_scale", [1, 0.003, 1.0039, 1.3307, 2.0**-90 * 1.7, 2.0**100 * 1.1])
def test_every_e2m1_code_under_every_e4m3_scale(tensor_scale, each_isa, assert_same):
    """Each row has one scale, since one that is zero, negative or NaN sends its whole row the slower way."""
    data = torch.arange(256).to(torch.int8).repeat(256, 1)
    sf = torch.arange(256).to(torch.uint8)[:, None].repeat(1, 32).view(torch.float8_e4m3fn)
    arguments = (data, sf), "bf16", torch.tensor([tensor_scale], dtype=torch.float32)
    assert_same(ops.nvfp4_cast_back(*arguments), reference.nvfp4_cast_back(*arguments), decodes=True)


@pytest.mark.level(2)
@pytest.mark.parametrize("factor", [1, 1.0625, 1.5])
def test_every_finite_code_cast_again_far_below_its_blocks_maximum(factor, assert_same):
    """Under a power of two no code has to be rounded unless it becomes subnormal. Under the other scales it may."""
    codes = torch.arange(256).to(torch.uint8).repeat(24, 1)
    codes[:, 127::128] = 0
    sf = factor * torch.exp2(-torch.arange(24.0))[:, None].repeat(1, 256)
    sf[:, 126::128] = factor
    pair, options = (codes.view(torch.float8_e4m3fn), sf), {"x_block_size": (1, 1), "round_sf": True}
    assert_same(
        ops.per_token_cast(pair, "e4m3", 128, **options), reference.per_token_cast(pair, "e4m3", 128, **options)
    )


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("fmt", TYPE_NUMBERS)
@pytest.mark.level(1)
def test_every_code_under_every_scale(fmt, out_dtype, encoder_device, assert_same):
    y = torch.arange(256).to(torch.uint8).repeat(256, 1)
    mxscale = torch.arange(256).to(torch.uint8)[:, None, None].repeat(1, 8 if "m1" in fmt or "e1" in fmt else 4, 2)
    options = {"src_type": TYPE_NUMBERS[fmt], "out_dtype": out_dtype}
    actual = ops.dynamic_mx_dequant(y.to(encoder_device), mxscale.to(encoder_device), **options)
    assert_same(actual, reference.dynamic_mx_dequant(y, mxscale, **options), decodes=True)


@pytest.mark.parametrize("element", [E4M3, E5M2], ids=lambda element: element.name)
def test_the_reference_agrees_with_pytorchs_8_bit_floats(element, assert_same):
    codes = torch.arange(256).to(torch.uint8)
    assert_same(reference.decode(codes, element), codes.view(element.float_dtype).double(), decodes=True)
    values = every_value(torch.float16)
    values = values[values.abs() <= element.largest]
    assert_same(reference.encode(values, element), values.to(element.float_dtype).view(torch.uint8))
