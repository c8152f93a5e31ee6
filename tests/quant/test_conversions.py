"""`cast`, `batched_transpose_weight_sf`, and the buffers of the block casts."""

import itertools
import math

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends.simulator.fault import SimulatorFault
from cann_ops_tilelang.evaluation import cases, checking

from ..backends.ascend import kernel_checks as checks

E4M3 = torch.float8_e4m3fn
DTYPES = torch.float32, torch.bfloat16, torch.float16, E4M3
STOCHASTIC = [(torch.float32, torch.bfloat16), *((source, E4M3) for source in DTYPES[:3])]


def every_value(dtype):
    """In fp32 those of bf16 and fp16, with the ties between them and the numbers next to those."""
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    if dtype != torch.float32:
        return codes.view(dtype)
    starts = torch.cat([codes.view(each).float() for each in (torch.bfloat16, torch.float16)]).view(torch.int32)
    return (starts[:, None] + torch.tensor([-1, 0, 1, 0x1000, 0x7FFF, 0x8000, 0x8001]).int()).view(dtype)


@pytest.mark.level(2)
@pytest.mark.parametrize(
    ("source", "target", "is_stochastic"),
    [*((*pair, False) for pair in itertools.product(DTYPES, DTYPES)), *((*pair, True) for pair in STOCHASTIC)],
    ids=str,
)
def test_every_value_of_every_pair(source, target, is_stochastic, device):
    arguments = {"x": every_value(source), "dtype": target, "stochastic_rounding": is_stochastic}
    assert checking.faults(cases.OPERATORS["cast"], arguments, device) == []


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.level(2, backend="ascend-sim")
@pytest.mark.level(2, backend="cuda-sim")
def test_every_length(stochastic, device):
    for length in (*range(1, 40), 127, 128, 129, 8191, 8193, 16385):
        arguments = checks.arguments_for("cast", shape=(length,), stochastic=stochastic)
        assert checking.faults(cases.OPERATORS["cast"], arguments, device) == [], length


def test_e4m3_saturates_and_keeps_nan():
    x = torch.tensor([math.inf, -1e30, 464, 17, 19, -0.0, 2**-10, 1.5 * 2**-9, math.nan]).bfloat16()
    *numbers, nan = ops.cast(x, E4M3).float().tolist()
    assert numbers == [448, -448, 448, 16, 20, 0, 0, 2**-8]
    assert math.copysign(1, numbers[5]) == -1
    assert math.isnan(nan)


@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 2**-7), (E4M3, 2**-3)], ids=str)
def test_an_element_that_stays_is_unbiased_while_a_neighbour_changes(dtype, step):
    x, rounded = torch.full((128,), 1 + step / 4), []
    for turn in range(400):
        x[0] = turn
        rounded.append(ops.cast(x, dtype, True)[1:].float())
    goes_up = (torch.stack(rounded) - 1) / step
    assert set(goes_up.unique().tolist()) == {0, 1}
    assert (goes_up.mean(0) - 1 / 4).abs().max() < 5 * math.sqrt(3 / 16 / 400)
    assert abs(goes_up.mean() - 1 / 4) < 5 * math.sqrt(3 / 16 / goes_up.numel())


@pytest.mark.parametrize(
    ("source", "target"), [(E4M3, torch.float32), (torch.float16, torch.bfloat16), (torch.float32, torch.float16)]
)
def test_stochastic_rounding_is_refused_for_other_pairs(source, target):
    with pytest.raises(ValueError, match="stochastic_rounding"):
        ops.cast(torch.zeros(4, dtype=source), target, True)


def test_the_scales_are_those_of_a_token_cast_of_the_weight_and_of_its_transpose(device, assert_same):
    exponents = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 8, 9, 10], [11, 12, 13, 14, torch.nan]])
    weight = 448 * torch.exp2(exponents).repeat_interleave(32, 0).repeat_interleave(32, 1)
    sf = ops.quant.reference.per_block_cast(weight, "e4m3", (32, 32), round_sf=True)[1]
    flags = {"use_tma_aligned_col_major_sf": True, "round_sf": True, "use_packed_ue8m0": True}
    expected = [ops.quant.reference.per_token_cast(each, "e4m3", 32, **flags)[1] for each in (weight, weight.T)]
    ((sf0, sf1),) = ops.batched_transpose_weight_sf([sf.to(device)], 32, [False], [None])
    assert_same((sf0, sf1), expected)


