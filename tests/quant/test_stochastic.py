"""Stochastic rounding: a call repeats, and a run of steps is unbiased at each position."""

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.evaluation.case import Case, everywhere
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.testing.params import for_case

STEPS = 600
# The group, whether scales are rounded, the largest value, and two neighbouring values. The cases build these kernels.
FORMATS = {"e4m3": (128, True, 448, (16, 18)), "e2m1": (32, False, 6, (-2, -3))}


def low_bits(x, step):
    """Each value moves by a few fp32 steps."""
    return (x.view(torch.int32) + torch.randint(4, x.shape, dtype=torch.int32)).view(torch.float32)


def two_values(x, step):
    """Each value is one of two neighbours in bf16."""
    return (x.bfloat16().view(torch.int16) + torch.randint(2, x.shape, dtype=torch.int16)).view(torch.bfloat16)


def one_neighbour(x, step):
    """One small value of each group counts the steps in its last bits."""
    x = x.bfloat16()
    x.view(torch.int16)[:, 1::32] = 0x3000 + step
    return x


def signs(x, step):
    """Only the signs of twelve values in each group change."""
    x = x.bfloat16()
    x.view(-1, 32)[:, 1:13] *= 1 - 2 * (step >> torch.arange(12) & 1)
    return x


def order(x, step):
    """Eight values of each group change places."""
    x = x.bfloat16()
    x.view(-1, 32)[:, 1:9] = torch.randperm(8) / 8
    return x


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize(
    "change", [pytest.param(low_bits, marks=pytest.mark.level(1)), two_values, one_neighbour, signs, order]
)
def test_each_position_is_unbiased_over_steps(fmt, change):
    group, round_sf, largest, (lower, upper) = FORMATS[fmt]
    start = torch.full((4, 128), lower + (upper - lower) * 0.3125)
    start[:, ::32] = largest
    errors = torch.zeros(STEPS, 4, 128)
    for step in range(STEPS):
        x = change(start, step)
        x[:, ::32] = largest
        pair = ops.per_token_cast(x, fmt, group, round_sf=round_sf, stochastic_cast=True)
        errors[step] = (reference.per_token_cast_back(pair, "fp32", group) - x) / (upper - lower)
    # An error's standard deviation is at most half a step.
    assert errors.mean(0).abs().max() < 5 * 0.5 / STEPS**0.5
    # Nor do a group's elements go up together, or follow their own last step.
    kept = errors.view(STEPS, -1, 32)[..., 16:]
    assert kept.sum(-1).var() == pytest.approx(16 * float(kept.var()), rel=0.1)
    assert (kept[1:] * kept[:-1]).mean().abs() < 0.02 * kept.var()


@pytest.mark.parametrize("library", [ops, reference], ids=["kernel", "reference"])
def test_the_numbers_are_those_of_the_formula(library):
    """It is worked here in Python's integers."""
    x = (16 + torch.randint(16, (2, 128)) / 8).bfloat16()
    x[:, 0] = 448

    def fold(word, shift):
        return word % 2**32 ^ word % 2**32 >> shift

    expected = []
    for row, words in enumerate(x.float().view(torch.int32).tolist()):
        keys = [(2 * (128 * row + column) + 1) * 0x9E3779B9 for column in range(128)]
        digest = sum(fold(fold(word, 16) * key, 16) for word, key in zip(words, keys, strict=True))
        numbers = [fold(fold(digest + key, 16) * 0x85EBCA6B, 13) * 0xC2B2AE35 % 2**32 >> 9 for key in keys]
        expected.append(torch.where(torch.tensor(numbers) / 2**23 < (x[row] - 16) / 2, 18, 16)[1:].tolist())
    assert library.per_token_cast(x, "e4m3", 128, round_sf=True, stochastic_cast=True)[0][:, 1:].tolist() == expected


# Each way in which a back end adds up a digest.
WAYS = [
    {"shape": (9, 301), "fmt": "e4m3", "group": 1},
    {"shape": (37, 1102), "fmt": "e2m1", "group": 48, "dtype": "fp16"},
    {"shape": (9, 1500), "fmt": "e4m3", "group": 1008, "scales": "packed", "dtype": "fp32"},
    {"shape": (7, 7170), "fmt": "e2m1", "group": 7170},
    {"shape": (7, 40001), "fmt": "e4m3", "group": 40001, "scales": "exact"},
    {"shape": (37, 202), "fmt": "e4m3", "group": 64, "source": "e2m1:packed", "x_block": (2, 32)},
]


@pytest.mark.parametrize(
    ("case", "device"),
    [
        for_case(Case(cases.OPERATORS["per_token_cast"], everywhere(stochastic=True, fill="special", **way)), on, 2)
        for way in WAYS
        for on in ("cpu", "ascend-sim", "cuda-sim", "ascend", "cuda")
    ],
    indirect=["device"],
)
def test_unusual_groups(case, device, seed):
    assert checking.case_faults(case, device, seed) == []
