"""The casts on CUDA: the layout of packed scales, and blocks of every kind of tiling."""

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends.allocation import allocating_with
from cann_ops_tilelang.backends.cuda import SimulatorFault
from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.evaluation.case import Case, everywhere
from cann_ops_tilelang.evaluation.fences import Fences
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.testing.params import for_backend, for_case

on_cuda = pytest.mark.parametrize("device", list(map(for_backend, ["cuda-sim", "cuda"])), indirect=True)
PACKED = {"round_sf": True, "use_packed_ue8m0": True}


@on_cuda
def test_packed_scales_are_words_of_four_in_columns_of_whole_16_bytes(device):
    x = (448 * 2.0 ** torch.arange(5)).repeat_interleave(128).repeat(6, 1) * 2.0 ** (8 * torch.arange(6))[:, None]
    with allocating_with(Fences().empty):
        _, sf = ops.per_token_cast(x.bfloat16().to(device), "e4m3", 128, use_tma_aligned_col_major_sf=True, **PACKED)
    assert (sf.dtype, sf.shape, sf.stride()) == (torch.int32, (6, 2), (1, 8))
    stored = sf.as_strided((2, 8), (8, 1)).cpu().view(torch.uint8).view(2, 8, 4)
    assert stored[0].tolist() == [[127 + 8 * t + j for j in range(4)] for t in range(6)] + [[0] * 4] * 2
    assert stored[1].tolist() == [[131 + 8 * t, 0, 0, 0] for t in range(6)] + [[0] * 4] * 2


@on_cuda
def test_scales_of_either_word_are_read_and_bytes_are_taken_as_words_of_four(device, assert_same):
    x = torch.randn(6, 640).bfloat16()
    data, scales = reference.per_token_cast(x, "e4m3", 128, round_sf=True)
    for word in (torch.int16, torch.int32):
        sf = reference.store_scales(scales, (1, 128), False, word)
        actual = ops.per_token_cast_back((data.to(device), sf.to(device)), "bf16", 128)
        assert_same(actual, reference.per_token_cast_back((data, scales), "bf16", 128))
    out = torch.empty_like(data, device=device), torch.ones(6, 8, dtype=torch.uint8, device=device)
    assert_same(ops.per_token_cast(x.to(device), "e4m3", 128, **PACKED, out=out), (data, sf))


@on_cuda
def test_a_single_column_of_supplied_scales_has_no_padding(device):
    memory = torch.ones(1, 8, device=device)
    ops.per_token_cast_with_sf_only(torch.zeros(5, 128, device=device).bfloat16(), "e4m3", 128, out_sf=memory.T[:5])
    assert (memory[0] == 1).tolist() == [False] * 5 + [True] * 3


@on_cuda
@pytest.mark.parametrize("columns", [slice(1, 513), slice(16, 528), slice(16, 527)], ids=str)
@pytest.mark.level(1)
def test_a_round_trip_in_rows_of_any_alignment(columns, device, assert_same):
    wide = torch.randn(9, 704).bfloat16()
    actual = wide.to(device, copy=True)
    ops.per_token_cast_and_cast_back(actual[:, columns], "e4m3", 128, True)
    reference.per_token_cast_and_cast_back(wide[:, columns], "e4m3", 128, True)
    assert_same(actual, wide)


@pytest.mark.parametrize("round_sf", [False, True])
def test_unusual_given_scales_give_the_cpus_bytes(round_sf, assert_same):
    sf = torch.tensor([0, -0.0, 1e-40, 2.0**-127, -3, 3, 2.0**127, torch.inf, torch.nan])[:, None]
    x = (torch.randn(9, 128) * torch.logspace(-40, 37, 128)).bfloat16()
    expected = ops.per_token_cast_with_precomputed_sf(x, "e4m3", 128, sf, round_sf=round_sf)
    assert_same(reference.per_token_cast_with_precomputed_sf(x, "e4m3", 128, sf, round_sf=round_sf), expected)
    with ops.simulate("cuda"):
        assert_same(ops.per_token_cast_with_precomputed_sf(x, "e4m3", 128, sf, round_sf=round_sf), expected)


@pytest.mark.parametrize(("scale", "code"), [(2.0**-12, 1), (3.0, 1), (-1.0, 1), (torch.inf, 0), (torch.nan, 0)])
def test_a_lossless_cast_that_would_lose_is_an_assertion(scale, code):
    data, sf = torch.ones(3, 128, dtype=torch.int8), torch.ones(3, 8)
    data[2, 16:32], sf[2, 1] = code, scale
    with ops.simulate("cuda"), pytest.raises(SimulatorFault, match="cannot be cast losslessly"):
        ops.per_block_cast_lossless((data, sf), "e4m3", (1, 32), (128, 128), round_sf=True)


def test_4_bit_codes_in_blocks_of_an_odd_width_are_refused():
    with ops.simulate("cuda"), pytest.raises(NotImplementedError, match=r"even number wide, got \(1, 7\)"):
        ops.per_token_cast(torch.ones(2, 70), "e2m1", 7)


# Teams within a warp and across warps, with idle lanes, holding their block or reading it twice.
UNUSUAL = {
    "per_block_cast": [
        {"shape": (70, 200), "fmt": "e4m3", "block": (3, 24), "scales": "packed-col"},
        {"shape": (70, 1100), "fmt": "e2m1", "block": (2, 1056), "scales": "exact-col"},
        {"shape": (600, 300), "fmt": "e4m3", "block": (512, 256), "scales": "packed"},
        {"shape": (37, 102), "fmt": "e2m1", "block": (5, 6)},
        {"shape": (37, 101), "fmt": "e4m3", "block": (5, 7), "dtype": "fp32"},
        {"shape": (37, 70), "fmt": "e2m1", "block": (1, 1), "scales": "packed-col"},
        {"shape": (70, 1), "fmt": "e4m3", "block": (16, 128), "scales": "packed"},
    ],
    "per_token_cast": [
        {"shape": (3, 32768), "fmt": "e4m3", "group": 32768, "scales": "exact"},
        {"shape": (3, 65536), "fmt": "e2m1", "group": 65536},
        {"shape": (37, 202), "fmt": "e4m3", "group": 48, "source": "e2m1:packed", "x_block": (3, 5)},
        {"shape": (37, 208), "fmt": "e2m1", "group": 16, "source": "e4m3:packed-col", "x_block": (4, 1)},
    ],
    "per_token_cast_and_cast_back": [
        {"shape": (3, 7168), "fmt": "e4m3", "group": 7168, "scales": "exact"},
        {"shape": (3, 40001), "fmt": "e2m1", "group": 40001},
        {"shape": (9, 70), "fmt": "e2m1", "group": 7},
    ],
    "per_block_cast_with_sf_only": [{"shape": (1030, 40), "fmt": "e2m1", "block": (1000, 1), "scales": "packed"}],
    "per_block_cast_lossless": [{"shape": (600, 330), "block": (512, 192), "x_block": (2, 6)}],
}


@pytest.mark.parametrize(
    ("case", "device"),
    [
        for_case(Case(cases.OPERATORS[name], everywhere(fill="special", **parameters)), backend, level=1)
        for name, variants in UNUSUAL.items()
        for parameters in variants
        for backend in ("cuda-sim", "cuda")
    ],
    indirect=["device"],
)
def test_unusual_blocks(case, device, seed):
    assert checking.case_faults(case, device, seed) == []
