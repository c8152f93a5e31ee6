"""The kernels of the mHC head. A task is one slice of the tokens, and its vectors run across tokens and streams."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.functions import sigmoid
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.cpu.arrays import clear
from cann_ops_tilelang.runtime import Call

_TOKENS_PER_TASK = 1024


def forward(
    call: Call, *, input_mix: Tensor, mhc_scale: Tensor, mhc_base: Tensor, output_mix: Tensor, pre_eps: float
) -> None:
    tokens, streams = input_mix.shape
    slices = -(-tokens // _TOKENS_PER_TASK)
    head_mix_forward(streams)(slices, 2 * input_mix.nbytes, input_mix, mhc_scale, mhc_base, output_mix, pre_eps, slices)


def backward(
    call: Call,
    *,
    output_mix_grad: Tensor,
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    input_mix_grad: Tensor,
    mhc_scale_grad_partial: Tensor,
    mhc_base_grad_partial: Tensor,
) -> None:
    partials, streams = mhc_base_grad_partial.shape
    inputs = output_mix_grad, input_mix, mhc_scale, mhc_base
    gradients = input_mix_grad, mhc_scale_grad_partial, mhc_base_grad_partial
    head_mix_backward(streams)(partials, 3 * input_mix.nbytes, *inputs, *gradients)


@T.macro
def _slice(task: V.Expr, slices: V.Expr, tokens: V.Expr, streams: int) -> tuple[V.Expr, V.Expr]:
    """Return a task's first token and its number of elements."""
    first = V.div(tokens * task, slices)
    return first, (V.div(tokens * (task + 1), slices) - first) * streams


@T.macro
def _repeat(mhc_base: V.Buffer, streams: int) -> V.Buffer:
    """Lay out the bias of every lane of `streams` vectors, after which the pattern starts again."""
    bases = T.alloc_local((streams * V.lanes(),), "float32")
    for token, m in T.grid(V.lanes(), streams):
        bases[token * streams + m] = mhc_base[m]
    return bases


@cpu.kernel
def head_mix_forward(streams: int) -> V.PrimFunc:
    (tokens,) = V.sizes("tokens")

    @T.prim_func
    def head_mix_forward(
        task: T.int64,
        input_mix: T.Tensor((tokens, streams), "float32"),
        mhc_scale: T.Tensor((1,), "float32"),
        mhc_base: T.Tensor((streams,), "float32"),
        output_mix: T.Tensor((tokens, streams), "float32"),
        pre_eps: T.float32,
        slices: T.int64,
    ) -> None:
        with T.Kernel(1):
            first, elements = _slice(task, slices, tokens, streams)
            bases = _repeat(mhc_base, streams)
            for i, count in V.vectors(elements):
                base = V.load(bases[V.mod(i, streams * V.lanes())], V.lanes())
                mix = sigmoid(V.fma(V.load(input_mix[first, i], count), mhc_scale[0], base))[0]
                V.store(output_mix[first, i], mix + pre_eps, count)

    return head_mix_forward


@cpu.kernel
def head_mix_backward(streams: int) -> V.PrimFunc:
    tokens, partials = V.sizes("tokens", "partials")

    @T.prim_func
    def head_mix_backward(
        task: T.int64,
        output_mix_grad: T.Tensor((tokens, streams), "float32"),
        input_mix: T.Tensor((tokens, streams), "float32"),
        mhc_scale: T.Tensor((1,), "float32"),
        mhc_base: T.Tensor((streams,), "float32"),
        input_mix_grad: T.Tensor((tokens, streams), "float32"),
        mhc_scale_grad_partial: T.Tensor((partials, 1), "float32"),
        mhc_base_grad_partial: T.Tensor((partials, streams), "float32"),
    ) -> None:
        with T.Kernel(1):
            first, elements = _slice(task, partials, tokens, streams)
            bases = _repeat(mhc_base, streams)
            scale_sum = T.alloc_local((1,), V.FLOATS)
            base_sums = T.alloc_local((streams * V.lanes(),), "float32")
            scale_sum[0] = V.splat(0.0)
            clear(base_sums)

            for i, count in V.vectors(elements):
                phase = V.mod(i, streams * V.lanes())
                x = V.load(input_mix[first, i], count)
                slope = sigmoid(V.fma(x, mhc_scale[0], V.load(bases[phase], count)))[1]
                grad_logit = slope * V.load(output_mix_grad[first, i], count)
                V.store(input_mix_grad[first, i], grad_logit * mhc_scale[0], count)
                V.store(base_sums[phase], V.load(base_sums[phase], count) + grad_logit, count)
                scale_sum[0] = V.fma(grad_logit, x, scale_sum[0])

            for token, m in T.grid(V.lanes() - 1, streams):
                base_sums[m] += base_sums[(token + 1) * streams + m]
            for m in T.serial(streams):
                mhc_base_grad_partial[task, m] = base_sums[m]
            mhc_scale_grad_partial[task, 0] = V.total(scale_sum[0])

    return head_mix_backward
