"""The kernels from the projection's sums to the mixes. A task has as many tokens as a vector has lanes."""

import torch

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.functions import sigmoid
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.sinkhorn import normalize
from cann_ops_tilelang.mhc.cpu.streams import apply_mix
from cann_ops_tilelang.mhc.pre_split_mixes import logit_count


@T.macro
def _tokens_of(task: V.Expr, size: V.Expr, tokens: V.Expr) -> tuple[V.Expr, V.Expr]:
    first = V.keep(task * size)
    return first, V.keep(T.min(tokens - first, size))


def _rstd(sqrsum: V.Expr, group_size: V.Expr, eps: V.Expr) -> V.Expr:
    return 1.0 / V.libm("sqrtf", sqrsum / T.cast(group_size, "float32") + eps)


@T.macro
def _gates(
    target: V.Buffer, first: V.Expr, z: V.Buffer, count: V.Expr, column: int, factor: V.Expr, offset: V.Expr
) -> None:
    """Write `sigmoid * factor + offset` of one segment of `z`. Its rows are packed first, to fill the vectors."""
    streams = int(target.shape[1])
    packed = T.alloc_local((V.lanes() * streams,), "float32")
    for token, m in T.grid(count, streams):
        packed[token * streams + m] = z[token, column + m]
    for i, length in V.vectors(count * streams):
        V.store(target[first, i], V.fma(sigmoid(V.load(packed[i], length))[0], factor, offset), length)


@T.macro
def _scales(mhc_scale: V.Buffer, streams: int) -> V.Buffer:
    """Lay out the scale of each logit."""
    scales = T.alloc_local((logit_count(streams),), "float32")
    for j in T.serial(logit_count(streams)):
        scales[j] = mhc_scale[T.min(V.div(j, streams), 2)]
    return scales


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
        group_size: T.int64,
        eps: T.float32,
    ) -> None:
        with T.Kernel(1):
            first, count = _tokens_of(task, V.lanes(), tokens)
            sums = T.alloc_local((logits + 1,), "float32")
            for t in T.serial(first, first + count):
                T.clear(sums)
                for split in T.serial(splits):
                    for j in T.serial(logits):
                        sums[j] += out_mul_splitted[split, t, j]
                    sums[logits] += sqrsum_splitted[split, t]
                sqrsum[t] = sums[logits]
                rstd = V.keep(_rstd(sums[logits], group_size, eps))
                for j in T.serial(logits):
                    out_mul[t, j] = sums[j]
                for j in T.serial(logits):
                    out[t, j] = sums[j] * rstd

    return rmsnorm_forward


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
        group_size: T.int64,
        eps: T.float32,
    ) -> None:
        with T.Kernel(1):
            first, count = _tokens_of(task, V.lanes(), tokens)
            # A row is shorter than a vector, as a rule. The compiler's own vectors do it faster than partial ones.
            rstds, dots = T.alloc_local((V.lanes(),), "float32"), T.alloc_local((V.lanes(), V.lanes()), "float32")
            T.clear(dots)
            for token in T.serial(count):
                rstds[token] = _rstd(sqrsum[first + token], group_size, eps)
            for token in T.serial(count):
                t, rstd = first + token, V.keep(rstds[token])
                for j in T.serial(logits):
                    grad = V.keep(out_grad[t, j] * rstd)
                    dots[token, V.mod(j, V.lanes())] += grad * out_mul[t, j]
                    out_mul_grad[t, j] = grad
            for token in T.serial(count):
                # In this order, no power of rstd overflows by itself.
                dot = V.keep(V.total(V.load(dots[token, 0], V.lanes())) * rstds[token])
                sqrsum_grad[first + token] = dot * rstds[token] / T.cast(-2 * group_size, "float32")

    return rmsnorm_backward


