"""What is particular to Ascend in dequantization and the lossless cast. All of it runs in the simulator."""

import itertools
from functools import partial

import pytest
import torch

from cann_ops_tilelang import quant, simulate
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.codec.ascend.storage import LONGEST_SIDE, Storage, operands
from cann_ops_tilelang.codec.formats import E1M2, E2M1, E4M3, E5M2
from cann_ops_tilelang.codec.quantized import Quantized
from cann_ops_tilelang.evaluation import compare
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.runtime import Call

from ..backends.ascend import kernel_checks as checks

TYPE_NUMBERS = {"e4m3": 292, "e5m2": 291, "e2m1": 296, "e1m2": 297}
SQUARE = (128, 128)


def make_pair(shape, fmt, block, word=None, column_major=False):
    data, sf = reference.per_block_cast(torch.randn(shape), fmt, block, round_sf=True)
    return data, reference.store_scales(sf, block, column_major, word)


def assert_same(actual, expected):
    assert compare.mismatch(actual, expected, decodes=actual.itemsize > 1 and actual.is_floating_point()) is None


def check_lossless(x, x_block, block, **flags):
    with simulate("ascend"):
        actual = quant.per_block_cast_lossless(x, "e4m3", x_block, block, round_sf=True, **flags)
    expected = reference.per_block_cast_lossless(x, "e4m3", x_block, block, round_sf=True, **flags)
    for got, wanted in zip(actual, expected, strict=True):
        assert_same(got, wanted)


@pytest.mark.parametrize(
    ("x_block", "block"),
    [
        ((2, 32), SQUARE),
        ((1, 16), SQUARE),
        ((1, 32), (96, 32)),
        ((1, 32), (256, 32)),
        ((1, 32), (1, 96)),
        ((1, 32), (1, 512)),
    ],
)
def test_lossless_cast_refuses_other_blocks(x_block, block):
    x = make_pair((4, 512), "e2m1", x_block)
    with (
        simulate("ascend") as record,
        pytest.raises(NotImplementedError, match="lossless on Ascend takes blocks that are"),
    ):
        quant.per_block_cast_lossless(x, "e4m3", x_block, block, round_sf=True)
    assert record.launches == []


@pytest.mark.parametrize("shape", [(1, LONGEST_SIDE + 1), (LONGEST_SIDE + 1, 1)])
def test_a_side_beyond_32_bits_is_refused(shape):
    data = torch.empty(shape, dtype=torch.uint8, device="meta")
    with pytest.raises(NotImplementedError, match=f"at most {LONGEST_SIDE}"):
        operands(
            Call("cast_back", "ascend", 1, torch.device("cpu")),
            Quantized(data, torch.ones(1, 1), E4M3, (2**40, 2**40), shape[0]),
        )


@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.level(1)
def test_the_token_count_chooses_no_kernel(column_major):
    sources = set()
    for tokens in (1, 128, 129, 300):
        x = make_pair((tokens, 384), "e4m3", SQUARE, column_major=column_major)
        with simulate("ascend") as record:
            quant.cast_back(x, "bf16", SQUARE)
        sources |= {launch.source for launch in record.launches}
    assert len(sources) == 1


def test_scales_that_share_their_memory():
    data, sf = make_pair((300, 384), "e4m3", SQUARE)
    for shared in (sf[:1].expand_as(sf), sf[:, :1].expand_as(sf)):
        with simulate("ascend"):
            assert_same(
                quant.cast_back((data, shared), "bf16", SQUARE), reference.cast_back((data, shared), "bf16", SQUARE)
            )


def one_odd_block(scale, code, others=1.0, place=(130, 17)):
    """Return a pair of 3s whose one block at `place` has this scale, and zeros but for its last code."""
    data, sf = torch.full((131, 288), 0x55, dtype=torch.int8), torch.full((131, 18), others)
    row, j = place
    data[row, 16 * j : 16 * (j + 1)] = 0x08
    data.view(torch.uint8)[row, 16 * j + 15] = code << 4
    sf[row, j] = scale
    return data, sf


# Each of the two registers of a row, a corner tile, and the last row of a register of scales.
@pytest.mark.parametrize("place", [(0, 0), (127, 15), (130, 17)])
@pytest.mark.parametrize(
    ("scale", "code", "others"),
    [
        pytest.param(2.0**-12, 1, 1.0, id="too small"),
        pytest.param(2.0**-12, 15, 1.0, id="too small and negative"),
        pytest.param(2.0**12, 0, 1.0, id="too large for the others"),
        pytest.param(1.5, 1, 1.0, id="no power of two"),
        pytest.param(-1.0, 1, 1.0, id="negative scale"),
        pytest.param(0.0, 1, 2.0**-118, id="zero scale within reach"),
        pytest.param(2.0**-121, 1, 2.0**-121, id="output scale of zero"),
        pytest.param(torch.inf, 0, 2.0**127, id="infinite scale of zeros"),
        pytest.param(torch.nan, 0, 2.0**127, id="NaN scale of zeros"),
    ],
)
def test_lossless_cast_asserts_where_the_cpu_raises(scale, code, others, place):
    x = one_odd_block(scale, code, others, place)
    with pytest.raises(ValueError, match="cannot be cast losslessly"):
        quant.per_block_cast_lossless(x, "e4m3", (1, 32), SQUARE, round_sf=True)
    with simulate("ascend"), pytest.raises(ascend.SimulatorFault, match="cannot be cast losslessly") as caught:
        quant.per_block_cast_lossless(x, "e4m3", (1, 32), SQUARE, round_sf=True)
    assert caught.value.kind == "assertion"


