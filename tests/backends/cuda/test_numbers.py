"""The simulator's functions of numbers and bits, at the values where a GPU and the host's C++ differ."""

FLOAT = "__builtin_bit_cast(int, {}) - 0x3f800000"  # the steps above 1
EXPECTED = {
    # The examples and rules of the PTX manual.
    "__fns(0xaaaaaaaa, 3, 1)": 3,
    "__fns(0xaaaaaaaa, 2, 2)": 5,
    "__fns(0xaaaaaaaa, 2, -1)": 1,
    "__fns(0xaaaaaaaa, 2, -2) == ~0u": 1,
    "__fns(0xaaaaaaaa, 2, 0) == ~0u": 1,
    "(int)(x[3] * 1e9f) == 0x7fffffff": 1,
    "(int)(x[3] * -1e9f) == -0x7fffffff - 1": 1,
    "(int)(x[3] / -2)": -1,
    "(int)(x[0] / x[0])": 0,
    "(int)(staged[0]) != 0": 1,  # poison must not turn into a likely number
    "(int64_t)(x[0] / x[0]) == INT64_MIN": 1,
    "(uint)(-x[3])": 0,
    "(uchar)(x[3] * 100)": 44,
    FLOAT.format("__fadd_ru(x[1], 1e-9f)"): 1,
    FLOAT.format("__fsub_rd(x[1], 1e-9f)"): -1,
    FLOAT.format("-__fmaf_rz(x[1], -1, 1e-9f)"): -1,
    FLOAT.format("x[1] - 1e-9f"): 0,
    "__ddiv_ru(x[1], 3) > __ddiv_rd(x[1], 3)": 1,
    FLOAT.format("tl::__tl_cvt_f32_to_tf32_rn<false>(1 + 0x1p-11f)"): 0,
    FLOAT.format("tl::__tl_cvt_f32_to_tf32_rn<false>(1 + 0x3p-11f)"): 0x4000,
    "hnextafter(half_t(1), 1.0001f).bits": 0x3C01,
    "hnextafter(half_t(0), -1.f).bits": 0x8001,
    "hcopysign(half_t::bitcast(0x7c01), -0.f).bits": 0xFC01,
    "[] { signed char a[] = {-1, 2, 3, 4}; int sum = 7; DP4A(a, a, &sum); return sum; }()": 37,
    "__pack_half2(bfloat16_t(1), bfloat16_t(0))": 0x3F80,
    "pack_b8x4<uchar>(1, 2, 3, 0)": 0x030201,
    "tl_pack_int4x2(1, -2)": -31,
}


def test_each_function_gives_a_gpus_result(run_body):
    stores = (f"y[{index}] = {expression};" for index, expression in enumerate(EXPECTED))
    y = run_body("\n".join(["if (threadIdx.x) return;", *stores]))
    assert dict(zip(EXPECTED, y[0].tolist(), strict=False)) == EXPECTED
