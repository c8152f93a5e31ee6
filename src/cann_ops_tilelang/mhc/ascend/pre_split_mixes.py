"""The launchers of the split. The token count and the core count are run-time arguments of the kernels."""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc.ascend import mix_tiling
from cann_ops_tilelang.mhc.ascend.split import split_forward
from cann_ops_tilelang.mhc.ascend.split_gradient import add_partials, split_backward
from cann_ops_tilelang.runtime import Call

MOST_STREAMS = mix_tiling.MAX_STREAMS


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
    # Setting a task up costs as much as a group of tokens does, so a task has at least half of its most.
    most = mix_tiling.split_tokens(streams)
    tasks = mix_tiling.spread(tokens, call.cores, most, most // 2)
    inputs = (tensor.contiguous() for tensor in (input_mixes, mhc_scale, mhc_base))
    split_forward(streams)(*inputs, pre_layer_mix, post_layer_mix, comb_res_mix, post_mult, pre_eps, *tasks)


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
    cores = mix_tiling.split_partials(tokens, streams, call.cores)
    tile, cores = mix_tiling.spread(tokens, cores, mix_tiling.split_tokens(streams), mix_tiling.group_tokens(streams))
    sums = mhc_scale_grad, mhc_base_grad
    partials = [total[None] if cores == 1 else call.empty((cores, len(total)), torch.float32) for total in sums]
    mix_grads = pre_layer_mix_grad, post_layer_mix_grad, comb_res_mix_grad
    saved = input_mixes, pre_layer_mix, post_layer_mix, mhc_scale
    inputs = (tensor.contiguous() for tensor in (*mix_grads, *saved))
    split_backward(streams)(*inputs, input_mixes_grad, *partials, post_mult, pre_eps, tile)
    if cores > 1:
        add_partials()(*partials, *sums)
