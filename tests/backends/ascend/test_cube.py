"""The Cube, its memories, and the flags between it and the vector cores.

A hand-written kernel holds every variant and `step` picks one, so that it is compiled once.
"""

import pytest
import torch

from cann_ops_tilelang import simulate
from cann_ops_tilelang.backends.ascend import SimulatorFault

pytestmark = pytest.mark.backend("ascend-sim")


def flag(source, target):
    pipes = f"(PIPE_{source}, PIPE_{target}, event_t(0));"
    return f"asc_sync_notify{pipes} asc_sync_wait{pipes}"


def as_bytes(*tensors):
    return torch.cat([tensor.contiguous().view(torch.uint8).flatten() for tensor in tensors])


def small_integers(*shape, seed=0):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).float()


# Each vector core brings 8 rows of a 16 x 16 matrix, and takes back its 8 rows of the product.
RELAY = {
    "fetch": "if ASC_IS_AIV asc_copy_gm2ub_align(a, x + 256 * asc_get_sub_block_id(), 1, 256, 0, 0, 0, {}, 0, 0);",
    "fetched": f"if ASC_IS_AIV {{ {flag('MTE2', 'MTE3')} }}",
    "send": "if ASC_IS_AIV asc_copy_ub2l1(left + 256 * asc_get_sub_block_id(), a, 1, 8, 0, 0);",
    "sent": "if ASC_IS_AIV asc_sync_intra_arrive(PIPE_MTE3, 0);",
    "layout": "if ASC_IS_AIC asc_set_gm2l1_nz_para(1, 1, 16, 0);",
    "copy": "if ASC_IS_AIC asc_copy_gm2l1_nd2nz((half*)right, (half*)(x + 512), 32, {}, 16, 16, 0, 0);",
    "copied": f"if ASC_IS_AIC {{ {flag('MTE2', 'MTE1')} }}",
    "received": "if ASC_IS_AIC { asc_sync_intra_wait(PIPE_MTE1, 0); asc_sync_intra_wait(PIPE_MTE1, 16); }",
    "load a": "if ASC_IS_AIC asc_copy_l12l0a((half*)tile_a, (half*)left, 0, 0, 1, 1, 1, 1);",
    "load b": "if ASC_IS_AIC asc_copy_l12l0b((half*)tile_b, (half*)right, 0, 0, 1, 1, 1, 1);",
    "loaded": f"if ASC_IS_AIC {{ {flag('MTE1', 'M')} }}",
    "multiply": "if ASC_IS_AIC asc_mmad((float*)sums, (half*)tile_a, (half*)tile_b, 16, 16, 16, 3, 1, 0, 1);",
    "one matrix": "if ASC_IS_AIC asc_set_l0c_copy_nz_para(1, 0, 0);",
    "hand out": "if ASC_IS_AIC asc_copy_l0c2ub((float*)b, (float*)sums, 16, 16, 16, 16, 0, asc_dual_dst_mode(1), "
    "asc_unit_flag_mode(3), {}, {}, 0, 1, 0, 0);",
    "handed out": "if ASC_IS_AIC asc_sync_block_arrive(PIPE_FIX, 1);",
    "taken": "if ASC_IS_AIV asc_sync_block_wait(PIPE_MTE3, 1);",
    "store": "if ASC_IS_AIV asc_copy_ub2gm_align(y + 512 * asc_get_sub_block_id(), b, 1, 512, {}, 0, 0);",
    "end": ";",
}
EVERYTHING = "if ASC"
SS_EXCHANGE = "if ASC_IS_AIV words[asc_get_sub_block_id()] = 7; {} if ASC_IS_AIC y[1024] = words[1];"
SS_FLAG = "if ASC_IS_AIV asc_sync_block_arrive(PIPE_S, 2); else asc_sync_block_wait(PIPE_S, 2);"
TO_GM = "if ASC_IS_AIC asc_copy_l0c2gm((float*)y, (float*)sums, 16, 16, 16, 16, {}, {}, {}, {}, 0, 1, 0, 0);"
SCALED = (
    "if ASC_IS_AIC {{ asc_sync(); asc_copy_l12l0a_mx(0, (fp8_e8m0_t*)left, 0, 0, 1, 1, 1, 1); "
    "asc_mmad_mx((float*)sums, (float4_e2m1x2_t*)tile_a, (float4_e2m1x2_t*)tile_b, 16, {k}, 16, 0, 1, 0, 1); }}"
)


