"""The kernels that split logits into the three mixes. A thread has one logit of a token."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.mhc.cuda.columns import Columns, add_up, total
from cann_ops_tilelang.mhc.logits import logit_count
from cann_ops_tilelang.runtime import Call

MOST_BACKWARD_STREAMS = 16  # a block has a thread for each logit

_LEAST_TOKENS_PER_PARTIAL = 64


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
    tensors = input_mixes, mhc_scale, mhc_base, pre_layer_mix, post_layer_mix, comb_res_mix
    split_forward(pre_layer_mix.shape[1])(*tensors, post_mult, pre_eps)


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
    tokens, streams = pre_layer_mix.shape
    count = min(call.cores, -(-tokens // _LEAST_TOKENS_PER_PARTIAL))
    partials = call.empty((count, 2, logit_count(streams)), torch.float32)
    mix_grads = pre_layer_mix_grad, post_layer_mix_grad, comb_res_mix_grad
    saved = input_mixes, pre_layer_mix, post_layer_mix, mhc_scale
    split_backward(streams)(*mix_grads, *saved, input_mixes_grad, partials, post_mult, pre_eps)
    add_partials(streams)(partials, mhc_scale_grad, mhc_base_grad)


def _segment(j: C.Expr, streams: int) -> C.Expr:
    """Return which of the three mixes a logit is for."""
    return T.min(j // streams, 2)


@cuda.kernel
def split_forward(streams: int) -> C.PrimFunc:
    (tokens,) = C.sizes("tokens")
    logits = logit_count(streams)

    @T.prim_func
    def split_forward(
        input_mixes: T.Tensor((tokens, logits), "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        mhc_base: T.Tensor((logits,), "float32"),
        pre_layer_mix: T.Tensor((tokens, streams), "float32"),
        post_layer_mix: T.Tensor((tokens, streams), "float32"),
        comb_res_mix: T.Tensor((tokens, streams**2), "float32"),
        post_mult: T.float32,
        pre_eps: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(tokens * logits), threads=C.THREADS) as block:
            t, j = C.item(block) // logits, C.item(block) % logits
            if t < tokens:
                logit = C.fma(input_mixes[t, j], mhc_scale[_segment(j, streams)], mhc_base[j])
                sigmoid = C.sigmoid(logit)[0]
                if j < streams:
                    pre_layer_mix[t, j] = sigmoid + pre_eps
                elif j < 2 * streams:
                    post_layer_mix[t, j - streams] = sigmoid * post_mult
                else:
                    comb_res_mix[t, j - 2 * streams] = logit

    return split_forward


@cuda.kernel
def split_backward(streams: int) -> C.PrimFunc:
    """A block makes one partial: for each logit, its share in the gradients of the base and of the scale."""
    tokens, count = C.sizes("tokens", "count")
    columns = Columns(logits := logit_count(streams))

    @T.prim_func
    def split_backward(
        pre_layer_mix_grad: T.Tensor((tokens, streams), "float32"),
        post_layer_mix_grad: T.Tensor((tokens, streams), "float32"),
        comb_res_mix_grad: T.Tensor((tokens, streams**2), "float32"),
        input_mixes: T.Tensor((tokens, logits), "float32"),
        pre_layer_mix: T.Tensor((tokens, streams), "float32"),
        post_layer_mix: T.Tensor((tokens, streams), "float32"),
        mhc_scale: T.Tensor((3,), "float32"),
        input_mixes_grad: T.Tensor((tokens, logits), "float32"),
        partials: T.Tensor((count, 2, logits), "float32"),
        post_mult: T.float32,
        pre_eps: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(count, 1), threads=columns.threads) as block:
            j, grad, own = columns.own(), C.floats(1), C.floats(2)
            T.clear(own)
            for turn in T.serial(columns.turns(block, count, tokens)):
                t = columns.token(block, count, turn)
                if j < streams:
                    sigmoid = pre_layer_mix[t, j] - pre_eps
                    grad[0] = pre_layer_mix_grad[t, j] * sigmoid * (1.0 - sigmoid)
                elif j < 2 * streams:
                    mix = post_layer_mix[t, j - streams]
                    grad[0] = post_layer_mix_grad[t, j - streams] * mix * (1.0 - mix / post_mult)
                else:
                    grad[0] = comb_res_mix_grad[t, j - 2 * streams]
                input_mixes_grad[t, j] = grad[0] * mhc_scale[_segment(j, streams)]
                own[0] += grad[0]
                own[1] = C.fma(grad[0], input_mixes[t, j], own[1])
            sums = add_up(columns, own)
            if C.thread() < logits:
                for k in T.unroll(2):
                    partials[block, k, j] = sums[k, j]

    return split_backward


@cuda.kernel
def add_partials(streams: int) -> C.PrimFunc:
    (count,) = C.sizes("count")
    columns = Columns(logits := logit_count(streams))

    @T.prim_func
    def add_partials(
        partials: T.Tensor((count, 2, logits), "float32"),
        mhc_scale_grad: T.Tensor((3,), "float32"),
        mhc_base_grad: T.Tensor((logits,), "float32"),
    ) -> None:
        with T.Kernel(1, threads=columns.threads):
            j, own = columns.own(), C.floats(2)
            T.clear(own)
            for turn in T.serial(columns.turns(0, 1, count)):
                for k in T.unroll(2):
                    own[k] += partials[columns.token(0, 1, turn), k, j]
            sums = add_up(columns, own)
            if C.thread() < logits:
                mhc_base_grad[j] = sums[0, j]
            if C.thread() < 3:
                mhc_scale_grad[j] = total(sums, 1, j * streams, T.Select(j < 2, (j + 1) * streams, logits))

    return add_partials
