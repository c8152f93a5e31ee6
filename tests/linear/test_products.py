"""The products on values and shapes that random cases do not reach. The default tests reuse the cases' kernels."""

import math
from functools import partial

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation import checking, compare
from cann_ops_tilelang.evaluation.case import Case, everywhere
from cann_ops_tilelang.evaluation.cases import OPERATORS
from cann_ops_tilelang.linear import reference
from cann_ops_tilelang.linear.cases import SCHEME_BLOCKS, random_weight

pytestmark = [pytest.mark.level(1, backend=f"{name}-sim") for name in ("ascend", "cuda")]

E4M3 = torch.float8_e4m3fn
each_scheme = pytest.mark.parametrize("scheme", SCHEME_BLOCKS)
each_path = pytest.mark.parametrize("tokens", [3, 40], ids=["few", "many"])


@pytest.fixture
def linear(run):
    return partial(run, ops.quantized_linear)


def assert_right(linear, x, **weight):
    actual, expected = linear(x, **weight), reference.quantized_linear(x, **weight)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert compare.diff(actual.nan_to_num(0), expected.nan_to_num(0)) < 1e-8


def test_a_product_by_hand(linear):
    codes = torch.zeros(2, 128, dtype=torch.uint8)
    codes[0, 0], codes[0, 16], codes[1, 127] = 0x72, 0x0B, 0x10  # 1 and 6; -1.5; 0.5 in the last column
    scales = torch.full((2, 8), 127, dtype=torch.uint8)
    scales[0, 1], scales[1, 7] = 129, 126
    x = torch.arange(1.0, 257.0)
    y = linear(x, codes, scales, torch.tensor([0.5, 0.0]), block=(1, 32))
    assert y.tolist() == [1 * 1 + 2 * 6 - 33 * 1.5 * 4 + 0.5, 256 * 0.5 * 0.5]


@each_path
def test_every_e4m3_code_decodes_exactly(tokens, linear):
    """Each row holds one code, so a NaN must spoil that row and not its neighbours."""
    codes = torch.zeros(256, 320, dtype=torch.uint8)
    codes[range(256), range(64, 320)] = torch.arange(256, dtype=torch.uint8)
    y = linear(torch.ones(tokens, 320), codes.view(E4M3), torch.ones(2, 3), block=(128, 128))
    expected = torch.arange(256, dtype=torch.uint8).view(E4M3).float().expand(tokens, -1)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@each_path
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4", "nvfp4"])
def test_every_scale_byte_decodes_exactly(scheme, tokens, linear):
    block, every = SCHEME_BLOCKS[scheme], torch.arange(256, dtype=torch.uint8)
    codes = torch.zeros(256, 256, dtype=torch.uint8)
    codes[range(256), range(256)] = 0x38 if scheme == "mxfp8" else 0x02  # 1
    codes = codes.view(E4M3) if scheme == "mxfp8" else codes
    width = 256 if scheme == "mxfp8" else 512
    scales = every[:, None].repeat(1, width // block[1]).view(E4M3 if scheme == "nvfp4" else torch.float8_e8m0fnu)
    y = linear(torch.ones(tokens, width), codes, scales, block=block)
    torch.testing.assert_close(y, scales[:, 0].float().expand(tokens, -1), rtol=0, atol=0, equal_nan=True)


@each_path
@each_scheme
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_non_finite_input_reaches_its_row_and_no_other(scheme, tokens, value, linear):
    weight, x = random_weight(scheme, 37, 608), torch.randn(tokens, 608)
    clean = linear(x, **weight)
    for column in (0, 500, 607):
        spoiled = x.clone()
        spoiled[1, column] = value
        y = linear(spoiled, **weight)
        assert not y[1].isfinite().any()
        assert torch.equal(y[::2], clean[::2])


@each_path
@each_scheme
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-10, 1e12, 1e33])
def test_inputs_of_any_size(scheme, tokens, size, linear):
    assert_right(linear, torch.randn(tokens, 608) * size, **random_weight(scheme, 37, 608))


@each_scheme
def test_the_largest_value_of_a_group_is_not_rounded_out_of_range(scheme, linear):
    assert_right(
        linear, torch.full((1, 608), 2.0 - 2.0**-23) * torch.randn(608).sign(), **random_weight(scheme, 37, 608)
    )


@each_scheme
@pytest.mark.parametrize(("fewer", "more"), [(1, 5), (2, 4), (33, 300)])
def test_a_row_does_not_depend_on_the_others_on_its_path(scheme, fewer, more, linear):
    weight, x = random_weight(scheme, 70, 1120), torch.randn(more, 1120)
    assert torch.equal(linear(x[:fewer], **weight), linear(x, **weight)[:fewer])


