"""Kernels as TileLang's users write them, for the tests of the simulator's units."""

import tilelang.language as T


def product(dtype="float16", sums="float32", transposed=False, clears=True):
    """A pipelined product whose last tile of rows is ragged. On sm_90a, TileLang gives it TMA, mbarriers and wgmma."""
    b_shape = (64, 256) if transposed else (256, 64)

    @T.prim_func
    def product(a: T.Tensor((100, 256), dtype), b: T.Tensor(b_shape, dtype), c: T.Tensor((100, 64), sums)):
        with T.Kernel(2, threads=128) as block:
            a_tile, b_tile = T.alloc_shared((64, 64), dtype), T.alloc_shared((64, 64), dtype)
            total, c_tile = T.alloc_fragment((64, 64), sums), T.alloc_shared((64, 64), sums)
            if clears:
                T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(a[block * 64, k * 64], a_tile)
                if transposed:
                    T.copy(b[0, k * 64], b_tile)
                else:
                    T.copy(b[k * 64, 0], b_tile)
                T.gemm(a_tile, b_tile, total, transpose_B=transposed)
            T.copy(total, c_tile)
            T.copy(c_tile, c[block * 64, 0])

    return product


def chained_products():
    """`(a @ b.T) @ b`, whose second product takes its left operand from registers, as attention does."""

    @T.prim_func
    def chained(a: T.Tensor((64, 64), "bfloat16"), b: T.Tensor((64, 64), "bfloat16"), c: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a_tile, b_tile = T.alloc_shared((64, 64), "bfloat16"), T.alloc_shared((64, 64), "bfloat16")
            scores, total = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            narrow = T.alloc_fragment((64, 64), "bfloat16")
            T.copy(a, a_tile)
            T.copy(b, b_tile)
            T.gemm(a_tile, b_tile, scores, transpose_B=True, clear_accum=True)
            T.copy(scores, narrow)
            T.gemm(narrow, b_tile, total, clear_accum=True)
            T.copy(total, c)

    return chained


def running_sums():
    """Adds up the blocks' running sums of `exp(x)`, taken in fp16, with vector atomics."""

    @T.prim_func
    def running_sums(x: T.Tensor((3, 128), "float16"), y: T.Tensor((128,), "float32")):
        with T.Kernel(3, threads=32) as row:
            line = T.alloc_shared((128,), "float32")
            for i in T.Parallel(128):
                line[i] = T.exp(x[row, i])
            T.cumsum(line)
            T.atomic_add(y, line)
            if T.get_thread_binding() == 2:
                T.print(row * 10, msg="row")

    return running_sums


def added_tiles():
    """Each block adds its tile to the result, by a TMA store. The result has fewer rows than a tile."""

    @T.prim_func
    def added_tiles(x: T.Tensor((3, 16, 32), "float32"), y: T.Tensor((13, 32), "float32")):
        with T.Kernel(3, threads=64) as block:
            tile = T.alloc_shared((16, 32), "float32")
            for i, j in T.Parallel(16, 32):
                tile[i, j] = x[block, i, j]
            T.atomic_add(y[0, 0], tile, use_tma=True)

    return added_tiles


def shifted_rows():
    """Two buffers whose size is a constant, and one that grows with `n`. Each thread reads `shift` elements on."""
    n = T.dynamic("n")

    @T.prim_func
    def shifted_rows(x: T.Tensor((n, 32), "float32"), shift: T.int32, y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            i = T.get_thread_binding()
            first, last = T.alloc_shared((32,), "float32"), T.alloc_shared((32,), "float32")
            rows = T.alloc_shared((n, 32), "float32")
            for row in T.serial(n):
                rows[row, i] = x[row, i]
            first[i] = rows[0, i]
            last[i] = rows[n - 1, i]
            y[i] = first[i + shift] + last[i + shift] + rows[0, i]

    return shifted_rows