def without(name):
    return name, EVERYTHING, f"if (0) {EVERYTHING}"


def twice(name):
    return name, EVERYTHING, f"for (int i = 0; i < 2; ++i) {EVERYTHING}"


def ending(line):
    return "end", ";", line


# A line with a substitution, and the fault's kind, buffer and a part of its detail.
FAULTS = {
    "L1 before its copy": (without("copied"), "race", "right", r"MTE1 reads right\[0\] .* MTE2 still writes"),
    "L0 before its load": (without("loaded"), "race", "tile_a", "M reads .*L0A .* MTE1 still writes"),
    "one vector core is not awaited": (
        ("received", "asc_sync_intra_wait(PIPE_MTE1, 16)", "asc_sync_intra_wait(PIPE_FIX, 16)"),
        "race",
        "left",
        r"left\[256\] .* MTE3 of vector core 1 still writes .* between the cores .*\(on the Cube\)",
    ),
    "the wrong pipe sends": (("handed out", "FIX", "MTE2"), "race", "b", "MTE3 reads .* FIX of the Cube"),
    "sums before the product": (
        ("hand out", "mode(3)", "mode(0)"),
        "race",
        "sums",
        "FIX reads .*L0C .* M still writes",
    ),
    "the unit flag is kept": (("multiply", "16, 3,", "16, 2,"), "deadlock", "sums", "no product has set"),
    "the unit flag is still set": (twice("multiply"), "deadlock", "sums", "the fixpipe has not cleared"),
    "a flag is never sent": (without("handed out"), "deadlock", None, "flag 1, which the Cube does not send"),
    "a flag is never awaited": (twice("sent"), "undefined", None, "from vector core 0 to the Cube is never awaited"),
    "a counter overflows": (
        ending("for (int i = 0; i < 16; ++i) if ASC_IS_AIC asc_sync_intra_arrive(PIPE_M, 5);"),
        "undefined",
        None,
        "more than 15 times",
    ),
    "copies into L1 overlap": (twice("copy"), "race", "right", "pipe barrier"),
    "no clearing": (("multiply", "1, 0, 1)", "1, 0, 0)"), "undefined", "sums", r"adds to sums\[0\] .* never written"),
    "no layout": (without("layout"), "undefined", "right", "no layout"),
    "a load leaves L1's buffer": (("load a", "left, 0, 0", "left, 32, 0"), "bounds", "left", "MTE1 reads"),
    "a product leaves L0C's buffer": (("multiply", "16, 16, 16", "80, 16, 64"), "bounds", "sums", "M writes 20480"),
    "a misaligned tile": (("load b", "(half*)tile_b", "(half*)tile_b + 16"), "alignment", "tile_b", "multiple of 512"),
    "rows that do not split": (("hand out", "sums, 16, 16", "sums, 16, 15"), "undefined", "sums", "15 rows"),
    "operands of two types": (
        ("multiply", "(half*)tile_b", "(float*)tile_b"),
        "unmodelled",
        None,
        "float16 by float32",
    ),
    "scales before their load": (ending(SCALED.format(k=64)), "race", "scales", "M reads .*L0A_MX .* MTE1 still"),
    "half a pair of scales": (ending(SCALED.format(k=32)), "undefined", "sums", "not a multiple of 64"),
    "a quantizing fixpipe": (("hand out", "(float*)b", "(int8_t*)b"), "unmodelled", None, "from float32 to int8"),
    "a vector core multiplies": (("multiply", "IS_AIC", "IS_AIV"), "undefined", None, "a vector core has no pipe M"),
    "the Cube overwrites a vector core's GM": (ending(TO_GM), "conflict", "y", "FIX of the Cube writes"),
    "both vector cores store": (("store", "y + 512 * ", "y + 0 * "), "conflict", "y", "both vector cores of a block"),
    "a word before its flag": (ending(SS_EXCHANGE.format("")), "race", "words", "S .*SS .* between the cores"),
}
VARIANTS = {
    **{name: fault[0] for name, fault in FAULTS.items()},
    "words": ending(SS_EXCHANGE.format(SS_FLAG)),
}