def test_a_later_tile_does_not_clear_the_assertion():
    x = one_odd_block(2.0**-12, 1, place=(0, 0))
    with checks.simulate_on(1), pytest.raises(ascend.SimulatorFault, match="cannot be cast losslessly"):
        quant.per_block_cast_lossless(x, "e4m3", (1, 32), SQUARE, round_sf=True)


@pytest.mark.parametrize(
    ("scale", "code", "others"),
    [
        pytest.param(2.0**-11, 1, 1.0, id="the smallest in reach"),
        pytest.param(2.0**11, 15, 1.0, id="the largest in reach"),
        pytest.param(2.0**-126, 1, 2.0**-120, id="the smallest output scale"),
        pytest.param(2.0**127, 7, 2.0**127, id="the largest input scale"),
        pytest.param(2.0**-126, 8, 1.0, id="zeros out of reach"),
        pytest.param(0.0, 0, 1.0, id="zeros with a scale of zero"),
        pytest.param(1.5, 8, 1.0, id="zeros with no power of two"),
    ],
)
def test_lossless_cast_takes_the_edges_of_its_precondition(scale, code, others):
    check_lossless(one_odd_block(scale, code, others), (1, 32), SQUARE)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("fmt", TYPE_NUMBERS)
def test_every_code_under_every_mx_scale(fmt, dtype):
    y = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    pairs = 4 if fmt in ("e4m3", "e5m2") else 8
    mxscale = torch.arange(256, dtype=torch.uint8).view(256, 1, 1).repeat(1, pairs, 2)
    options = {"src_type": TYPE_NUMBERS[fmt], "out_dtype": dtype}
    with simulate("ascend"):
        assert_same(
            quant.dynamic_mx_dequant(y, mxscale, **options), reference.dynamic_mx_dequant(y, mxscale, **options)
        )


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("block", "word", "column_major", "out"),
    [
        ((1, 1), None, True, "fp32"),  # the most scales that a tile can have
        ((8, 2), None, False, "fp32"),  # likewise for a wide tile
        ((3, 1), torch.int32, False, "bf16"),  # words that straddle tiles down the rows
        ((37, 48), torch.int32, True, "bf16"),  # and across them, in tiles of one row
        ((96, 608), torch.int16, False, "bf16"),  # blocks that are larger than a tile and no multiple of it
    ],
)
def test_blocks_that_do_not_line_up_with_tiles(block, word, column_major, out):
    data, sf = reference.per_block_cast(torch.randn(110, 2602), "e2m1", block, round_sf=True)
    x = data, reference.store_scales(sf * torch.exp2(torch.randint(-9, 9, sf.shape)), block, column_major, word)
    with simulate("ascend"):
        assert_same(quant.cast_back(x, out, block), reference.cast_back(x, out, block))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("x_width", "block", "word", "column_major"),
    [
        (32, (2, 64), torch.int32, True),
        (64, (4, 256), torch.int16, False),
        (128, (64, 128), torch.int16, True),
        (32, (1, 32), None, True),
    ],
)
def test_lossless_cast_between_unusual_blocks(x_width, block, word, column_major):
    data, sf = make_pair((135, 1230), "e2m1", (1, x_width))
    sf = torch.exp2(torch.randint(-4, 8, sf.shape).float())
    x = data, reference.store_scales(sf, (1, x_width), column_major, word)
    check_lossless(x, (1, x_width), block, use_tma_aligned_col_major_sf=column_major, use_packed_ue8m0=bool(word))


