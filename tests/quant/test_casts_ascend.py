"""What is particular to Ascend in the quantizing casts. All of it runs in the simulator."""

import itertools
from functools import partial

import pytest
import torch

from cann_ops_tilelang import config, quant, simulate
from cann_ops_tilelang.codec.ascend import tiling
from cann_ops_tilelang.codec.ascend.storage import Storage
from cann_ops_tilelang.codec.formats import E1M2, E2M1, E4M3, E5M2
from cann_ops_tilelang.evaluation import compare
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.quant.cases.mx import TYPE_NUMBERS

from ..backends.ascend import kernel_checks as checks

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SMALL, SQUARE = (32, 32), (128, 128)


@pytest.mark.parametrize("block", [(1025, 128), (2048, 1), (1, 2), (1, 24), (32, 1040)])
def test_other_blocks_are_refused(block):
    with simulate("ascend") as record, pytest.raises(NotImplementedError, match="blocks that are at most 1024"):
        quant.per_block_cast(torch.ones(4, 2080), "e4m3", block)
    assert record.launches == []


@pytest.mark.parametrize("x_block", [(3, 32), (1, 24), (32, 1)])
def test_other_blocks_of_a_pair_are_refused(x_block):
    x = reference.per_block_cast(torch.ones(4, 128), "e4m3", x_block)
    with simulate("ascend") as record, pytest.raises(NotImplementedError, match="takes a pair whose blocks"):
        quant.per_token_cast(x, "e4m3", 32, x_block)
    assert record.launches == []


def test_a_longer_whole_row_is_refused_and_left_alone():
    x = torch.full((1, tiling.LONGEST_WHOLE_ROW + 64), 1.01, dtype=BF16)
    x[0, 0] = 3
    before = x.clone()
    with simulate("ascend"), pytest.raises(NotImplementedError, match=f"up to {tiling.LONGEST_WHOLE_ROW} columns"):
        quant.per_token_cast_and_cast_back(x, "e2m1", x.shape[1])
    assert torch.equal(x, before)


def test_neither_shape_nor_clamp_chooses_a_kernel():
    sources = set()
    for shape, clamp in [((1, 128), 1e-4), ((33, 576), 3.5), ((300, 7168), 1e-20)]:
        config.set_amax_clamp_for_quant("e4m3", clamp)
        arguments = checks.arguments_for("per_token_cast", shape=shape, fmt="e4m3", group=128)
        sources.add(checks.run("per_token_cast", arguments)[1].source)
    assert len(sources) == 1


@pytest.mark.parametrize(("group", "round_sf"), [(32832, False), (128, True)])
@pytest.mark.level(1)
def test_the_clamp_keeps_scales_normal(group, round_sf):
    config.set_amax_clamp_for_quant("e4m3", 1e-40)
    with simulate("ascend"):
        data, sf = quant.per_token_cast(torch.zeros(1, 32832, dtype=BF16), "e4m3", group, round_sf=round_sf)
    assert (data.view(torch.uint8).unique().tolist(), sf.unique().tolist()) == ([0], [2.0**-126])


@pytest.mark.parametrize("columns", [510, 512, 514, 1026])
@pytest.mark.parametrize("rows", [31, 32, 33])
@pytest.mark.level(1)
def test_edges_of_a_token_tile(rows, columns):
    """On one core, a ragged tile finds the previous one's values in UB."""
    parameters = {"fmt": "e2m1", "group": 16, "scales": "packed-col", "fill": "special"}
    checks.assert_matches_reference("per_token_cast", 1, shape=(rows, columns), **parameters)


@pytest.mark.parametrize("columns", [255, 256, 257])
@pytest.mark.parametrize("rows", [63, 64, 65, 97])
def test_edges_of_a_channel_tile(rows, columns):
    parameters = {"height": 32, "scales": "packed", "fill": "special"}
    checks.assert_matches_reference("per_channel_cast", 1, shape=(rows, columns), **parameters)


@pytest.mark.parametrize("columns", [32832, 49152, 65536])
@pytest.mark.level(1)
def test_a_row_that_is_longer_than_ub(columns):
    parameters = {"fmt": "e4m3", "group": columns, "scales": "exact", "fill": "special"}
    checks.assert_matches_reference("per_token_cast", 2, shape=(12, columns), **parameters)


