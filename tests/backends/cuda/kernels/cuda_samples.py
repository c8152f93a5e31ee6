"""Small kernels for the tests of the CUDA back end."""

import tilelang.language as T

from cann_ops_tilelang.backends.cuda import dialect as C

THREADS = 64
WIDTH = 4 * THREADS


def reverse_packs():
    """Each row's packs of four in reverse order, through shared memory; and the first elements' sum in each warp."""
    (rows,) = C.sizes("rows")

    @T.prim_func
    def reverse_packs(
        x: T.Tensor((rows, WIDTH), "float32"),
        y: T.Tensor((rows, WIDTH), "float32"),
        sums: T.Tensor((rows, 2), "float32"),
    ):
        with T.Kernel(C.blocks(rows, 1), threads=THREADS) as row:
            pack, staged = C.floats(4), T.alloc_shared((WIDTH,), "float32")
            C.move(pack[0], x[row, 4 * C.thread()], 4)
            C.move(staged[4 * C.thread()], pack[0], 4)
            T.sync_threads()
            C.move(y[row, 4 * C.thread()], staged[4 * (THREADS - 1 - C.thread())], 4)
            for step in T.unroll(5):
                pack[0] += T.shfl_xor(pack[0], 16 >> step)
            if C.thread() % 32 == 0:
                sums[row, C.thread() // 32] = pack[0]

    return reverse_packs


def staging(floats):
    @T.prim_func
    def staging(x: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=1):
            staged = T.alloc_shared((floats,), "float32")
            staged[floats - 1] = x[0]
            x[0] = staged[floats - 1] + 1

    return staging


def as_users_write():
    """Tiles, fragments, a reduction across warps, narrow types and an atomic, with TileLang's own barriers."""
    n = T.dynamic("n")

    @T.prim_func
    def as_users_write(
        x: T.Tensor((n, 256), "bfloat16"),
        count: T.Tensor((1,), "int32"),
        flipped: T.Tensor((n, 256), "float16"),
        codes: T.Tensor((n, 256), "float8_e4m3fn"),
        peaks: T.Tensor((n,), "float32"),
    ):
        with T.Kernel(T.ceildiv(n, 4), threads=256) as tile:
            staged, values = T.alloc_shared((4, 256), "bfloat16"), T.alloc_fragment((4, 256), "float32")
            peak = T.alloc_fragment((4,), "float32")
            T.copy(x[tile * 4, 0], staged)
            T.copy(staged, values)
            T.reduce_absmax(values, peak, dim=1)
            T.copy(peak, peaks[tile * 4])
            for i, j in T.Parallel(4, 256):
                flipped[tile * 4 + i, j] = staged[i, 255 - j]
            for i, j in T.Parallel(4, 256):
                codes[tile * 4 + i, j] = values[i, j] * 16
            T.atomic_add(count[0], 1)

    return as_users_write


def conversions():
    """To each narrow type."""
    (n,) = C.sizes("n")

    @T.prim_func
    def conversions(
        x: T.Tensor((n, 4), "float32"),
        e4m3: T.Tensor((n, 4), "float8_e4m3fn"),
        e5m2: T.Tensor((n, 4), "float8_e5m2"),
        fp16: T.Tensor((n, 4), "float16"),
        bf16: T.Tensor((n, 4), "bfloat16"),
    ):
        with T.Kernel(C.blocks(n), threads=C.THREADS) as block:
            i = C.item(block)
            C.move(e4m3[i, 0], x[i, 0], 4)
            C.move(e5m2[i, 0], x[i, 0], 4)
            C.move(fp16[i, 0], x[i, 0], 4)
            C.move(bf16[i, 0], x[i, 0], 4)

    return conversions


def pipelined():
    """Twice each tile, through stages of shared memory. The last tile is ragged."""

    @T.prim_func
    def pipelined(x: T.Tensor((150, 128), "bfloat16"), y: T.Tensor((150, 128), "float32")):
        with T.Kernel(2, threads=128) as half:
            staged, doubled = T.alloc_shared((32, 64), "bfloat16"), T.alloc_shared((32, 64), "float32")
            for tile in T.Pipelined(5, num_stages=3):
                T.copy(x[tile * 32, half * 64], staged)
                for i, j in T.Parallel(32, 64):
                    doubled[i, j] = staged[i, j] * 2
                T.copy(doubled, y[tile * 32, half * 64])

    return pipelined


def tile_product():
    """One product on a tensor core, with its operands placed as `C.multiply_tiles` says."""

    @T.prim_func
    def tile_product(a: T.Tensor((16, 8), "int32"), b: T.Tensor((8, 8), "int32"), total: T.Tensor((16, 8), "float32")):
        with T.Kernel(1, threads=C.WARP):
            r, q = C.thread() // 4, C.thread() % 4
            left, right, sums = T.alloc_local((4,), "uint32"), T.alloc_local((2,), "uint32"), C.floats(4)
            for i in T.unroll(4):
                left[i] = C.bits(a[r + 8 * (i % 2), q + 4 * (i // 2)])
                sums[i] = total[r + 8 * (i // 2), 2 * q + i % 2]
            for i in T.unroll(2):
                right[i] = C.bits(b[r, q + 4 * i])
            C.multiply_tiles(sums[0], left[0], right[0])
            for i in T.unroll(4):
                total[r + 8 * (i // 2), 2 * q + i % 2] = sums[i]

    return tile_product


def warp_maxima():
    @T.prim_func
    def warp_maxima(x: T.Tensor((64,), "int32"), y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            y[C.thread()] = C.warp_max(x[C.thread()])

    return warp_maxima
