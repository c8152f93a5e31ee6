"""Sizes at which the CPU's casts take another way."""

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.evaluation.case import Case, within_limits
from cann_ops_tilelang.quant import reference

pytestmark = pytest.mark.level(1)

WAYS = {
    "a pair whose tile is too large to hold": (
        "per_channel_cast",
        within_limits(shape=(1100, 256), height=1024, scales="packed", source="e4m3:round"),
    ),
    "a pair under scales that are no powers of two": (
        "per_token_cast",
        within_limits(shape=(9, 640), fmt="e4m3", group=128, source="e4m3:exact"),
    ),
    "a pair with more blocks in a tile's row than one piece holds": (
        "per_token_cast",
        within_limits(shape=(3, 2200), fmt="e4m3", group=128, source="e2m1:round", x_block=(1, 6)),
    ),
    "column-major scales that are reordered after writing": (
        "per_token_cast",
        within_limits(shape=(301, 4096), fmt="e2m1", group=32, scales="packed-col"),
    ),
    "column-major scales that are reordered before reading": (
        "cast_back",
        within_limits(shape=(601, 4096), fmt="e4m3", block=(1, 128), scales="round-col"),
    ),
    "more blocks of one column than one piece holds": (
        "cast_back",
        within_limits(shape=(70, 8300), fmt="e4m3", block=(32, 1), scales="packed"),
    ),
    "more input blocks than one piece holds": (
        "per_block_cast_lossless",
        within_limits(shape=(5, 20000), block=(1, 128), fill="special"),
    ),
    "an output block of several pieces": (
        "per_block_cast_lossless",
        within_limits(shape=(5, 3000), block=(2, 1200), x_block=(1, 2), fill="wide"),
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_rare_ways_match_the_reference(way):
    name, variant = WAYS[way]
    operator = cases.OPERATORS[name]
    assert checking.faults(operator, Case(operator, variant).arguments(), torch.device("cpu")) == []


def test_a_repeated_call_streams_only_into_aligned_memory(assert_same):
    x, sf = torch.randn(8, 4096).bfloat16().repeat(256, 1), torch.ones(2048, 32)
    expected = reference.per_token_cast_with_precomputed_sf(x[:8], "e4m3", 128, sf[:8])
    memory = torch.empty(x.numel() + 8, dtype=expected.dtype)
    for start in (0, 0, 8, 8):
        out = memory.zero_()[start : start + x.numel()].view(x.shape)
        ops.per_token_cast_with_precomputed_sf(x, "e4m3", 128, sf, out=out)
        assert_same(out[-8:], expected)
