"""A kernel outside `quant` can cast values of its own with the codec alone. Here they are `a * b * factor`."""

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends import ascend, cpu, cuda
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend import language as ascend_language
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import language as cpu_language
from cann_ops_tilelang.backends.cuda import language as cuda_language
from cann_ops_tilelang.codec import layout, recipes
from cann_ops_tilelang.codec.ascend import casting as ascend_casting
from cann_ops_tilelang.codec.ascend import launching as ascend_launching
from cann_ops_tilelang.codec.ascend import producers as ascend_producers
from cann_ops_tilelang.codec.ascend.windows import declare_rows
from cann_ops_tilelang.codec.cpu import casting as cpu_casting
from cann_ops_tilelang.codec.cpu import launching as cpu_launching
from cann_ops_tilelang.codec.cpu import matrix
from cann_ops_tilelang.codec.cpu import producers as cpu_producers
from cann_ops_tilelang.codec.cuda import casting as cuda_casting
from cann_ops_tilelang.codec.cuda import launching as cuda_launching
from cann_ops_tilelang.codec.cuda import matrices
from cann_ops_tilelang.codec.cuda import producers as cuda_producers
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.quant.cases.values import values
from cann_ops_tilelang.runtime import Call, Launchers
from cann_ops_tilelang.runtime.call import choose_backend

BF16 = torch.bfloat16


def on_cpu(call, *, a, b, factor, target, how):
    cpu_launching.cast(call, cpu_product, (a, b, factor), target, how)


@cpu.kernel
def cpu_product(cast):
    T = cpu_language.T

    @T.prim_func
    def product(task: T.int64, a: matrix.declare("a", BF16), b: matrix.declare("b", BF16), factor: T.float32):
        target = cpu_casting.parameters(cast)
        with T.Kernel(1):
            producer = cpu_producers.computed(
                lambda row, d, count: V.load(a[row, d], count) * V.load(b[row, d], count) * V.splat(factor), [a, b]
            )
            cpu_casting.run(target, task, producer)

    return product


def on_ascend(call, *, a, b, factor, target, how):
    ascend_launching.cast(call, ascend_product, (a, b, factor), target, how, torch.float32, value_bytes=2 + 2 + 2)


@ascend.kernel
def ascend_product(cast):
    T, S = ascend_language.T, ascend_language.S

    @T.prim_func
    def product(a: declare_rows("a", "bfloat16"), b: declare_rows("b", "bfloat16"), factor: T.float32):
        target = ascend_casting.parameters(cast)
        with T.Kernel(target.cores) as core:
            producer = ascend_producers.computed(
                cast, lambda x, y: A.product(A.product(x, y), A.both(S.vdup(factor, "float32"))), [a, b]
            )
            ascend_casting.run(target, core, producer)

    return product


def on_cuda(call, *, a, b, factor, target, how):
    cuda_launching.cast(call, cuda_product, [factor], [a, b], target, how)


@cuda.kernel
def cuda_product(cast):
    T = cuda_language.T

    @T.prim_func
    def product(factor: T.float32):
        inputs, target = [matrices.parameters(name, BF16) for name in "ab"], cuda_casting.parameters(cast)
        with T.Kernel(target.blocks, threads=cast.tiling.threads) as block:
            cuda_casting.run(target, block, cuda_producers.computed(lambda x, y: x * y * factor, inputs))

    return product


def fused_cast(a, b, factor, group):
    call = Call("fused_cast", *choose_backend(a, needs_cores=True), a.device)
    data, word = layout.codes(call, a.shape, E4M3), layout.scale_dtype(call, round_sf=True, use_packed_ue8m0=True)
    target, sf = layout.target(call, a.shape, E4M3, (1, group), data, word, column_major=True)
    how = recipes.from_values(round_sf=True, clamp=recipes.clamp_for("e4m3"))
    Launchers(cpu=on_cpu, ascend=on_ascend, cuda=on_cuda)(call, a=a, b=b, factor=factor, target=target, how=how)
    return data, sf


@pytest.mark.level(1, backend="ascend-sim")
@pytest.mark.level(1, backend="cuda-sim")
@pytest.mark.parametrize("shape", [(1, 576), (157, 1104)], ids=str)
def test_a_fused_cast_equals_its_two_steps(shape, device, assert_same):
    a, b = values(shape, "bf16", "special"), values(shape, "bf16", "normal")
    flags = {"use_tma_aligned_col_major_sf": True, "round_sf": True, "use_packed_ue8m0": True}
    product = a.float() * b.float() * 0.3
    fused = fused_cast(a.to(device), b.to(device), 0.3, 128)
    assert_same(fused, ops.per_token_cast(product.to(device), "e4m3", 128, **flags))
    assert_same(fused, reference.per_token_cast(product, "e4m3", 128, **flags))


def test_the_cpu_refuses_a_block_that_it_has_no_room_to_produce():
    a = torch.ones(1, 2**16 + 1, dtype=BF16)
    with pytest.raises(NotImplementedError, match="fused_cast on the CPU takes blocks whose tiles have at most 65536"):
        fused_cast(a, a, 1.0, a.shape[1])
