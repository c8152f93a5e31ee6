"""The model's instructions against PyTorch, above all the cases that calibration does not reach.

One kernel holds every case, so that it is compiled once. A case reads registers from `a` and gives one register.
"""

import pytest
import torch

from cann_ops_tilelang.backends.ascend import SimulatorFault

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
U8, I16, I32 = torch.uint8, torch.int16, torch.int32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
C_TYPES = {F32: "float", F16: "half", BF16: "bfloat16_t", U8: "uint8_t", I16: "int16_t", I32: "int32_t"}
ALL, ZEROING = "asc_create_mask_b8(PAT_ALL)", "MODE_ZEROING"
ROUNDINGS = "RAFCZ"


def first(dtype):
    return f"vlds_norm(({C_TYPES.get(dtype, dtype)}*)a, 0)"


def second(dtype):
    return f"vlds_norm(({C_TYPES.get(dtype, dtype)}*)(a + 256), 0)"


def as_lanes(mask):
    """Return an expression that is 1 in each byte whose bit is set."""
    return f"vdup<uint8_t>(1, {mask}, {ZEROING})"


def cast(source, target, *options, mask=ALL):
    return f"simd_inst::vcvt<{C_TYPES.get(target, target)}>({first(source)}, {mask}, {', '.join(options)})"


