"""The comparison must fail every wrong result."""

import dataclasses
import math

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation import cases, checking, compare

CPU = torch.device("cpu")
MX = cases.OPERATORS["dynamic_mx_quant"]


def codes(*values, dtype=torch.uint8):
    return torch.tensor(values, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("name", "index"), [("mxscale", 6), ("mxscale", 7), ("y", 100)], ids=["scale", "padding", "data"]
)
@pytest.mark.parametrize("bit", [0x01, 0x80])
def test_one_wrong_byte_fails(name, index, bit):
    arguments = MX.arguments(shape=(8, 32), fmt="e4m3")
    arguments["x"].view(-1)[100] = 0  # so that 0x80 changes only the sign of a zero
    expected = checking.expected_outputs(MX, arguments)[name]
    actual = expected.clone()
    assert compare.judge(MX, arguments, name, actual, expected) == ""
    actual.view(torch.uint8).view(-1)[index] ^= bit
    assert f"1 of {expected.numel()} elements differ" in compare.judge(MX, arguments, name, actual, expected)


def test_a_failure_shows_the_element_its_block_and_both_values():
    arguments = MX.arguments(shape=(70, 6), fmt="e2m1", axis=0)
    expected = torch.zeros(70, 3, dtype=torch.uint8)
    actual = expected.clone()
    actual[40:, 2] = 0xA3
    assert compare.judge(MX, arguments, "y", actual, expected) == (
        "y: 30 of 210 elements differ; the first is [40, 2], in block [1, 4]: "
        "got 0xa3 (1.5, -1.0), expected 0x00 (0.0, 0.0)"
    )
    expected = torch.full((2, 6, 2), 127, dtype=torch.uint8)
    actual = expected.clone()
    actual[1, 5, 0] = 0xFF
    assert compare.judge(MX, arguments, "mxscale", actual, expected).endswith(
        "[1, 5, 0], in block [2, 5]: got 0xff (nan), expected 0x7f (2^0)"
    )


def test_equal_nans_are_equal():
    e4m3 = torch.float8_e4m3fn
    assert compare.mismatch(codes(0x7F, 0xFF, dtype=e4m3), codes(0x7F, 0xFF, dtype=e4m3)) is None
    assert compare.mismatch(codes(0xFF), codes(0xFF)) is None
    assert compare.mismatch(codes(0x7F, dtype=e4m3), codes(0x7E, dtype=e4m3)).index == (0,)
    assert compare.mismatch(codes(0x7F, dtype=e4m3), codes(0xFF, dtype=e4m3)).index == (0,)


@pytest.mark.parametrize("options", [{"decodes": True}, {"tolerance": 1e-8}], ids=str)
def test_a_nan_never_decides_for_the_other_values(options):
    expected = torch.tensor([math.nan, 1, math.inf])
    assert compare.mismatch(torch.tensor([-math.nan, 1, math.inf]), expected, **options) is None
    for index, wrong in [(0, 0), (1, math.nan), (1, 1.001), (2, -math.inf), (2, 3e38)]:
        actual = expected.clone()
        actual[index] = wrong
        assert compare.mismatch(actual, expected, **options).index == (index,)


def test_one_wrong_element_does_not_hide_in_the_mean():
    expected = torch.ones(4_000_000)
    actual = expected.clone()
    actual[77] = 1.1
    assert compare.diff(actual, expected) < 1e-8
    assert compare.mismatch(actual, expected, 1e-8).index == (77,)


def test_only_a_small_bf16_result_may_be_a_step_off():
    for size, steps, passes in [(8, 1, True), (8, 2, False), (2**16, 1, False)]:
        expected = torch.ones(size, dtype=torch.bfloat16)
        actual = (expected.view(torch.int16) - steps).view(torch.bfloat16)
        assert (compare.mismatch(actual, expected, 1e-8) is None) == passes


def test_dtype_shape_and_strides_count():
    expected = torch.zeros(2, 3)
    for actual in (expected.int(), expected.view(3, 2), expected[:1], torch.zeros(3, 2).T):
        assert compare.mismatch(actual, expected) is not None
    assert "missing" in compare.judge(MX, {}, "y", None, expected)


def leave_unwritten(x, output):
    ops.expand_to_mhc_forward(x[1:], output[1:])


def write_past_the_end(x, output):
    ops.expand_to_mhc_forward(x, output)
    output.as_strided((1,), (1,), output.storage_offset() + output.numel()).zero_()


def change_the_input(x, output):
    ops.expand_to_mhc_forward(x, output)
    x.neg_()


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (leave_unwritten, "elements differ"),
        (write_past_the_end, "outside a tensor"),
        (change_the_input, "x was changed"),
    ],
)
def test_a_misbehaving_kernel_is_caught(function, fault):
    operator = dataclasses.replace(cases.OPERATORS["expand_to_mhc_forward"], function=function)
    arguments = operator.arguments(tokens=2, hidden=128)
    arguments["x"].zero_()  # what fresh memory holds
    (found,) = checking.faults(operator, arguments, CPU)
    assert fault in found


def test_both_sides_get_the_same_dtype_and_every_argument():
    seen = []

    def spy(function):
        return lambda **arguments: seen.append(arguments) or function(**arguments)

    operator = dataclasses.replace(MX, function=spy(MX.function), reference=spy(MX.reference))
    assert checking.faults(operator, MX.arguments(shape=(8, 32), fmt="e4m3", dtype="fp16"), CPU) == []
    kernel, reference = ({**arguments, "x": (arguments["x"].dtype, arguments["x"].tolist())} for arguments in seen)
    assert kernel == reference
    assert set(kernel) == {"x", *MX.function.__kwdefaults__}
    assert kernel["x"][0] == torch.float16


def test_a_seed_and_a_case_fix_the_inputs():
    case = cases.checks(["expand_to_mhc_forward"], matching="tokens=1,")[0]
    state = torch.get_rng_state()
    assert torch.equal(case.arguments(3)["x"], case.arguments(3)["x"])
    assert not torch.equal(case.arguments(3)["x"], case.arguments(4)["x"])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "dtype", "count", "step", "passes"),
    [
        ("data", torch.float8_e4m3fn, 3, 0x01, True),
        ("data", torch.float8_e4m3fn, 40, 0x01, False),
        ("data", torch.float8_e4m3fn, 1, 0x02, False),
        ("data", torch.float8_e4m3fn, 1, 0x80, False),
        ("data", torch.int8, 3, 0x10, True),
        ("data", torch.int8, 1, 0x20, False),
        ("sf", torch.int16, 1, 0x01, False),
        ("sf", torch.float32, 1024, 0x02, True),
        ("sf", torch.float32, 40, 0x4000, False),
        ("sf", torch.float32, 1, 0x800000, False),
    ],
)
def test_a_fused_cast_may_have_only_a_few_neighbouring_codes(name, dtype, count, step, passes):
    expected = torch.full((1024 * dtype.itemsize,), 0x33, dtype=torch.uint8).view(dtype)
    actual = expected.clone()
    compare.bits(actual)[:count] += step
    operator = dataclasses.replace(MX, fuses_cast=True, block=None)
    assert (compare.judge(operator, {}, name, actual, expected) == "") == passes