def split_forward(streams: int) -> V.PrimFunc:
    (tokens,), logits = V.sizes("tokens"), logit_count(streams)

    @T.prim_func
    def split_forward(
        task: T.int64,
        input_mixes: T.Tensor((tokens, logits), "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        mhc_base: T.Tensor((logits,), "float32"),
        pre: T.Tensor((tokens, streams), "float32"),
        post: T.Tensor((tokens, streams), "float32"),
        comb: T.Tensor((tokens, streams * streams), "float32"),
        post_mult: T.float32,
        eps: T.float32,
    ) -> None:
        with T.Kernel(1):
            first, count = _tokens_of(task, V.lanes(), tokens)
            scales, z = _scales(mhc_scale, streams), T.alloc_local((V.lanes(), logits), "float32")
            for token, j in T.grid(count, logits):
                z[token, j] = input_mixes[first + token, j] * scales[j] + mhc_base[j]
            _gates(pre, first, z, count, 0, 1.0, eps)
            _gates(post, first, z, count, streams, post_mult, 0.0)
            for token, entry in T.grid(count, streams * streams):
                comb[first + token, entry] = z[token, 2 * streams + entry]

    return split_forward


def split_backward(streams: int) -> V.PrimFunc:
    """There is one task: it moves little, and its sums then have one order."""
    (tokens,), logits = V.sizes("tokens"), logit_count(streams)
    gate_shape = tokens, streams

    @T.prim_func
    def split_backward(
        task: T.int64,
        pre_grad: T.Tensor(gate_shape, "float32"),
        post_grad: T.Tensor(gate_shape, "float32"),
        comb_grad: T.Tensor((tokens, streams * streams), "float32"),
        input_mixes: T.Tensor((tokens, logits), "float32"),
        pre: T.Tensor(gate_shape, "float32"),
        post: T.Tensor(gate_shape, "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        input_mixes_grad: T.Tensor((tokens, logits), "float32"),
        mhc_scale_grad: T.Tensor((3,), "float32"),
        mhc_base_grad: T.Tensor((logits,), "float32"),
        post_mult: T.float32,
        eps: T.float32,
    ) -> None:
        with T.Kernel(1):
            scales = _scales(mhc_scale, streams)
            z_grad = T.alloc_local((V.lanes(), logits), "float32")
            # Row 0 is for the base and row 1 for the scale. The totals are doubles, so a long sum loses nothing.
            sums, totals = T.alloc_local((2, logits), "float32"), T.alloc_local((2, logits), "float64")
            T.clear(totals)
            for group in T.serial(V.ceil_div(tokens, V.lanes())):
                first, count = _tokens_of(group, V.lanes(), tokens)
                for token in T.serial(count):
                    t = first + token
                    for m in T.serial(streams):
                        gate = V.keep(pre[t, m] - eps)
                        z_grad[token, m] = pre_grad[t, m] * gate * (1.0 - gate)
                    for m in T.serial(streams):
                        z_grad[token, streams + m] = post_grad[t, m] * post[t, m] * (1.0 - post[t, m] / post_mult)
                    for entry in T.serial(streams * streams):
                        z_grad[token, 2 * streams + entry] = comb_grad[t, entry]
                T.clear(sums)
                for token in T.serial(count):
                    for j in T.serial(logits):
                        sums[0, j] += z_grad[token, j]
                        sums[1, j] += z_grad[token, j] * input_mixes[first + token, j]
                    for j in T.serial(logits):
                        input_mixes_grad[first + token, j] = z_grad[token, j] * scales[j]
                for row, j in T.grid(2, logits):
                    totals[row, j] += T.cast(sums[row, j], "float64")

            segments = T.alloc_local((3,), "float64")
            T.clear(segments)
            for j in T.serial(logits):
                mhc_base_grad[j] = T.cast(totals[0, j], "float32")
                segments[T.min(V.div(j, streams), 2)] += totals[1, j]
            for segment in T.serial(3):
                mhc_scale_grad[segment] = T.cast(segments[segment], "float32")

    return split_backward


def big_fuse(dtype: torch.dtype, streams: int) -> V.PrimFunc:
    """A task has `size` tokens: fewer than the lanes, if a thread would otherwise have none."""
    (tokens, hidden), logits = V.sizes("tokens", "hidden"), logit_count(streams)

    @T.prim_func
    def big_fuse(
        task: T.int64,
        out_mul: T.Tensor((1, tokens, logits), "float32"),
        sqrsum: T.Tensor((1, tokens), "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        mhc_base: T.Tensor((logits,), "float32"),
        residual: T.Tensor((tokens, streams, hidden), V.storage(dtype)),
        post: T.Tensor((tokens, streams), "float32"),
        comb: T.Tensor((tokens, streams * streams), "float32"),
        layer_input: T.Tensor((tokens, hidden), V.storage(dtype)),
        rms_eps: T.float32,
        pre_eps: T.float32,
        sinkhorn_eps: T.float32,
        post_mult: T.float32,
        repeat: T.int64,
        size: T.int64,
        stream: T.int64,
    ) -> None:
        with T.Kernel(1):
            first, count = _tokens_of(task, size, tokens)
            scales, z = _scales(mhc_scale, streams), T.alloc_local((V.lanes(), logits), "float32")
            for token in T.serial(count):
                rstd = V.keep(_rstd(sqrsum[0, first + token], streams * hidden, rms_eps))
                for j in T.serial(logits):
                    z[token, j] = V.keep(out_mul[0, first + token, j] * rstd) * scales[j] + mhc_base[j]
            pre = T.alloc_local((V.lanes(), streams), "float32")
            _gates(pre, 0, z, count, 0, 1.0, pre_eps)
            _gates(post, first, z, count, streams, post_mult, 0.0)
            normalize(comb[first, 0], z[0, 2 * streams], count, streams, repeat, sinkhorn_eps)
            for token in T.serial(count):
                apply_mix(residual, first + token, pre, token, layer_input, stream)

    return big_fuse
