"""The kernels that split the logits into mixes. They take as many tokens at a time as a vector has lanes."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.arrays import clear
from cann_ops_tilelang.mhc.cpu.token_groups import count_groups, scales_of, tokens_of, write_gates
from cann_ops_tilelang.mhc.logits import logit_count
from cann_ops_tilelang.runtime import Call


def forward(
    call: Call,
    *,
    input_mixes: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    pre_layer_mix: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    post_mult: float,
    pre_eps: float,
) -> None:
    tokens, streams = pre_layer_mix.shape
    tensors = input_mixes, mhc_scale, mhc_base, pre_layer_mix, post_layer_mix, comb_res_mix
    split_forward(streams)(count_groups(tokens), 2 * input_mixes.nbytes, *tensors, post_mult, pre_eps)


def backward(
    call: Call,
    *,
    pre_layer_mix_grad: Tensor,
    post_layer_mix_grad: Tensor,
    comb_res_mix_grad: Tensor,
    input_mixes: Tensor,
    pre_layer_mix: Tensor,
    post_layer_mix: Tensor,
    mhc_scale: Tensor,
    input_mixes_grad: Tensor,
    mhc_scale_grad: Tensor,
    mhc_base_grad: Tensor,
    post_mult: float,
    pre_eps: float,
) -> None:
    mix_grads = pre_layer_mix_grad, post_layer_mix_grad, comb_res_mix_grad
    saved = input_mixes, pre_layer_mix, post_layer_mix, mhc_scale
    gradients = input_mixes_grad, mhc_scale_grad, mhc_base_grad
    split_backward(pre_layer_mix.shape[1])(1, 0, *mix_grads, *saved, *gradients, post_mult, pre_eps)


@cpu.kernel
def split_forward(streams: int) -> V.PrimFunc:
    (tokens,), logits = V.sizes("tokens"), logit_count(streams)

    @T.prim_func
    def split_forward(
        task: T.int64,
        input_mixes: T.Tensor((tokens, logits), "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        mhc_base: T.Tensor((logits,), "float32"),
        pre_layer_mix: T.Tensor((tokens, streams), "float32"),
        post_layer_mix: T.Tensor((tokens, streams), "float32"),
        comb_res_mix: T.Tensor((tokens, streams * streams), "float32"),
        post_mult: T.float32,
        pre_eps: T.float32,
    ) -> None:
        with T.Kernel(1):
            first, count = tokens_of(task, V.lanes(), tokens)
            scales, z = scales_of(mhc_scale, streams), T.alloc_local((V.lanes(), logits), "float32")
            for token, j in T.grid(count, logits):
                z[token, j] = input_mixes[first + token, j] * scales[j] + mhc_base[j]
            write_gates(pre_layer_mix, first, z, count, 0, 1.0, pre_eps)
            write_gates(post_layer_mix, first, z, count, streams, post_mult, 0.0)
            for token, entry in T.grid(count, streams * streams):
                comb_res_mix[first + token, entry] = z[token, 2 * streams + entry]

    return split_forward


@cpu.kernel
def split_backward(streams: int) -> V.PrimFunc:
    """There is one task: it moves little, and its sums then have one order."""
    (tokens,), logits = V.sizes("tokens"), logit_count(streams)
    gate_shape = tokens, streams

    @T.prim_func
    def split_backward(
        task: T.int64,
        pre_layer_mix_grad: T.Tensor(gate_shape, "float32"),
        post_layer_mix_grad: T.Tensor(gate_shape, "float32"),
        comb_res_mix_grad: T.Tensor((tokens, streams * streams), "float32"),
        input_mixes: T.Tensor((tokens, logits), "float32"),
        pre_layer_mix: T.Tensor(gate_shape, "float32"),
        post_layer_mix: T.Tensor(gate_shape, "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        input_mixes_grad: T.Tensor((tokens, logits), "float32"),
        mhc_scale_grad: T.Tensor((3,), "float32"),
        mhc_base_grad: T.Tensor((logits,), "float32"),
        post_mult: T.float32,
        pre_eps: T.float32,
    ) -> None:
        with T.Kernel(1):
            scales = scales_of(mhc_scale, streams)
            z_grad = T.alloc_local((V.lanes(), logits), "float32")
            # Row 0 is for the base and row 1 for the scale. The totals are doubles, so a long sum loses nothing.
            sums, totals = T.alloc_local((2, logits), "float32"), T.alloc_local((2, logits), "float64")
            clear(totals)
            for group in T.serial(V.ceil_div(tokens, V.lanes())):
                first, count = tokens_of(group, V.lanes(), tokens)
                for token in T.serial(count):
                    t = first + token
                    for m in T.serial(streams):
                        gate = V.keep(pre_layer_mix[t, m] - pre_eps)
                        z_grad[token, m] = pre_layer_mix_grad[t, m] * gate * (1.0 - gate)
                    for m in T.serial(streams):
                        z_grad[token, streams + m] = (
                            post_layer_mix_grad[t, m] * post_layer_mix[t, m] * (1.0 - post_layer_mix[t, m] / post_mult)
                        )
                    for entry in T.serial(streams * streams):
                        z_grad[token, 2 * streams + entry] = comb_res_mix_grad[t, entry]
                clear(sums)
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