@each_scheme
def test_widths_and_heights(scheme, linear):
    for width in (*range(2, 290, 14), *range(16, 560, 16), 766, 770, 1538):
        for tokens in (1, 6, 35):
            assert_right(linear, torch.randn(tokens, width), **random_weight(scheme, 1 + (width + tokens) % 50, width))


def test_leading_axes_and_other_spellings_of_the_bytes(linear):
    weight, x = random_weight("mxfp4", 20, 256), torch.randn(2, 1, 3, 256)
    spelled = weight | {
        "codes": weight["codes"].view(torch.int8),
        "scales": weight["scales"].view(torch.float8_e8m0fnu),
    }
    assert torch.equal(linear(x, **spelled), linear(x.view(6, 256), **weight).view(2, 1, 3, 20))


def test_what_no_expert_owns_is_not_read(run):
    weight, x = random_weight("fp8-block", 3, 20, 256), torch.randn(48, 256)
    codes, ends = weight.pop("codes"), torch.tensor([2, 4, 41], dtype=torch.int32)
    clean = run(ops.grouped_linear, x, codes, ends, **weight, alignment=4)
    x[2:4] = x[41:] = weight["scales"][1] = math.nan
    assert torch.equal(run(ops.grouped_linear, x, codes, ends, **weight, alignment=4), clean)
    assert not clean[2:4].any()
    assert not clean[41:].any()


def test_the_gradient_of_the_experts_bias():
    weight = random_weight("fp8-block", 3, 20, 64, fits_bfloat=True)
    bias, x = torch.zeros(3, 20, dtype=torch.bfloat16, requires_grad=True), torch.randn(9, 64).bfloat16()
    y = ops.grouped_linear(x, weight.pop("codes"), torch.tensor([2, 2, 7], dtype=torch.int32), bias=bias, **weight)
    y.backward(torch.arange(9.0)[:, None].expand(9, 20))
    assert bias.grad.tolist() == [[0 + 1] * 20, [0] * 20, [2 + 3 + 4 + 5 + 6] * 20]


@pytest.mark.parametrize("ends", [[-1, 3], [3, 2], [2, 5]])
def test_rows_out_of_order_or_range_are_refused_on_every_call(ends):
    x, weight = torch.randn(4, 64).bfloat16(), torch.randn(2, 8, 64).bfloat16()
    for _ in range(3):
        ops.grouped_linear(x, weight, torch.tensor([1, 4], dtype=torch.int32))
    with pytest.raises(ValueError, match=r"psum_num_tokens_per_expert\[\d\] must lie between"):
        ops.grouped_linear(x, weight, torch.tensor(ends, dtype=torch.int32))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"block": (1, 16)}, TypeError, "scales must have dtype torch.float8_e4m3fn"),
        ({"block": (2, 32)}, ValueError, "block of e2m1 codes must be"),
        ({"block": (0, 32)}, ValueError, "block must be two positive sizes"),
        ({"tensor_scale": torch.ones(3)}, ValueError, "divides the 8 rows"),
        ({"tensor_scale": torch.ones(0)}, ValueError, "divides the 8 rows"),
        ({"scales": torch.ones(8, 3, dtype=torch.uint8)}, ValueError, r"scales must have shape \(8, 2\)"),
    ],
)
def test_a_weight_that_contradicts_itself_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        ops.quantized_linear(torch.randn(1, 64), **random_weight("mxfp4", 8, 64) | change)


FURTHER = [
    *({"scheme": scheme, "dtype": "bf16"} for scheme in SCHEME_BLOCKS),
    {"scheme": "mxfp4", "dtype": "fp16"},
    {"scheme": "fp8-block", "dtype": "bf16", "e8m0": True},
    {"scheme": "fp8-block", "dtype": "bf16", "block": (1, 1)},
    *({"scheme": "fp8-block", "dtype": "fp32", "block": block} for block in [(1, 608), (133, 608), (16, 16), (5, 24)]),
]


@pytest.mark.level(2)
@pytest.mark.parametrize("parameters", FURTHER, ids=str)
@pytest.mark.parametrize("name", ["quantized_linear", "quantized_linear_backward"])
def test_further_dtypes_and_blocks(name, parameters, device, run):
    for tokens in (1, 7, 45):
        case = Case(OPERATORS[name], everywhere(tokens=tokens, n=133, k=608, **parameters))
        arguments = case.arguments()
        if parameters["dtype"] != "fp16":
            assert checking.faults(case.operator, arguments, device) == []
        else:  # the bound holds before the rounding, which may then go either way
            torch.testing.assert_close(run(case.operator.function, **arguments), case.operator.reference(**arguments))