# Widths are passed at launch, so one lowering holds for all. These reach every branch and the largest buffers.
LOWERINGS = [
    ("cast_back", "dequantize", Storage(E4M3, (1, 32), 1, True), torch.float32),
    ("cast_back", "dequantize", Storage(E4M3, SQUARE, 4, True), torch.bfloat16),
    ("cast_back", "dequantize", Storage(E4M3, (128, 1), 1, True), torch.float32),
    ("cast_back", "dequantize", Storage(E4M3, (1, 1), 1, False), torch.float32),
    ("cast_back", "dequantize", Storage(E2M1, (1, 16), 1, False, is_e4m3=True, has_tensor_scale=True), torch.bfloat16),
    ("cast_back", "dequantize", Storage(E2M1, (32, 32), 1, False), torch.bfloat16),
    ("cast_back", "dequantize", Storage(E2M1, (1, 128), 2, False), torch.bfloat16),
    ("cast_back", "dequantize", Storage(E2M1, (32, 1), 2, False, mx=True), torch.bfloat16),
    ("cast_back", "dequantize", Storage(E5M2, (1, 96), 2, False, mx=True), torch.float16),
    ("cast_back", "dequantize", Storage(E1M2, (1024, 1), 2, False, mx=True), torch.float32),
    ("per_block_cast_lossless", "widen_losslessly", Storage(E2M1, (1, 32), 1, False), Storage(E4M3, SQUARE, 1, True)),
    ("per_block_cast_lossless", "widen_losslessly", Storage(E2M1, (1, 32), 2, True), Storage(E4M3, (32, 32), 2, True)),
    (
        "per_block_cast_lossless",
        "widen_losslessly",
        Storage(E2M1, (1, 32), 4, False),
        Storage(E4M3, (1, 128), 2, False),
    ),
]


@pytest.mark.sweep
@checks.each_target
@pytest.mark.parametrize(("module", "function", "source", "result"), LOWERINGS)
def test_kernels_lower_within_ub(module, function, source, result, target):
    lowered = checks.assert_lowers_within_ub(target, f"quant.ascend.{module}", function, source, result)
    assertion = {"ascend": "device_assert", "pto": "pto.trap()"}[target]
    assert (assertion in lowered.source) == (module == "per_block_cast_lossless")


TOKENS, WIDTHS = 384, (4096, 7168)
FORMATS = ("e4m3", "e2m1")
SCALES = {"fp32": (None, False), "packed": (torch.int16, False), "packed-col": (torch.int16, True)}


def dequantizations(blocks):
    """Yield settings for the blocks that TileKernels takes on Ascend. Each format meets both widths."""
    for block, fmt in itertools.product(blocks, FORMATS):
        packed = "packed-col" if block == (1, 32) and fmt == "e4m3" else "packed"
        for scales, out, width in (("fp32", "bf16", 4096), (packed, "bf16", 7168), ("fp32", "fp32", 7168)):
            x = make_pair((TOKENS, width), fmt, block, *SCALES[scales])
            yield f"{TOKENS}x{width} {fmt} {block[0]}x{block[1]} {scales} scales to {out}", x, out, block


def cast_back_calls():
    for name, x, out, block in dequantizations([(32, 32), (32, 1)]):
        yield name, *[lambda library, x=x, out=out, block=block: library.cast_back(x, out, block)] * 2


def per_token_cast_back_calls():
    for name, x, out, _ in dequantizations([(1, 32)]):
        yield name, *[lambda library, x=x, out=out: library.per_token_cast_back(x, out, 32)] * 2


def dynamic_mx_dequant_calls():
    """TileKernels has no MX operator, but its `cast_back` reads the same bytes as packed scales."""
    for fmt, (axis, block) in itertools.product(FORMATS, enumerate([(32, 1), (1, 32)])):
        data, sf = x = make_pair((TOKENS, 7168), fmt, block, torch.int16)
        mx = data.view(torch.uint8), sf.view(torch.uint8).unflatten(1, (-1, 2))
        options = {"axis": axis, "src_type": TYPE_NUMBERS[fmt]}
        yield (
            f"{TOKENS}x7168 {fmt} axis {axis} to bf16",
            lambda library, mx=mx, options=options: library.dynamic_mx_dequant(*mx, **options),
            lambda library, x=x, block=block: library.cast_back(x, "bf16", block),
        )


def per_block_cast_lossless_calls():
    for width, scales in itertools.product(WIDTHS, ("fp32", "packed-col")):
        x = make_pair((TOKENS, width), "e2m1", (1, 32), *SCALES[scales])
        arguments = x, "e4m3", (1, 32), (32, 32), scales != "fp32", True, scales != "fp32"
        name = f"{TOKENS}x{width} 1x32 to 32x32 {scales} scales"
        yield name, *[lambda library, arguments=arguments: library.per_block_cast_lossless(*arguments)] * 2


@pytest.mark.sweep
@pytest.mark.parametrize(
    "calls",
    [cast_back_calls, per_token_cast_back_calls, dynamic_mx_dequant_calls, per_block_cast_lossless_calls],
    ids=lambda calls: calls.__name__.removesuffix("_calls"),
)
def test_costs_beside_tile_kernels(calls, capsys):
    comparison, operator = checks.Comparison(), calls.__name__.removesuffix("_calls")
    for name, call_ours, call_theirs in calls():
        ours, theirs = comparison.measure(
            operator, name, partial(call_ours, quant), lambda peer, call=call_theirs: call(peer.quant)
        )
        for got, wanted in zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]:
            assert torch.equal(compare.bits(got), compare.bits(wanted)), name
    comparison.conclude(capsys)