@pytest.mark.parametrize("shape", [(256, 512), (300, 650)])
@pytest.mark.level(1)
def test_a_word_of_blocks_that_is_larger_than_ub(shape):
    parameters = {"fmt": "e4m3", "block": SQUARE, "scales": "packed-col", "dtype": "fp32", "fill": "wide"}
    checks.assert_matches_reference("per_block_cast", 2, shape=shape, **parameters)


def around(thresholds):
    """Return blocks whose maxima are the fp32 numbers within three steps of each threshold."""
    maxima = (thresholds.float().view(torch.int32)[:, None] + torch.arange(-3, 4, dtype=torch.int32)).view(FP32)
    return maxima.view(-1, 1) * torch.linspace(-1, 1, 32)


@pytest.mark.parametrize(
    ("fmt", "bound"), [("e5m2", 57344), *(("e2m1", bound) for bound in (6, 7, 6.0000005, 7.3, 7.9999995, 8, 12))]
)
@pytest.mark.level(1)
def test_mx_scales_round_as_a_division_would(fmt, bound, assert_same):
    """The kernel does not divide, so it must place each threshold itself, also where the quotient is subnormal."""
    x = around(bound * torch.exp2(torch.arange(-130, 112, dtype=torch.float64)))
    options = {"scale_alg": 1} if fmt == "e5m2" else {"scale_alg": 2, "dst_type_max": bound, "round_mode": "floor"}
    with simulate("ascend"):
        actual = quant.dynamic_mx_quant(x, dst_type=TYPE_NUMBERS[fmt], **options)
    assert_same(actual, reference.dynamic_mx_quant(x, dst_type=TYPE_NUMBERS[fmt], **options))


@pytest.mark.level(1)
def test_given_scales_beyond_the_range_of_division(assert_same):
    """The hardware's division flushes a subnormal scale, and a subnormal reciprocal."""
    sf = torch.tensor([[2.0**-127, 1.5 * 2.0**-128, 2.0**-126], [1.5 * 2.0**126, 2.0**127, 1.0]]).T.contiguous().T
    x = (sf.repeat_interleave(32, 1) * torch.linspace(-1.9, 1.9, 96)).bfloat16()
    with simulate("ascend"):
        actual = quant.per_token_cast_with_precomputed_sf(x, "e4m3", 32, sf)
    assert_same(actual, reference.per_token_cast_with_precomputed_sf(x, "e4m3", 32, sf))


UNUSUAL = [
    ("per_block_cast", {"shape": (70, 1102), "fmt": "e2m1", "block": (5, 48), "scales": "packed-col", "dtype": "fp16"}),
    ("per_block_cast", {"shape": (75, 8300), "fmt": "e4m3", "block": (37, 1008), "scales": "packed"}),
    ("per_block_cast", {"shape": (9, 601), "fmt": "e4m3", "block": (1, 1), "scales": "packed-col", "dtype": "fp32"}),
    ("per_block_cast", {"shape": (70, 20001), "fmt": "e4m3", "block": (32, 2**40), "scales": "exact-col"}),
    ("per_block_cast_with_sf_only", {"shape": (2100, 130), "fmt": "e2m1", "block": (1000, 1), "scales": "packed"}),
    (
        "per_block_cast_with_precomputed_sf",
        {"shape": (900, 130), "fmt": "e2m1", "block": (96, 1), "scales": "packed32"},
    ),
    ("per_token_cast", {"shape": (70, 100), "fmt": "e2m1", "group": 100, "scales": "packed-col"}),
    ("per_token_cast", {"shape": (7, 7168), "fmt": "e2m1", "group": 7168, "stochastic": True, "dtype": "fp32"}),
    (
        "per_token_cast",
        {"shape": (7, 40000), "fmt": "e4m3", "group": 40000, "source": "e2m1:round", "x_block": (2, 48)},
    ),
    ("per_token_cast", {"shape": (70, 576), "fmt": "e4m3", "group": 16, "source": "e4m3:round-col", "x_block": SMALL}),
    ("per_token_cast", {"shape": (70, 576), "fmt": "e2m1", "group": 64, "source": "e2m1:packed", "x_block": SMALL}),
    ("per_token_cast_with_precomputed_sf", {"shape": (70, 576), "fmt": "e4m3", "group": 32, "dtype": "fp16"}),
    ("per_channel_cast", {"shape": (70, 600), "height": 32, "scales": "exact", "source": "e2m1:packed", "x_group": 48}),
    ("per_token_cast_with_sf_only", {"shape": (12, 65536), "fmt": "e4m3", "group": 65536, "scales": "packed"}),
    ("per_token_cast_with_precomputed_sf", {"shape": (12, 65536), "fmt": "e4m3", "group": 65536, "dtype": "fp32"}),
    ("per_token_cast_and_cast_back", {"shape": (12, 40001), "fmt": "e2m1", "group": 40001}),
    ("per_token_cast_and_cast_back", {"shape": (70, 601), "fmt": "e2m1", "group": 96, "scales": "exact"}),
    ("per_channel_cast", {"shape": (600, 384), "height": 128, "scales": "packed", "source": "e4m3:round"}),
    ("per_channel_cast", {"shape": (600, 384), "height": 128, "scales": "packed", "dtype": "fp32"}),
    ("dynamic_mx_quant", {"shape": (3, 900, 130), "fmt": "e2m1", "axis": 1, "block_size": 224, "round_mode": "floor"}),
    ("dynamic_mx_quant", {"shape": (9, 8100), "fmt": "e4m3", "block_size": 992, "dtype": "fp32"}),
]


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "parameters"), UNUSUAL)
def test_unusual_blocks(name, parameters):
    for fill in ("wide", "special"):
        checks.assert_matches_reference(name, 3, fill=fill, **parameters)