@pytest.fixture(scope="module")
def relay(ascendc):
    """Return a function that runs a variant of `RELAY`, and gives the bytes of `y` and the right product."""
    lines = dict(RELAY)
    for step, (name, old, new) in enumerate(VARIANTS.values(), 1):
        assert old in RELAY[name]
        lines[name] = f"if (step == {step}) {{ {RELAY[name].replace(old, new)} }} else {lines[name]}"
    program = ascendc(lines.values(), mixed=True)

    def run(variant=None):
        left, right, y = small_integers(16, 16), small_integers(16, 16, seed=1), torch.zeros(1056, dtype=torch.uint8)
        program.run([as_bytes(left.half(), right.half()), y, [None, *VARIANTS].index(variant)])
        return y, left @ right.T

    return run


def test_a_product_passes_through_all_three_cores(relay):
    with simulate("ascend") as record:
        y, expected = relay()
    assert torch.equal(y[:1024].view(torch.float32).view(16, 16), expected)
    counts = {"gm_read_bytes": 1024, "l0_loaded_bytes": 1024, "matrix_instructions": 1, "multiply_adds": 16**3}
    assert counts.items() <= record.launches[0].counts.items()


@pytest.mark.parametrize("name", FAULTS)
def test_fault(relay, name):
    _, kind, buffer, detail = FAULTS[name]
    with pytest.raises(SimulatorFault, match=detail) as caught:
        relay(name)
    assert (caught.value.kind, caught.value.buffer) == (kind, buffer)


def test_a_fault_dumps_the_cubes_buffers(relay):
    with pytest.raises(SimulatorFault) as caught:
        relay("L0 before its load")
    place = caught.value.layout["tile_a"]
    assert caught.value.memory[place.start :][:512] == bytes(as_bytes(small_integers(16, 16).half()).tolist())


def test_words_pass_through_ss(relay):
    assert relay("words")[0][1024] == 7


# Two cores each write a row of `y` and then read the other's: who they are, their numbers, the flags, and the write.
PAIRS = {
    "the Cubes of a grid": ("ASC_IS_AIC", "block_idx", "inter", "FIX", TO_GM.replace(")y,", ")(y + 1024 * own),")),
    "the vector cores of a block": (
        "(ASC_IS_AIV && block_idx == 0)",
        "asc_get_sub_block_id()",
        "subblock",
        "MTE3",
        "asc_copy_ub2gm_align(y + 1024 * own, a, 1, 1024, {}, 0, 0);",
    ),
}


@pytest.mark.parametrize(("who", "own", "scope", "pipe", "write"), PAIRS.values(), ids=PAIRS)
def test_a_barrier_orders_two_cores(ascendc, who, own, scope, pipe, write):
    lines = [
        f"if {who} {{ int own = {own}; asc_set_l0c_copy_nz_para(1, 0, 0); {write}",
        f"if (step != 2 || own) asc_sync_{scope}_arrive(step == 1 ? PIPE_MTE2 : PIPE_{pipe}, 3);",
        f"asc_sync_{scope}_wait(PIPE_S, 3); x[own] = y[1024 - 1024 * own]; }}",
    ]
    program = ascendc(lines, cores=2, mixed=True)
    x, y = torch.zeros(2, dtype=torch.uint8), torch.zeros(2048, dtype=torch.uint8)
    program.run([x, y, 0])
    assert x.tolist() == [0xFF, 0xFF]  # what each wrote is poison
    for step, kind in ((1, "conflict"), (2, "deadlock")):  # the wrong pipe arrives; one core stays away
        with pytest.raises(SimulatorFault, match=f"^{kind}"):
            program.run([x, y, step])


# The C++ type of the operands and PyTorch's, and what the kernel sets first.
HF32 = "asc_enable_hf32(); asc_set_hf32_round_mode(asc_hf32_round_mode::NEAREST_{});"
OPERANDS = {
    "int8": ("int8_t", torch.int8, ""),
    "e5m2": ("fp8_e5_t", torch.float8_e5m2, ""),
    "bf16": ("bfloat16_t", torch.bfloat16, ""),
    "fp32": ("float", torch.float32, ""),
    "hf32 to even": ("float", torch.float32, HF32.format("EVEN")),
    "hf32 away": ("float", torch.float32, HF32.format("AWAY")),
    "atomic maximum": ("bfloat16_t", torch.bfloat16, "asc_set_atomic_max_float();"),
}


