"""The kernels that normalise the projection's sums. A task has as many tokens as a vector has lanes."""

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.arrays import clear
from cann_ops_tilelang.mhc.cpu.token_groups import reciprocal_rms, tokens_of


@cpu.kernel
def rmsnorm_forward(logits: int) -> V.PrimFunc:
    splits, tokens = V.sizes("splits", "tokens")

    @T.prim_func
    def rmsnorm_forward(
        task: T.int64,
        out_mul_splitted: T.Tensor((splits, tokens, logits), "float32"),
        sqrsum_splitted: T.Tensor((splits, tokens), "float32"),
        out_mul: T.Tensor((tokens, logits), "float32"),
        sqrsum: T.Tensor((tokens,), "float32"),
        out: T.Tensor((tokens, logits), "float32"),
        rms_group_size: T.int64,
        rms_eps: T.float32,
    ) -> None:
        with T.Kernel(1):
            first, count = tokens_of(task, V.lanes(), tokens)
            sums = T.alloc_local((logits + 1,), "float32")
            for t in T.serial(first, first + count):
                clear(sums)
                for split in T.serial(splits):
                    for j in T.serial(logits):
                        sums[j] += out_mul_splitted[split, t, j]
                    sums[logits] += sqrsum_splitted[split, t]
                sqrsum[t] = sums[logits]
                rstd = V.keep(reciprocal_rms(sums[logits], rms_group_size, rms_eps))
                for j in T.serial(logits):
                    out_mul[t, j] = sums[j]
                for j in T.serial(logits):
                    out[t, j] = sums[j] * rstd

    return rmsnorm_forward


@cpu.kernel
def rmsnorm_backward(logits: int) -> V.PrimFunc:
    (tokens,) = V.sizes("tokens")

    @T.prim_func
    def rmsnorm_backward(
        task: T.int64,
        out_grad: T.Tensor((tokens, logits), "float32"),
        out_mul: T.Tensor((tokens, logits), "float32"),
        sqrsum: T.Tensor((tokens,), "float32"),
        out_mul_grad: T.Tensor((tokens, logits), "float32"),
        sqrsum_grad: T.Tensor((tokens,), "float32"),
        rms_group_size: T.int64,
        rms_eps: T.float32,
    ) -> None:
        with T.Kernel(1):
            first, count = tokens_of(task, V.lanes(), tokens)
            # A row is shorter than a vector, as a rule. The compiler's own vectors do it faster than partial ones.
            rstds, dots = T.alloc_local((V.lanes(),), "float32"), T.alloc_local((V.lanes(), V.lanes()), "float32")
            T.clear(dots)
            for token in T.serial(count):
                rstds[token] = reciprocal_rms(sqrsum[first + token], rms_group_size, rms_eps)
            for token in T.serial(count):
                t, rstd = first + token, V.keep(rstds[token])
                for j in T.serial(logits):
                    grad = V.keep(out_grad[t, j] * rstd)
                    dots[token, V.mod(j, V.lanes())] += grad * out_mul[t, j]
                    out_mul_grad[t, j] = grad
            for token in T.serial(count):
                # In this order, no power of rstd overflows by itself.
                dot = V.keep(V.total(V.load(dots[token, 0], V.lanes())) * rstds[token])
                sqrsum_grad[first + token] = dot * rstds[token] / T.cast(-2 * rms_group_size, "float32")

    return rmsnorm_backward