def variant(source, target, rule, rounding="rint", writes="codes", columns=7168):
    pair, dtype, value_bytes = (
        (source, source.dtype, 2) if isinstance(source, Storage) else (None, source, source.itemsize)
    )
    return pair, tiling.choose(dtype, value_bytes, target, rule, rounding, writes, columns)


# Only whole rows depend on the width. These reach every branch and the largest buffers.
LOWERINGS = [
    variant(BF16, Storage(E4M3, SQUARE, 2, True), "power"),
    variant(FP32, Storage(E2M1, SQUARE, 2, False), "power"),
    variant(FP32, Storage(E4M3, SMALL, 1, True), "exact"),
    variant(FP16, Storage(E4M3, SQUARE, 1, False), "exact", writes="scales"),
    variant(BF16, Storage(E4M3, (1, 32), 4, True), "given_exponent"),
    variant(FP32, Storage(E4M3, (1, 16), 1, True), "given"),
    variant(BF16, Storage(E4M3, (1, 7168), 1, False), "exact", "stochastic"),
    variant(BF16, Storage(E2M1, (1, 65536), 2, False), "power", columns=65536),
    variant(Storage(E2M1, (1, 32), 2, True), Storage(E4M3, (1, 128), 1, False), "power"),
    variant(Storage(E4M3, (1, 32), 1, False), Storage(E4M3, (128, 1), 2, False), "power"),
    variant(BF16, Storage(E4M3, (128, 1), 2, False), "power"),
    variant(BF16, Storage(E4M3, (1, 128), 1, False), "power", writes="values"),
    variant(BF16, Storage(E2M1, (1, 32), 1, False), "power", writes="values"),
    variant(FP16, Storage(E2M1, (1, 64), 1, False), "exact", writes="values"),
    variant(FP32, Storage(E4M3, (1, 32), 1, False), "exact", writes="values"),
    variant(FP16, Storage(E4M3, (32, 1), 2, False), "low_power"),
    variant(BF16, Storage(E5M2, (1, 96), 2, False), "low_power"),
    variant(BF16, Storage(E2M1, (32, 1), 2, False), "power", "floor"),
    variant(FP32, Storage(E1M2, (1024, 1), 2, False), "power", "round"),
    variant(BF16, Storage(E2M1, (1, 16), 1, False, is_e4m3=True, has_tensor_scale=True), "searched"),
]


@pytest.mark.sweep
@checks.each_target
@pytest.mark.parametrize(("pair", "cast"), LOWERINGS)
def test_kernels_lower_within_ub(pair, cast, target):
    checks.assert_lowers_within_ub(target, "quant.ascend.blockwise", "quantize", pair, cast)


