"""NVFP4, and e4m3 scales in the token casts: known bytes and properties."""

import math

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import config, nn
from cann_ops_tilelang.quant import reference

E4M3, ONE = torch.float8_e4m3fn, torch.tensor(1.0)
both = pytest.mark.parametrize("library", [ops, reference], ids=["kernel", "reference"])


def groups(*starts):
    """Return a row with a group of 16 for each list of first values."""
    return torch.tensor([[value for start in starts for value in (*start, *[0.0] * (16 - len(start)))]]).bfloat16()


def stored(tensor):
    return tensor.flatten().view(torch.uint8).tolist()


def squared_errors(x, **options):
    tensor_scale = ops.nvfp4_tensor_scale(x)
    values = reference.nvfp4_cast_back(ops.nvfp4_cast(x, tensor_scale, **options), "fp32", tensor_scale)
    return (values.double() - x.double()).square().view(-1, 16).sum(1)


@both
def test_the_nearest_scale_may_be_too_small_and_is_never_zero(library):
    """6.25 / 6 rounds down to 1, and 1e6 / 6 saturates."""
    x = groups([6.25, -3, 0.25], [], [1e6], [math.inf, 1]) / 4
    data, sf = library.nvfp4_cast(x, ONE / 4, search=False)
    assert (stored(sf), sf.dtype) == ([0x38, 0x01, 0x7E, 0x7F], E4M3)
    assert [stored(data)[k : k + 2] for k in (0, 8, 16, 24)] == [[0xD7, 0], [0, 0], [7, 0], [0, 0]]
    values = library.nvfp4_cast_back((data.view(torch.uint8), sf), "bf16", ONE / 4)[0]
    assert (values[[0, 1, 2, 32]].tolist(), values.isnan().tolist()) == (
        [1.5, -0.75, 0, 672],
        [False] * 48 + [True] * 16,
    )


@both
def test_the_search_finds_a_scale_that_is_exact(library):
    """Under the nearest scale, 1, the 4.5 lies between two codes. Under 1.5 the values are 4, 3 and 0.5."""
    x = groups([6, 4.5, -0.75])
    data, sf = library.nvfp4_cast(x, ONE)
    assert (sf.item(), ops.unpack_from_e2m1fn_x2(data)[0, :3].tolist()) == (1.5, [4, 3, -0.5])


@both
@pytest.mark.parametrize(("factors", "value"), [([1, 1], 5.625), ([1000, 1], 6), ([1, 1000], 5.25)])
def test_the_search_serves_the_column_that_matters(library, factors, value):
    """6 and 5.25 get the same code."""
    pair = library.nvfp4_cast(groups([6, 5.25]), ONE, importance=groups(factors)[0].float())
    assert library.nvfp4_cast_back(pair, "bf16", ONE)[0, :2].tolist() == [value, value]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_importance_is_the_cube_of_a_columns_peak_over_its_geometric_mean(dtype):
    columns = [[3, -3, 3, 3], [1, 1, -1, 16], [0, 1, math.nan, -4], [0, 0, math.inf, 0], [2**-14] * 3 + [2**15]]
    weight = torch.tensor(columns, dtype=dtype, requires_grad=True).T
    importance = ops.nvfp4_importance(weight)
    assert (importance.tolist(), importance.requires_grad) == ([1, 512, 8, 1, 2**30], False)
    assert ops.nvfp4_importance(weight[:0]).tolist() == [1] * 5


def test_the_search_is_within_2_percent_of_trying_every_scale():
    x = torch.randn(64, 512).bfloat16()
    searched, nearest = squared_errors(x), squared_errors(x, search=False)
    steps = torch.arange(1, 127, dtype=torch.uint8).view(E4M3).double() * ops.nvfp4_tensor_scale(x)
    sizes = x.double().abs().view(-1, 16, 1)
    distances = (sizes - size * steps for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
    least = torch.stack([distance.square() for distance in distances]).amin(0).sum(1).amin(1)
    assert (searched <= nearest * (1 + 1e-5)).all()
    assert least.sum() <= searched.sum() * (1 + 1e-9) < min(1.02 * least.sum(), 0.76 * nearest.sum())


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1792, 1], 1),
        ([-1800], 2),
        ([math.nan, -math.inf, 7], 2.0**-8),
        ([0], 2.0**-100),
        ([], 2.0**-100),
        ([3e38], 2.0**118),
    ],
)
def test_the_tensor_scale_is_a_power_of_two_for_the_finite_values(values, expected):
    scale = ops.nvfp4_tensor_scale(torch.tensor(values, dtype=torch.bfloat16, requires_grad=True))
    assert (scale.item(), scale.shape, scale.dtype, scale.requires_grad) == (expected, (), torch.float32, False)