def test_earlier_results_are_filled_again_beside_new_ones(device, assert_same):
    first, second = (checks.arguments_for("batched_transpose_weight_sf", weights=3, down=4, across=5) for _ in range(2))
    second["sf"] = [each.flip(-1) for each in second["sf"]]
    earlier = ops.batched_transpose_weight_sf(**first | {"sf": [each.to(device) for each in first["sf"]]})
    outs = [None, *earlier[1:]]
    pairs = ops.batched_transpose_weight_sf(**second | {"sf": [each.to(device) for each in second["sf"]], "outs": outs})
    assert_same(pairs, ops.quant.reference.batched_transpose_weight_sf(**second))
    assert [pair[1] is old[1] for pair, old in zip(pairs, earlier, strict=True)] == [False, True, True]
    with pytest.raises(ValueError, match="outs"):
        ops.batched_transpose_weight_sf([second["sf"][1].to(device)], 32, [False], [earlier[1]])
    assert ops.batched_transpose_weight_sf([], 32, [], []) == []


@pytest.mark.parametrize("wrong", [3.0, -1.0, -0.0, 2.0**-130])
def test_a_scale_that_is_no_power_of_two_is_refused(wrong, device):
    if device.type != "cpu":
        pytest.skip("an assertion would end the process's use of the device")
    sf = torch.ones(4, 4)
    sf[3, 2] = wrong
    with pytest.raises((ValueError, SimulatorFault), match=r"assert|powers of two"):
        ops.batched_transpose_weight_sf([torch.ones(4, 4), sf], 32, [False] * 2, [None] * 2)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_block_casts_fill_and_return_buffers(is_compiled, assert_same):
    def fill(x, data, sf, only_sf, only_data):
        options = "e4m3", (128, 128)
        pair = ops.per_block_cast(x, *options, round_sf=True, out=(data, sf))
        only_sf = ops.per_block_cast_with_sf_only(x, *options, round_sf=True, out_sf=only_sf)
        return *pair, ops.per_block_cast_with_precomputed_sf(x, *options, sf, round_sf=True, out=only_data), only_sf

    x = torch.randn(130, 256).bfloat16()
    expected = ops.per_block_cast(x, "e4m3", (128, 128), round_sf=True)
    data, sf, only_data, only_sf = buffers = [torch.zeros_like(each) for each in expected * 2]
    function = torch.compile(fill, fullgraph=True, backend="aot_eager") if is_compiled else fill
    returned = function(x, data, sf, only_sf, only_data)
    assert [each.data_ptr() for each in returned] == [each.data_ptr() for each in buffers]
    assert_same(buffers, expected * 2)
    with pytest.raises(ValueError, match="use_tma_aligned_col_major_sf"):
        ops.per_block_cast(x, "e4m3", (128, 128), True, out=(data, sf))


@pytest.mark.sweep
@pytest.mark.backend("ascend-sim")
def test_beside_tile_kernels(capsys):
    """Its hash is one for four elements, so only the bytes are bounded."""
    comparison = checks.Comparison(bounds_instructions=False)
    comparison.measure_case("cast", "quant.cast", "384x4096", 72, shape=(384, 4096), stochastic=True)
    comparison.conclude(capsys)


@pytest.mark.backend("ascend-sim")
def test_each_scale_is_read_once_and_each_word_written_once():
    arguments = checks.arguments_for("batched_transpose_weight_sf", weights=3, down=36, across=20)
    pairs, launch = checks.run("batched_transpose_weight_sf", arguments)
    assert launch.counts["gm_read_bytes"] == sum(each.nbytes for each in arguments["sf"])
    assert launch.counts["gm_written_bytes"] == sum(each.nbytes for pair in pairs for each in pair)