# On Ascend the blocks of TileKernels have sides of 1 and 32 only.
TOKENS, WIDTHS = 384, (4096, 7168)
DTYPES, FORMATS, SCALES = ("bf16", "fp32"), ("e4m3", "e2m1"), ("round", "exact", "packed-col")


def combinations(**axes):
    """Yield a label and the parameters of each combination. The widths take turns."""
    for number, chosen in enumerate(itertools.product(*axes.values())):
        width, parameters = WIDTHS[number % 2], dict(zip(axes, chosen, strict=True))
        label = " ".join(value for value in chosen if isinstance(value, str) and value)
        yield f"{TOKENS}x{width} {label}", {"shape": (TOKENS, width), **parameters}


def settings(name):
    blocks = {"block": [SMALL]} if name.startswith("per_block") else {"group": [32]}
    if name == "per_channel_cast":
        sources = ("", "e4m3:round", "e4m3:packed-col")  # the first is plain bf16
        return combinations(source=sources, scales=("round", "exact", "packed"), height=[32], x_group=[32])
    if name.endswith("sf_only"):
        return combinations(dtype=DTYPES, fmt=["e4m3"], scales=SCALES, **blocks)
    if name.endswith(("precomputed_sf", "cast_back")):
        return combinations(dtype=DTYPES, fmt=FORMATS, scales=SCALES[:2], **blocks)
    plain = combinations(dtype=DTYPES, fmt=FORMATS, scales=SCALES, **blocks)
    if name == "per_block_cast":
        return plain
    sources = ("e4m3:round", "e2m1:packed")
    pairs = combinations(source=sources, fmt=["e4m3"], scales=("round", "packed-col"), x_block=[SMALL], **blocks)
    return itertools.chain(plain, pairs)


def results_of(library, name, arguments):
    """Call an operator of either library on its own copy of the input, and return all that it wrote."""
    x = arguments["x"].clone() if name.endswith("cast_back") else arguments["x"]
    results = getattr(library, name)(**{**arguments, "x": x})
    return (x,) if results is None else results if isinstance(results, tuple) else (results,)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [
        *(f"per_block_cast{form}" for form in ("", "_with_sf_only", "_with_precomputed_sf")),
        *(f"per_token_cast{form}" for form in ("", "_with_sf_only", "_with_precomputed_sf", "_and_cast_back")),
        "per_channel_cast",
    ],
)
def test_costs_beside_tile_kernels(name, capsys):
    comparison = checks.Comparison()
    for label, parameters in settings(name):
        call = partial(results_of, name=name, arguments=checks.arguments_for(name, **parameters))
        ours, theirs = comparison.measure(name, label, partial(call, quant), lambda peer, call=call: call(peer.quant))
        for got, wanted in zip(ours, theirs, strict=True):
            assert torch.equal(compare.bits(got), compare.bits(wanted)), label
    comparison.conclude(capsys)


@pytest.mark.sweep
def test_mx_costs_beside_tile_kernels(capsys):
    """TileKernels has no MX operator. Its casts with packed scales give the bytes of algorithms 1 and 2."""
    comparison, packed = checks.Comparison(), {"round_sf": True, "use_packed_ue8m0": True}
    x = torch.randn(TOKENS, WIDTHS[1]).bfloat16()
    for fmt, axis, rounds_up in itertools.product(FORMATS, (1, 0), (False, True)):
        if (fmt, axis) == ("e2m1", 0):  # its channel cast has only e4m3
            continue
        scale_alg = rounds_up * (1 if fmt == "e4m3" else 2)
        peer_name = "per_token_cast" if axis else "per_channel_cast"
        ours, theirs = comparison.measure(
            "dynamic_mx_quant",
            f"{TOKENS}x{WIDTHS[1]} bf16 {fmt} axis {axis} algorithm {scale_alg}",
            partial(quant.dynamic_mx_quant, x, axis=axis, dst_type=TYPE_NUMBERS[fmt], scale_alg=scale_alg),
            lambda peer, name=peer_name, fmt=fmt: getattr(peer.quant, name)(x, fmt, 32, **packed),
        )
        if rounds_up:
            for got, wanted in zip(ours, theirs, strict=True):
                assert torch.equal(got.view(torch.uint8).flatten(), wanted.view(torch.uint8).flatten())
    comparison.conclude(capsys)
