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