def test_a_shared_tensor_scale_changes_no_value_of_fake_quantize(assert_same):
    x, grad = torch.randn(2, 9, 96).bfloat16().requires_grad_(), torch.randn(2, 9, 96).bfloat16()
    shared = 8 * ops.nvfp4_tensor_scale(x)
    result = nn.fake_quantize(x, "nvfp4")
    matrix = x.detach().view(18, 96)
    pair = reference.nvfp4_cast(matrix, shared, importance=ops.nvfp4_importance(matrix))
    expected = reference.nvfp4_cast_back(pair, "bf16", shared)
    assert_same(result.detach(), expected.view_as(x))
    result.backward(grad)
    assert_same(x.grad, grad)


def test_every_e4m3_scale_is_read(device, assert_same):
    """The CPU reads a long row of scales in vectors, and a short one singly."""
    sf = torch.arange(256).to(torch.uint8).view(E4M3)
    for scales in (sf.view(2, 128), sf.view(64, 4)):
        data = torch.randint(-128, 128, (len(scales), 8 * scales.shape[1]), dtype=torch.int8)
        expected = (ops.unpack_from_e2m1fn_x2(data) * (scales.float() * 0.75).repeat_interleave(16, 1)).bfloat16()
        actual = ops.nvfp4_cast_back((data.to(device), scales.to(device)), "bf16", ONE.to(device) * 0.75)
        assert_same(actual, expected, decodes=True)


def test_e4m3_scales_have_a_clamp_of_their_own():
    x = groups([]).expand(3, 16)
    config.set_amax_clamp_for_quant("e2m1", 600)
    assert ops.per_token_cast(x, "e2m1", 16, None, True, use_e4m3_sf=True)[1].tolist() == [[2.0**-9]] * 3
    config.set_amax_clamp_for_quant("e2m1", 12, use_e4m3_sf=True)
    assert (config.get_amax_clamp_for_quant("e2m1", True), config.get_amax_clamp_for_quant("e2m1")) == (12, 600)
    assert ops.per_token_cast(x, "e2m1", 16, None, True, use_e4m3_sf=True)[1].tolist() == [[2]] * 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, _: ops.per_token_cast(x, "e2m1", 16, round_sf=True, use_e4m3_sf=True), ValueError, "round_sf"),
        (
            lambda x, _: ops.per_token_cast(x, "e2m1", 16, use_packed_ue8m0=True, use_e4m3_sf=True),
            ValueError,
            "round_sf",
        ),
        (
            lambda x, sf: ops.per_token_cast_with_precomputed_sf(x, "e2m1", 16, sf, round_sf=True),
            ValueError,
            "round_sf",
        ),
        (
            lambda x, sf: ops.per_token_cast_with_precomputed_sf(x, "e2m1", 16, sf.float(), use_e4m3_sf=True),
            TypeError,
            "sf with",
        ),
        (
            lambda x, sf: ops.per_block_cast_lossless((x[:, :8].char(), sf), "e4m3", (1, 16), (1, 32)),
            TypeError,
            "sf must",
        ),
        (lambda x, sf: ops.nvfp4_cast_back((x[:, :8].char(), sf.float()), "bf16", ONE), TypeError, "sf must"),
        (lambda x, _: ops.nvfp4_cast(x, 1.0), TypeError, "tensor_scale must be a tensor"),
        (lambda x, _: ops.nvfp4_cast(x[:, :15], ONE), ValueError, "even number of columns"),
        (lambda x, _: ops.nvfp4_cast(x, ONE, search=False, importance=x[0].float()), ValueError, "importance is for"),
        (lambda x, _: ops.nvfp4_importance(x[0]), ValueError, "x must"),
        (lambda x, _: nn.fake_quantize(x, "nvfp4", 32), ValueError, "block_size with nvfp4"),
        (lambda x, _: ops.nvfp4_tensor_scale(x.double()), TypeError, "x must"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(groups([1]), torch.ones(1, 1).to(E4M3))