@pytest.fixture(scope="module")
def transposed(ascendc):
    """A kernel that multiplies 32 x 50 by 50 x 24. Each is transposed on its way, the first in MTE1."""
    lines = []
    for step, (name, dtype, setting) in enumerate(OPERANDS.values()):
        width, sums = dtype.itemsize, "float" if dtype.is_floating_point else "int32_t"
        left, right, a, b = (f"({name}*){buffer}" for buffer in ("left", "right", "tile_a", "tile_b"))
        lines += [
            f"if (step == {step} && ASC_IS_AIC) {{ {setting} asc_set_gm2l1_nz_para(1, 1, 64, 0);",
            f"asc_copy_gm2l1_nd2nz({left}, x, {32 * width}, {{}}, 50, 32, 0, 0);",
            f"asc_copy_gm2l1_dn2nz({right}, x + {50 * 32 * width}, {24 * width}, {{}}, 24, 50, 0, 0); asc_sync();",
            f"asc_copy_l12l0a_transpose({a}, {left}, 0, 0, 4, {width}, 4, 2);",
            f"asc_copy_l12l0b({b}, {right}, 0, 0, 2, {2 * width}, 4, 2); asc_sync();",
            f"asc_mmad(({sums}*)sums, {a}, {b}, 32, 50, 24, 0, 1, 0, 1); asc_sync();",
            "asc_set_l0c_copy_nz_para(1, 0, 0);",
            f"asc_copy_l0c2gm(({sums}*)y, ({sums}*)sums, 24, 32, 24, 32, {{}}, {{}}, {{}}, {{}}, 0, 1, 0, 0); }}",
        ]
    return ascendc(lines, mixed=True)


@pytest.mark.level(1)
@pytest.mark.parametrize("name", OPERANDS)
def test_operand_types_and_transposes(transposed, name):
    dtype = OPERANDS[name][1]
    left, right = small_integers(50, 32), small_integers(50, 24, seed=1)
    rounded = left.clone()
    if dtype == torch.float32:
        left[0], rounded[0] = 1 + 2**-11, {"fp32": 1 + 2**-11, "hf32 to even": 1, "hf32 away": 1 + 2**-10}[name]
    y = torch.ones(32, 24, dtype=torch.float32 if dtype.is_floating_point else torch.int32)
    x = as_bytes(left.to(dtype), right.to(dtype))
    transposed.run([x, y.view(torch.uint8).view(-1), list(OPERANDS).index(name)])
    expected = rounded.T @ right
    assert torch.equal(y.float(), expected.clamp(min=1) if name == "atomic maximum" else expected)


@pytest.mark.level(1)
def test_a_pipelined_product_with_a_vector_epilogue(sample):
    a, b, y = small_integers(96, 200), small_integers(64, 200, seed=1), torch.empty(96, 64)
    with simulate("ascend") as record:
        sample("doubled_product")(a.bfloat16(), b.bfloat16(), y, 0)
    assert torch.equal(y, 2 * a @ b.T)
    counts = record.launches[0].counts
    assert (counts["gm_read_bytes"], counts["multiply_adds"]) == (2 * 200 * (96 + 3 * 64), 96 * 256 * 64)

    with pytest.raises(SimulatorFault, match="clear_accum is missing"):
        sample("doubled_product")(a.bfloat16(), b.bfloat16(), y, -1)


@pytest.mark.level(2)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float4_e2m1fn"])
def test_a_scaled_product(sample, dtype):
    generator = torch.Generator().manual_seed(0)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.randint(16, (2, 32, 128), generator=generator)
    values = torch.cat([magnitudes, -magnitudes])[codes]
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    data = packed if dtype == "float4_e2m1fn" else values.to(torch.float8_e4m3fn)
    # Each operand alone is beyond fp32.
    exponents = torch.randint(2, (2, 32, 4), generator=generator) + torch.tensor([126, -127]).view(2, 1, 1)
    scales, y = (exponents + 127).to(torch.uint8).view(torch.uint16), torch.empty(32, 32)
    sample("scaled_product", dtype)(*data, *scales.mT.contiguous(), y)
    a, b = values.double() * 2 ** exponents.double().repeat_interleave(32, -1)
    assert torch.equal(y.double(), a @ b.T)


@pytest.mark.level(2)
def test_an_overflow_of_l1_is_refused(sample):
    with pytest.raises(NotImplementedError, match=r"needs 1048576 bytes of L1 up to the end of x_l1, .* \(512 KiB\)"):
        sample("too_large_for_l1").lower()