def shuffled(dtype, seed):
    count = 256 // dtype.itemsize
    values = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return (values if dtype == U8 else values - count // 3).to(dtype)


def padded(values, count):
    return torch.cat([values, values.new_zeros(count - len(values))])


def mask_of(lanes, width):
    return torch.nn.functional.pad(lanes[:, None].to(U8), (0, width - 1)).flatten()


def binary(name, dtype, function):
    return f"{name}({first(dtype)}, {second(dtype)}, {ALL}, {ZEROING})", dtype, function


def unary(name, dtype, function, mask=ALL):
    return f"{name}({first(dtype)}, {mask}, {ZEROING})", dtype, lambda a, b: function(a)


def load(name, dtype, function):
    return f"vlds_{name}(({C_TYPES[dtype]}*)a, 0)", dtype, lambda a, b: function(torch.cat([a, b]))


def comparison(name, function):
    expression = as_lanes(f"vcmp_{name}({first(I16)}, {second(I16)}, {ALL})")
    return expression, I16, lambda a, b: mask_of(function(a, b), 2)


def scalar_comparison(name):
    expression = as_lanes(f"vcmps_{name}({first(I16)}, int16_t{{3}}, {ALL})")
    return expression, I16, lambda a, b: mask_of(getattr(torch, name)(a, 3), 2)


def unsigned(x):
    return x.long() & 0xFFFFFFFF


def after(statement, result):
    return f"[&] {{ {statement} return {result}; }}()"


def bits_of(x):
    return (x.view(U8)[:, None] >> torch.arange(8, dtype=U8) & 1).flatten()


def stored(statement):
    """Return an expression for the start of `a` after a store into it."""
    return after(f"{statement} mem_bar(VST_VLD);", first(U8))


LANE = torch.arange(256)
FIVE, THIRDS = "update_mask_b16(5)", "asc_create_mask_b16(PAT_M3)"

# The expression, the type of its two input registers, and the same in PyTorch.
CASES = {
    "add bf16": binary("vadd", BF16, torch.add),
    "subtract with wraparound": binary("vsub", U8, torch.sub),
    "multiply fp16": binary("vmul", F16, torch.mul),
    "minimum": binary("vmin", I16, torch.minimum),
    "xor": binary("vxor", I32, torch.bitwise_xor),
    "not": unary("vnot", I16, torch.bitwise_not),
    "masked negation": unary("vneg", I32, lambda a: padded(-a[:16], 64), "asc_create_mask_b32(PAT_Q)"),
    "arithmetic shift": (f"vshrs({first(I16)}, 3, {ALL}, {ZEROING})", I16, lambda a, b: a >> 3),
    "shift beyond the width": (f"vshrs({first(I32)}, 70, {ALL}, {ZEROING})", I32, lambda a, b: a >> 31),
    "equal": comparison("eq", torch.eq),
    "not equal": comparison("ne", torch.ne),
    "at most": comparison("le", torch.le),
    "greater": comparison("gt", torch.gt),
    **{f"{name} a scalar": scalar_comparison(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "widening sum": unary("vcadd", I16, lambda a: padded(a[:5].sum(0, True).int(), 64), FIVE),
    "block sums": unary("vcgadd", F32, lambda a: padded(a.view(8, 8).sum(1), 64)),
    "pair sums": unary("vcpadd", F32, lambda a: padded(a.view(32, 2).sum(1), 64)),
    "minimum and index": unary("vcmin", I32, lambda a: padded(torch.stack([a.min(), a.argmin().int()]), 64)),
    "masked block maxima": unary(
        "vcgmax", I16, lambda a: padded(torch.tensor([a[:5].max(), *[-32768] * 7]).short(), 128), FIVE
    ),
    "merging the bits of floats": (
        after(f"auto x = {first(F16)}; ::vxor(x, x, {second(F16)}, {FIVE}, MODE_MERGING);", "x"),
        I16,
        lambda a, b: a ^ b * (LANE[:128] < 5),
    ),
    "merging a multiple in bf16": (
        after(f"auto x = {first(BF16)}; ::vmuls(x, x, bfloat16_t(2), {FIVE}, MODE_MERGING);", "x"),
        BF16,
        lambda a, b: a + a * (LANE[:128] < 5),
    ),
    "merging": (
        f"[&] {{ auto x = {first(I16)}; ::vadds(x, x, 3, {FIVE}, MODE_MERGING); return x; }}()",
        I16,
        lambda a, b: a + 3 * (LANE[:128] < 5).short(),
    ),
    "highest lane": (f"vdupv({first(F32)}, {ALL}, POS_HIGHEST, {ZEROING})", F32, lambda a, b: a[-1].repeat(64)),
    "interleave": (f"vintlv({first(U8)}, {second(U8)}).v1", U8, lambda a, b: torch.stack([a, b], 1).flatten()[256:]),
    "deinterleave": (f"vdintlv({first(F16)}, {second(F16)}).v1", F16, lambda a, b: torch.cat([a, b])[1::2]),
    "pack": (f"vpack<uint16_t>({first(I32)}, HIGHER)", I32, lambda a, b: padded(a.short().flip(0), 128).flip(0)),
    "unpack with sign": (f"vunpack({first(I16)}, HIGHER)", I16, lambda a, b: a[64:].int()),
    "indices wrap": (f"vselr({first(I16)}, {second('uint16_t')})", I16, lambda a, b: a[b.long() % 128]),
    "gather bytes": (
        f"vgather2(a, vshrs({second('uint16_t')}, 8, {ALL}, {ZEROING}), {FIVE})",
        I16,
        lambda a, b: padded(a.view(U8)[b.view(U8)[1:10:2].long()].short(), 128),
    ),
    "upsample": load("upsample", I16, lambda both: both[:64].repeat_interleave(2)),
    "downsample": load("downsample", U8, lambda both: both[::2]),
    "a zero after each": load("unpack", I16, lambda both: torch.nn.functional.pad(both[:64, None], (0, 1)).flatten()),
    "three zeros after each": load("unpack4", U8, lambda both: both[:64].int()),
    "repeat an element": load("brc_elem", F16, lambda both: both[:1].repeat(128)),
    "repeat a block": load("brc_datablock", F32, lambda both: both[:8].repeat(8)),
    "an element a block": load("brc_elem2datablock", I16, lambda both: both[:8].repeat_interleave(16)),
    "every third lane": (as_lanes(THIRDS), U8, lambda a, b: mask_of(LANE[:128] % 3 == 0, 2)),
    "pack a mask": (as_lanes(f"ppack({FIVE}, HIGHER)"), U8, lambda a, b: mask_of((LANE >= 128) & (LANE < 133), 1)),
    "unpack a mask": (as_lanes(f"punpack({FIVE}, LOWER)"), U8, lambda a, b: mask_of(LANE[:64] < 5, 4)),
    "interleave masks": (
        as_lanes(f"pintlv_b16({FIVE}, {THIRDS}).v0"),
        U8,
        lambda a, b: mask_of(torch.stack([LANE[:64] < 5, LANE[:64] % 3 == 0], 1).flatten(), 2),
    ),
    "deinterleave masks": (
        as_lanes(f"pdintlv_b16({FIVE}, {THIRDS}).v1"),
        U8,
        lambda a, b: mask_of(torch.cat([LANE[:128] < 5, LANE[:128] % 3 == 0])[1::2], 2),
    ),
    "widen odd lanes": (cast(F16, F32, "PART_ODD"), F16, lambda a, b: a[1::2].float()),
    "widen a quarter": (cast(U8, "uint32_t", "PART_P2"), U8, lambda a, b: a[2::4].int()),
    "widening integers masks the source": (
        cast("uint16_t", "uint32_t", "PART_ODD", mask=FIVE),
        I16,
        lambda a, b: padded(a[1:5:2].int() & 0xFFFF, 64),
    ),
    "narrow with a sign": (
        cast("int16_t", U8, "RS_ENABLE", "PART_EVEN"),
        I16,
        lambda a, b: a.clamp(min=0),
    ),
    "widen with a sign": (cast(I16, I32, "PART_ODD"), I16, lambda a, b: a[1::2].int()),
    "int16 to fp16": (cast(I16, F16, "ROUND_R"), I16, lambda a, b: a.half()),
    "fp16 to uint8": (cast(F16, U8, "ROUND_R", "RS_ENABLE", "PART_EVEN"), F16, lambda a, b: a.clamp(min=0).short()),
    "absolute difference": binary("vabsdif", F32, lambda a, b: (a - b).abs()),
    "relu": unary("vrelu", I32, torch.relu),
    "leaky relu": (f"vlrelu({first(F32)}, 0.5f, {ALL})", F32, lambda a, b: torch.where(a > 0, a, a / 2)),
    "high half of a product": (
        f"vmull({first('uint32_t')}, {second('uint32_t')}, {ALL}).v1",
        I32,
        lambda a, b: (unsigned(a) * unsigned(b) >> 32).int(),
    ),
    "carry": (
        as_lanes(f"vaddc({first(I32)}, {second(I32)}, {ALL}).v0"),
        I32,
        lambda a, b: mask_of(unsigned(a) + unsigned(b) >= 2**32, 4),
    ),
    "no borrow": (
        as_lanes(f"vsubc({first(I32)}, {second(I32)}, {ALL}).v0"),
        I32,
        lambda a, b: mask_of(unsigned(a) >= unsigned(b), 4),
    ),
    "subtract a borrow": (
        f"vsubcs({first(I32)}, {second(I32)}, update_mask_b32(5), {ALL}).v1",
        I32,
        lambda a, b: a - b - (LANE[:64] >= 5).int(),
    ),
    "cumulative histogram": (
        after(f"auto x = {second('uint16_t')}; chistv2(&x, {first(U8)}, {THIRDS}, Bin_N1);", "x"),
        U8,
        lambda a, b: b.view(I16) + a[::6].long().bincount(minlength=256).cumsum(0)[128:].short(),
    ),
    "squeeze": (f"vsqz({first(I16)}, {THIRDS}, MODE_STORED)", I16, lambda a, b: padded(a[::3], 128)),
    "count lanes before": (f"vusqz<int16_t>({THIRDS})", I16, lambda a, b: ((LANE[:128] + 2) // 3).short()),
    "count down": ("vci<int16_t>(10, DEC_ORDER)", I16, lambda a, b: (137 - LANE[:128]).short()),
    "cast a pair of integers": (
        after(f"auto x = {first(I32)}; *(uint2*)&x = (uint2)((int2*)&x)[1];", "x"),
        I32,
        lambda a, b: torch.cat([a[2:4], a[2:]]),
    ),
    "gather blocks": (
        f"vgatherb(a, [&] {{ auto i = vmuls(vci<int32_t>(1, INC_ORDER), 64, {ALL}, {ZEROING}); "
        "return (vector_u32&)i; }(), update_mask_b32(3))",
        U8,
        lambda a, b: padded(a.view(8, 32)[2::2].flatten(), 256),
    ),
    "advance a pointer": (
        "vlds_norm(vlds_norm_postupdate((float*)a, 8).v1, 0)",
        F32,
        lambda a, b: torch.cat([a, b])[8:72],
    ),
    "store spaced blocks": (
        stored(f"vsstb({second(U8)}, a, 3 << 16, update_mask_b8(40));"),
        U8,
        lambda a, b: torch.cat([b[:32], a[32:96], b[32:40], a[104:]]),
    ),
    "load a mask": (as_lanes("plds_norm((uint32_t*)a, 32)"), U8, lambda a, b: bits_of(a[32:64])),
    "upsample a mask": (
        as_lanes("plds_upsample((uint32_t*)a, 0)"),
        U8,
        lambda a, b: bits_of(a[:16]).repeat_interleave(2),
    ),
    "store a packed mask": (
        stored(f"psts_pack({FIVE}, (uint32_t*)a, 0);"),
        U8,
        lambda a, b: torch.cat([padded(torch.tensor([31], dtype=U8), 16), a[16:]]),
    ),
    "saturate integers": (
        cast("uint16_t", U8, "RS_ENABLE", "PART_ODD"),
        I16,
        lambda a, b: torch.where(a < 0, 255, a).short() << 8,
    ),
}

# These have tests of their own.
EXPRESSIONS = {
    **{name: case[0] for name, case in CASES.items()},
    **{f"to e2m1 {mode}": cast(BF16, "float4_e2m1x2_t", f"ROUND_{mode}", "PART_P0") for mode in ROUNDINGS},
    **{f"to int32 {mode}": cast(F32, I32, f"ROUND_{mode}", "RS_ENABLE") for mode in ROUNDINGS},
    **{f"from int32 {mode}": cast(I32, F32, f"ROUND_{mode}") for mode in ROUNDINGS},
    **{
        f"to {dtype} {saturation}": cast(F32, name, "ROUND_R", saturation, "PART_P0")
        for dtype, name in {F16: "half", BF16: "bfloat16_t", E4M3: "fp8_e4_t", E5M2: "fp8_e5_t"}.items()
        for saturation in ("RS_ENABLE", "RS_DISABLE")
    },
    f"from {E4M3}": cast("fp8_e4_t", F32, "PART_P0"),
    f"from {E5M2}": cast("fp8_e5_t", F32, "PART_P0"),
    f"from {F16}": cast(F16, F32, "PART_EVEN"),
    "maximum": binary("vmax", F32, None)[0],
    "divide": binary("vdiv", F32, None)[0],
    "abs of bf16": unary("vabs", BF16, None)[0],
    "e4m3 by rounding down": cast(F32, "fp8_e4_t", "ROUND_F", "RS_ENABLE", "PART_P0"),
    "bf16 to e4m3": cast(BF16, "fp8_e4_t", "ROUND_R", "RS_ENABLE", "PART_EVEN"),
    "ambiguous mask": cast(BF16, F32, "PART_ODD", mask="asc_create_mask_b32(PAT_ALL)"),
    "signed indices": f"vselr({first(F32)}, {second(I32)})",
}


@pytest.fixture(scope="module")
def evaluate(ascendc):
    """Return a function that gives the bytes of an expression for each register of `a`, and of `b` beside it."""
    vector = [
        f"if (step == {step}) {{ auto result = {expression}; vsts_norm(*(vector_u8*)&result, b, 0, {ALL}); }}"
        for step, expression in enumerate(EXPRESSIONS.values())
    ]
    body = [
        "for (int row = 0; row < step >> 8; ++row) {",
        "asc_copy_gm2ub_align(a, x + 512 * row, 1, 512, 0, 0, 0, {}, 0, 0); asc_sync();",
        "vector_part(a, b, step & 255); asc_sync();",
        "asc_copy_ub2gm_align(y + 256 * row, b, 1, 256, {}, 0, 0); asc_sync();",
        "}",
    ]
    program = ascendc(body, vector)

    def run(name, a, b=None):
        registers = [padded(x.view(U8), -(-x.nbytes // 256) * 256).view(-1, 256) for x in (a, a if b is None else b)]
        result = torch.empty_like(registers[0]).flatten()
        program.run([torch.cat(registers, 1).flatten(), result, len(registers[0]) << 8 | list(EXPRESSIONS).index(name)])
        return result[: a.nbytes]

    return run


def assert_identical(actual, expected):
    """Compare signs of zero too, but not which NaN it is."""
    actual, expected = actual.float(), expected.float()
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(actual[~actual.isnan()].view(I32), expected[~expected.isnan()].view(I32))


def every_value(dtype):
    return torch.arange(256**dtype.itemsize).to(U8 if dtype.itemsize == 1 else I16).view(dtype)


def round_to_grid(x, grid, mode):
    """Return the index in the sorted `grid` of each rounded value. An even index stands for an even code."""
    below = (torch.bucketize(x, grid, right=True) - 1).clamp(0, len(grid) - 1)
    above = torch.bucketize(x, grid).clamp(max=len(grid) - 1)
    middle = (grid[below] + grid[above]) / 2
    on_tie = {"R": below % 2 == 1, "A": x > 0}.get(mode)
    if on_tie is None:
        return torch.where({"F": torch.tensor(False), "C": torch.tensor(True), "Z": x < 0}[mode], above, below)
    return torch.where(torch.where(x == middle, on_tie, x > middle), above, below)


@pytest.mark.parametrize("name", CASES)
def test_instruction(evaluate, name):
    _, dtype, function = CASES[name]
    a, b = shuffled(dtype, 1), shuffled(dtype, 2)
    b[7] = a[7]
    assert evaluate(name, a, b).tolist() == function(a, b).contiguous().view(U8).tolist()


@pytest.mark.parametrize("dtype", [F16, BF16, E4M3, E5M2])
def test_narrowing_rounds_to_nearest_even_and_never_saturates(evaluate, dtype):
    # Every tie of every format, and its neighbours.
    upper = torch.arange(1 << 20, dtype=torch.int64)[:: 1 if dtype == F16 else 8] << 12
    upper = upper[(upper >> 23) % 256 < 150] if dtype == F16 else upper
    x = (upper[:, None] + torch.tensor([-1, 0, 1])).flatten().to(I32).view(F32)
    # e4m3 has no infinity, and whether PyTorch saturates to it depends on the version.
    expected = torch.where(x.abs() > 464, torch.nan, x).to(dtype) if dtype == E4M3 else x.to(dtype)
    for saturation in ("RS_ENABLE", "RS_DISABLE"):
        assert_identical(evaluate(f"to {dtype} {saturation}", x).view(dtype)[:: 4 // dtype.itemsize], expected)


@pytest.mark.parametrize("dtype", [F16, E4M3, E5M2])
def test_widening_is_exact(evaluate, dtype):
    x = every_value(dtype)
    lanes = torch.nn.functional.pad(x.view(U8).view(len(x), -1), (0, 4 - dtype.itemsize)).flatten()
    assert_identical(evaluate(f"from {dtype}", lanes).view(F32), x)


@pytest.mark.parametrize("mode", ROUNDINGS)
def test_e2m1_in_every_rounding_mode(evaluate, mode):
    x = every_value(BF16).nan_to_num(0)
    packed = evaluate(f"to e2m1 {mode}", x)[::4]
    codes = torch.stack([packed & 15, packed >> 4], 1).flatten().long()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    grid = torch.cat([torch.tensor([-6.0]), -magnitudes[1:].flip(0), magnitudes])  # zero at an even index
    expected = grid[round_to_grid(x.double(), grid, mode)].copysign(x)
    assert_identical(torch.cat([magnitudes, -magnitudes])[codes], expected)


@pytest.mark.parametrize("mode", ROUNDINGS)
def test_int32_in_every_rounding_mode(evaluate, mode):
    x, whole = torch.arange(-40, 40) / 4, torch.arange(-10.0, 11)
    assert evaluate(f"to int32 {mode}", x).view(I32).tolist() == whole[round_to_grid(x, whole, mode)].tolist()
    limits = torch.tensor([3e9, -torch.inf, torch.nan])
    assert evaluate(f"to int32 {mode}", limits).view(I32).tolist() == [2**31 - 1, -(2**31), 0]
    for start in (2**25, -(2**25) - 64):
        integers, floats = torch.arange(start, start + 64), torch.arange(start, start + 65, 4).double()
        expected = floats[round_to_grid(integers.double(), floats, mode)]
        assert evaluate(f"from int32 {mode}", integers.int()).view(F32).tolist() == expected.tolist()


def test_special_values(evaluate):
    a, b = torch.tensor([[torch.nan, 1, -0.0, 0, 1e-40, 1e-30], [1, torch.nan, 0, -0.0, 1e-41, 1e10]])
    assert_identical(evaluate("maximum", a, b).view(F32), torch.tensor([torch.nan, torch.nan, 0, 0, 1e-40, 1e10]))
    assert_identical(evaluate("divide", a, b).view(F32), torch.tensor([*[torch.nan] * 5, 0]))


@pytest.mark.parametrize(
    ("name", "detail"),
    [
        ("abs of bf16", "asc_abs does not take bfloat16"),
        ("e4m3 by rounding down", "from float32 to e4m3 does not take ROUND_F"),
        ("bf16 to e4m3", "from bfloat16 to e4m3 is not modelled"),
        ("ambiguous mask", "other lanes of its source than of its result"),
        ("signed indices", "needs an operand of uint32 here, not int32"),
    ],
)
def test_undocumented_combinations_are_refused(evaluate, name, detail):
    with pytest.raises(SimulatorFault, match=detail):
        evaluate(name, torch.zeros(64))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("0, 0, false, {}, 5, 32", [1, 2, 3, *[1] * 29, 6, 7, 8, *[6] * 29]),
        ("0, 0, true, {}, 5, 3", [1, 2, 3, 6, 7, 8, *[9] * 26, *[0xFF] * 32]),
        ("2, 1, false, {}, 5, 32", [9, 9, 1, 2, 3, *[9] * 27, 9, 9, 6, 7, 8, *[9] * 27]),
    ],
    ids=["rows repeat their first element", "packed rows are padded once", "explicit padding"],
)
def test_copies_pad_to_whole_blocks(ascendc, options, expected):
    y = torch.zeros(64, dtype=U8)
    body = [
        "asc_set_copy_pad_val(uint8_t{9});",
        f"asc_copy_gm2ub_align(a, x, 2, 3, {options}); asc_sync();",
        "asc_copy_ub2gm_align(y, a, 1, 64, {}, 0, 0);",
    ]
    ascendc(body).run([torch.arange(1, 9, dtype=U8), y, 0])
    assert y.tolist() == expected
