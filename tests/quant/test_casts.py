"""The block, token and channel casts: known bytes, layouts and properties."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cann_ops_tilelang as ops
from cann_ops_tilelang import config
from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.quant import reference

from .test_strides import restrided

CPU = torch.device("cpu")
PACKED = {"round_sf": True, "use_packed_ue8m0": True}
# The references take these tests too, which ties them to values from outside this code.
both = pytest.mark.parametrize("library", [ops, reference], ids=["kernel", "reference"])


def row(*values, width=128):
    return torch.tensor([[*values, *[0.0] * (width - len(values))]])


def stored(tensor):
    return tensor.flatten().view(torch.uint8).tolist()


@both
def test_e2m1_ties_go_to_the_even_code(library):
    data, sf = library.per_token_cast(row(6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.1, -6), "e2m1", 128)
    assert (stored(data)[:5], sf.item(), data.dtype) == ([0x07, 0x22, 0x44, 0x66, 0xF8], 1, torch.int8)
    assert ops.unpack_from_e2m1fn_x2(data)[0, :10].tolist() == [6, 0, 1, 1, 2, 2, 4, 4, 0, -6]


@both
def test_there_is_one_rounding(library):
    """Through bf16, the second value would first become the tie 17, and then 16."""
    assert library.per_token_cast(row(448, 17.01, 17), "e4m3", 128)[0][0, :3].tolist() == [448, 18, 16]


@both
@pytest.mark.parametrize(
    ("fmt", "round_sf", "bits"),
    [("e4m3", False, 0x346FACAD), ("e4m3", True, 105 << 23), ("e2m1", False, 1 << 23), ("e2m1", True, 1 << 23)],
)
def test_an_all_zero_block_gets_the_scale_of_the_clamp(library, fmt, round_sf, bits):
    data, sf = library.per_token_cast(row(), fmt, 128, round_sf=round_sf)
    assert (set(stored(data)), sf.view(torch.int32).item()) == ({0}, bits)


@both
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_block_is_nan_and_alone(library, bad):
    x = torch.cat([row(-1, bad), row(448)], 1)
    data, sf = library.per_token_cast(x, "e4m3", 128)
    assert (set(stored(data[:, :128])), sf.view(torch.int32).tolist()) == ({0}, [[0x7FC00000, 0x3F800000]])
    pair = library.per_token_cast(x, "e4m3", 128, **PACKED)
    assert stored(pair[1]) == [0xFF, 127]
    values = library.per_token_cast_back(pair, "fp32", 128)
    assert values[0, :128].isnan().all()
    assert torch.equal(values[:, 128:], row(448))


@both
def test_scale_layouts(library):
    exponents = torch.arange(6).view(2, 3)
    x = 448 * torch.exp2(exponents).repeat_interleave(32, 0).repeat_interleave(32, 1)
    sf = library.per_block_cast_with_sf_only(x, "e4m3", (32, 32), True)
    assert (sf.tolist(), sf.stride()) == ([[1, 2, 4], [8, 16, 32]], (1, 2))
    words = [[127 + (128 << 8) - 2**16, 129], [130 + (131 << 8) - 2**16, 132]]
    for column_major, strides in [(False, (2, 1)), (True, (1, 2))]:
        sf = library.per_block_cast_with_sf_only(x, "e4m3", (32, 32), column_major, **PACKED)
        assert (sf.tolist(), sf.stride(), sf.dtype) == (words, strides, torch.int16)
    sf = library.per_channel_cast(x.T[:, 31:33], "e4m3", 32, **PACKED)[1]
    assert (sf.shape, stored(sf)) == ((2, 2), [127, 128, 130, 131, 129, 0, 132, 0])


@both
def test_a_packed_zero_byte_means_zero(library):
    data = torch.ones(1, 256).to(torch.float8_e4m3fn)
    for word in (torch.int16, torch.int32):
        values = library.per_token_cast_back((data, torch.tensor([[1 << 8]], dtype=word)), "fp32", 128)
        assert values[0, [0, 128]].tolist() == [0, 2.0**-126]


@both
def test_given_scales_saturate(library):
    x = row(1e30, -math.inf, math.nan, 3)
    assert stored(library.per_token_cast_with_precomputed_sf(x, "e4m3", 128, torch.tensor([[3.0]])))[:4] == [
        0x7E,
        0xFE,
        0,
        0x38,
    ]
    by_exponent = library.per_token_cast_with_precomputed_sf(x, "e4m3", 128, torch.tensor([[3.0]]), round_sf=True)
    assert by_exponent[0, 3].item() == 1.5


@pytest.mark.parametrize("tokens", [2, 4, 5], ids=["square packed", "square", "oblong"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("column_major", [False, True])
def test_given_token_scales_may_be_in_storage_form(tokens, packed, column_major, assert_same):
    x = torch.randn(tokens, 512) * torch.exp2(torch.randint(-9, 9, (tokens, 4))).repeat_interleave(128, 1)
    flags = {"use_tma_aligned_col_major_sf": column_major, "round_sf": True, "use_packed_ue8m0": packed}
    data, sf = ops.per_token_cast(x, "e4m3", 128, **flags)
    storage = sf.T if column_major else sf
    is_ambiguous = column_major and not packed and tokens == 4
    for form in [sf] if is_ambiguous else [sf, storage.view(torch.uint8) if packed else storage]:
        for strided in restrided(form):
            assert_same(ops.per_token_cast_with_precomputed_sf(x, "e4m3", 128, strided, **flags), data)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_transpose_of_square_scales_is_refused_and_not_misread(mode, is_compiled):
    def cast(x, transposes):
        data, sf = ops.per_token_cast(x, "e4m3", 128, use_tma_aligned_col_major_sf=True)
        return data, ops.per_token_cast_with_precomputed_sf(x, "e4m3", 128, sf.T if transposes else sf, True)

    x = torch.randn(4, 512) * torch.tensor([[1], [2], [4], [8]])
    function = torch.compile(cast, backend="aot_eager") if is_compiled else cast
    for _ in range(3):  # the CPU replays the third
        with mode():
            data, again = function(x, False)
            assert (again.view(torch.uint8) == data.view(torch.uint8)).float().mean() > 0.99
            with pytest.raises(ValueError, match="sf is square"):
                function(x, True)
    torch.compiler.reset()


@pytest.mark.level(1, backend="ascend-sim")
def test_token_casts_fill_supplied_buffers(device, assert_same):
    x = torch.randn(9, 576).bfloat16().to(device)
    data, sf = ops.per_token_cast(x, "e4m3", 128, round_sf=True)
    out, out_sf = torch.empty_like(data), torch.empty_like(sf)
    assert ops.per_token_cast_with_sf_only(x, "e4m3", 128, round_sf=True, out_sf=out_sf) is out_sf
    assert ops.per_token_cast_with_precomputed_sf(x, "e4m3", 128, sf, round_sf=True, out=out) is out
    assert_same((out, out_sf), (data, sf))
    with pytest.raises(ValueError, match="use_tma_aligned_col_major_sf"):
        ops.per_token_cast(x, "e4m3", 128, use_tma_aligned_col_major_sf=True, out=(out, out_sf))


@pytest.mark.level(1, backend="ascend-sim")
def test_a_round_trip_leaves_the_gaps_between_rows(device, assert_same):
    wide = torch.randn(9, 700).bfloat16()
    actual = wide.to(device, copy=True)
    ops.per_token_cast_and_cast_back(actual[:, 64:576], "e4m3", 128, True)
    reference.per_token_cast_and_cast_back(wide[:, 64:576], "e4m3", 128, True)
    assert_same(actual, wide)


def test_the_clamp_applies_from_the_next_cast(device):
    x = torch.zeros(1, 576, dtype=torch.bfloat16, device=device)
    for clamp in (448, 3.5):
        config.set_amax_clamp_for_quant("e4m3", clamp)
        assert ops.per_token_cast(x, "e4m3", 128, round_sf=True)[1].unique().item() == clamp / 448


@pytest.mark.parametrize(("clamp", "scale"), [(1e-40, 2.0**-126), (1e300, 2.0**120)])
def test_an_extreme_clamp_still_gives_a_normal_scale(clamp, scale, device):
    config.set_amax_clamp_for_quant("e4m3", clamp)
    data, sf = ops.per_token_cast(row(2.0**-124).bfloat16().to(device), "e4m3", 128, round_sf=True)
    assert (data[0, 0].item(), sf.item()) == (4 if clamp < 1 else 0, scale)


@pytest.mark.parametrize(("fmt", "value", "neighbours"), [("e4m3", 16.5, (16, 18)), ("e2m1", -2.25, (-2, -3))])
def test_stochastic_rounding_is_unbiased(fmt, value, neighbours):
    x = torch.full((512, 128), value)
    x[:, 0] = 448 if fmt == "e4m3" else 6
    rounded = ops.per_token_cast_back(ops.per_token_cast(x, fmt, 128, stochastic_cast=True), "fp32", 128)[:, 1:]
    assert set(rounded.unique().tolist()) == set(neighbours)
    assert (rounded == neighbours[1]).float().mean() == pytest.approx(0.25, abs=0.01)


@given(
    shape=st.tuples(st.integers(0, 300), st.integers(0, 1200).map(lambda half: 2 * half)),
    height=st.integers(1, 200),
    kind=st.sampled_from(
        [("e4m3", 128, "round"), ("e4m3", 1, "packed-col"), ("e2m1", 7, "packed-col"), ("e2m1", 48, "exact")]
    ),
    fill=st.sampled_from(["wide", "special"]),
    name=st.sampled_from(["per_block_cast", "per_block_cast_with_precomputed_sf", "cast_back"]),
)
@pytest.mark.level(1)
def test_any_shape_and_block_height(shape, height, kind, fill, name):
    torch.manual_seed(height)
    operator, (fmt, width, scales) = cases.OPERATORS[name], kind
    arguments = operator.arguments(shape=shape, fmt=fmt, block=(height, width), scales=scales, fill=fill)
    assert checking.faults(operator, arguments, CPU) == []


def test_unpacking_takes_any_leading_axes():
    packed = torch.tensor([[[0x21, 0xF8]]], dtype=torch.uint8)
    values = ops.unpack_from_e2m1fn_x2(packed, torch.bfloat16)
    assert (values.tolist(), values.signbit().sum().item(), values.dtype) == ([[[0.5, 1, 0, -6]]], 2, torch.bfloat16)
    with pytest.raises(ValueError, match="at least one axis"):
        ops.unpack_from_e2m1fn_x2(packed[0, 0, 0])
    with pytest.raises(TypeError, match="dtype"):
        ops.unpack_from_e2m1fn_x2(packed.float())


class TestLossless:
    @staticmethod
    def widen(scales, is_zero=(False,) * 4):
        codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2, dtype=torch.uint8)
        data = torch.cat([codes & 0x88 if zero else codes for zero in is_zero]).view(torch.int8)[None]
        x = data, torch.tensor([scales])
        return x, ops.per_block_cast_lossless(x, "e4m3", (1, 32), (1, 128), round_sf=True)

    @pytest.mark.parametrize(
        ("scales", "is_zero"),
        [
            ([1, 2.0**-11, 0.5, 1], [False] * 4),
            ([1, 2.0**-126, 0, 0.75], [False, True, True, True]),
            ([2.0**-120] * 4, [False] * 4),
            ([2.0**-126] * 4, [True] * 4),
        ],
    )
    def test_values_keep_their_bits(self, scales, is_zero, assert_same):
        x, widened = self.widen(scales, is_zero)
        assert_same(ops.cast_back(widened, "fp32", (1, 128)), ops.cast_back(x, "fp32", (1, 32)))

    @pytest.mark.parametrize("second", [2.0**-12, 0.75, -1.0, 0.0, math.nan, math.inf])
    def test_a_value_that_would_change_is_an_error(self, second):
        with pytest.raises(ValueError, match=r"losslessly: the value at \(0, \d+\)"):
            self.widen([1, second, 1, 1])

    def test_a_repeated_call_is_checked_too(self):
        for _ in range(3):
            self.widen([1.0] * 4)
        with pytest.raises(ValueError, match=r"losslessly: the value at \(0, 95\)"):
            self.widen([1, 1, 0.75, 1])

    def test_an_output_scale_of_zero_is_an_error(self):
        with pytest.raises(ValueError, match="losslessly"):
            self.widen([2.0**-121] * 4)

    def test_a_nan_block_is_not_taken_for_zeros(self):
        with pytest.raises(ValueError, match="losslessly"):
            self.widen([math.nan] * 4, [True] * 4)


@pytest.mark.sweep
def test_real_weights_are_cast_bit_for_bit():
    """SmolLM2-135M-Instruct, by Hugging Face. Its width of 576 leaves partial blocks."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from cann_ops_tilelang.evaluation.case import NamedMatrix

    weights = load_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    matrices = [NamedMatrix(name, tensor) for name, tensor in weights.items() if tensor.ndim == 2]
    assert len(matrices) == 211
    runs = [
        ("per_block_cast", {"fmt": "e4m3", "block": (128, 128), "scales": "exact"}),
        ("per_block_cast", {"fmt": "e2m1", "block": (128, 128), "scales": "packed-col"}),
        ("per_block_cast_with_sf_only", {"fmt": "e4m3", "block": (128, 128)}),
        ("per_block_cast_with_precomputed_sf", {"fmt": "e4m3", "block": (128, 128)}),
        ("per_block_cast_lossless", {"block": (128, 128)}),
        ("cast_back", {"fmt": "e4m3", "block": (128, 128), "scales": "exact"}),
        ("cast_back", {"fmt": "e2m1", "block": (128, 128), "scales": "packed-col"}),
    ]
    for matrix in matrices:
        for name, parameters in runs:
            operator = cases.OPERATORS[name]
            arguments = operator.arguments(shape=matrix.tensor.shape, fill=matrix, **parameters)
            assert checking.faults(operator, arguments, CPU) == [], (matrix.name, name)
