"""Small kernels for the tests of the launcher and the simulator."""

from cann_ops_tilelang.backends.ascend.language import S, T

WIDTH = 128
TILE_ROWS = 4


def affine():
    """y = scale * x + 1, through a two-stage pipeline and a scratch buffer. `unused` may be None."""
    rows, stride = T.dynamic("rows"), T.dynamic("stride")

    @T.prim_func
    def affine(
        x: T.StridedTensor((rows, WIDTH), (stride, 1), "float32"),
        unused: T.Tensor((2 * rows,), "int32"),
        y: T.Tensor((rows, WIDTH), "float32"),
        scale: T.float32,
        cores: T.int32,
    ):
        with T.Kernel(cores) as core:
            x_ub = T.alloc_shared((TILE_ROWS, WIDTH), "float32")
            scratch_ub = T.alloc_shared((TILE_ROWS, WIDTH), "float32")
            y_ub = T.alloc_shared((TILE_ROWS, WIDTH), "float32")
            T.annotate_buffer_versions({x_ub: 2, y_ub: 2})
            for tile in T.Persistent([T.ceildiv(rows, TILE_ROWS)], cores, core, group_size=1, num_stages=2):
                T.copy(x[tile * TILE_ROWS, 0], x_ub)
                with T.SimdVF():
                    for row, part in T.grid(TILE_ROWS, WIDTH // 64):
                        S.vsts(scratch_ub[row, part * 64], S.vmuls(S.vld(x_ub[row, part * 64]), scale))
                    S.mem_bar("VST_VLD")
                    for row, part in T.grid(TILE_ROWS, WIDTH // 64):
                        S.vsts(y_ub[row, part * 64], S.vadds(S.vld(scratch_ub[row, part * 64]), 1.0))
                T.copy(y_ub, y[tile * TILE_ROWS, 0])

    return affine


def staged_copy(ub_bytes, with_simt):
    """Copies through one buffer of `ub_bytes`."""

    @T.prim_func
    def staged_copy(x: T.Tensor((ub_bytes,), "int8"), y: T.Tensor((ub_bytes,), "int8")):
        with T.Kernel(1):
            x_ub = T.alloc_shared((ub_bytes,), "int8")
            T.copy(x, x_ub)
            if with_simt:
                with T.SimtVF(threads=32):
                    x_ub[T.get_thread_binding()] = T.int8(0)
            T.copy(x_ub, y)

    return staged_copy


def positive_total():
    """Sums 256 numbers with SIMT threads, and asserts that the sum is positive."""

    @T.prim_func
    def positive_total(x: T.Tensor((256,), "float32"), total: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            total_ub = T.alloc_shared((8,), "float32")
            with T.SimtVF(threads=128):
                values, result = T.alloc_fragment((256,), "float32"), T.alloc_fragment((1,), "float32")
                T.copy(x, values)
                T.reduce_sum(values, result, dim=0)
                T.copy(result, total_ub[0:1])
            T.device_assert(total_ub[0] > 0, "the total is not positive", no_stack_info=True)
            total[0] = total_ub[0]

    return positive_total


def narrow_casts(width):
    """Casts a ragged row of fp16 to e5m2, and to e2m1 by rounding down."""
    packed_width = (width + 1) // 2 * 2

    @T.prim_func
    def narrow_casts(
        x: T.Tensor((width,), "float16"),
        bytes_out: T.Tensor((width,), "uint8"),
        nibbles_out: T.Tensor((packed_width,), "float4_e2m1fn"),
    ):
        with T.Kernel(1):
            x_ub = T.alloc_shared((128,), "float16")
            bytes_ub = T.alloc_shared((128,), "uint8")
            nibbles_ub = T.alloc_shared((128,), "float4_e2m1fn")
            T.copy(x, x_ub[:width])
            with T.SimdVF():
                for part in T.serial(2):
                    wide = S.vcvt(S.vld(x_ub[part * 64], "UNPK_B16"), "float32")
                    # As bytes, because TileLang's PK4_B32 store of e5m2 itself compiles to nothing.
                    codes = T.reinterpret(S.vcvt(wide, "float8_e5m2"), "uint8x256")
                    S.vsts(bytes_ub[part * 64], codes, dist="PK4_B32")
                coarse = S.vcvt(S.vld(x_ub[0]), "bfloat16", S.update_mask(width, 16), round="ROUND_F")
                S.vsts(nibbles_ub[0], S.vcvt(coarse, "float4_e2m1fn", round="ROUND_F"), dist="PK4_B32")
            T.copy(bytes_ub[:width], bytes_out)
            T.copy(nibbles_ub[:packed_width], nibbles_out)

    return narrow_casts


def doubled_product():
    """y = 2 a bᵀ, with a partial last tile along K. The sums are cleared at the tile numbered `first`."""

    @T.prim_func
    def doubled_product(
        a: T.Tensor((96, 200), "bfloat16"),
        b: T.Tensor((64, 200), "bfloat16"),
        y: T.Tensor((96, 64), "float32"),
        first: T.int32,
    ):
        with T.Kernel(3) as core:
            a_l1, b_l1 = T.alloc_l1((32, 64), "bfloat16"), T.alloc_l1((64, 64), "bfloat16")
            sums, y_ub = T.alloc_l0c((32, 64), "float32"), T.alloc_shared((16, 64), "float32")
            for tile in T.Pipelined(4, num_stages=2):
                T.copy(a[core * 32, tile * 64], a_l1)
                T.copy(b[0, tile * 64], b_l1)
                T.gemm(a_l1, b_l1, sums, transpose_B=True, clear_accum=tile == first)
            T.dual_copy(sums, y_ub)
            with T.SimdVF():
                for row in T.serial(16):
                    S.vsts(y_ub[row, 0], S.vmuls(S.vld(y_ub[row, 0]), 2.0))
            T.dual_copy(y_ub, y[core * 32 : core * 32 + 32, :])

    return doubled_product


def scaled_product(dtype):
    """y = a bᵀ for MX operands. A word of the scales has those of 64 columns of one row."""

    @T.prim_func
    def scaled_product(
        a: T.Tensor((32, 128), dtype),
        b: T.Tensor((32, 128), dtype),
        a_scales: T.Tensor((2, 32), "uint16"),
        b_scales: T.Tensor((2, 32), "uint16"),
        y: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(1):
            a_l1, b_l1 = T.alloc_l1((32, 128), dtype), T.alloc_l1((32, 128), dtype)
            a_scales_l1, b_scales_l1 = T.alloc_l1((32, 2), "uint16"), T.alloc_l1((32, 2), "uint16")
            sums = T.alloc_l0c((32, 32), "float32")
            T.copy(a, a_l1)
            T.copy(b, b_l1)
            T.copy(a_scales, a_scales_l1, transpose=True)
            T.copy(b_scales, b_scales_l1, transpose=True)
            T.gemm_blockscaled(a_l1, b_l1, sums, a_scales_l1, b_scales_l1, transpose_B=True, clear_accum=True)
            T.copy(sums, y)

    return scaled_product


def too_large_for_l1():
    @T.prim_func
    def too_large_for_l1(x: T.Tensor((512, 512), "float32")):
        with T.Kernel(1):
            x_l1 = T.alloc_l1((512, 512), "float32")
            T.copy(x, x_l1)

    return too_large_for_l1


def doubled_by_threads():
    """y = 2 x, with two elements for each thread, between two buffers whose size is symbolic."""
    rows = T.dynamic("rows")

    @T.prim_func
    def doubled_by_threads(x: T.Tensor((rows, 256), "float32"), y: T.Tensor((rows, 256), "float32")):
        with T.Kernel(1):
            x_ub, y_ub = T.alloc_shared((rows, 256), "float32"), T.alloc_shared((rows, 256), "float32")
            T.copy(x, x_ub)
            with T.SimtVF(threads=128):
                for row in T.serial(rows):
                    for column in T.Parallel(256):
                        y_ub[row, column] = x_ub[row, column] * 2
            T.copy(y_ub, y)
            T.print(rows, msg="rows")

    return doubled_by_threads
