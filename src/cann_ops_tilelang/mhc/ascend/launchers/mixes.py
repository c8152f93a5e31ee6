"""Launchers of the steps from logits to mixes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.mhc.ascend import mix_tiling, tiling
from cann_ops_tilelang.mhc.pre_big_fuse import Constants
from cann_ops_tilelang.runtime import Call

_RMSNORM, _SPLIT, _SPLIT_GRADIENT, _SINKHORN, _FUSED = (
    f"cann_ops_tilelang.mhc.ascend.{module}" for module in ("rmsnorm", "split", "split_gradient", "sinkhorn", "fused")
)
_INT32_MAX = 2**31 - 1


def rmsnorm_forward(
    call: Call,
    out_mul_splitted: Tensor,
    sqrsum_splitted: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out: Tensor,
    rms_group_size: int,
    rms_eps: float,
) -> None:
    tasks = _rmsnorm_tasks("mhc_reduce_partials_and_rmsnorm_forward", call, *out.shape)
    partials = (tensor.contiguous().flatten(1) for tensor in (out_mul_splitted, sqrsum_splitted))
    kernel = ascend.kernel(_RMSNORM, "rmsnorm_forward", len(out_mul_splitted) > 1)
    kernel(*partials, out_mul.view(-1), sqrsum.view(-1), out.view(-1), 1 / rms_group_size, rms_eps, *tasks)


def rmsnorm_backward(
    call: Call,
    out_grad: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out_mul_grad: Tensor,
    sqrsum_grad: Tensor,
    rms_group_size: int,
    rms_eps: float,
) -> None:
    tasks = _rmsnorm_tasks("mhc_reduce_partials_and_rmsnorm_backward", call, *out_grad.shape)
    inputs = (tensor.contiguous().view(-1) for tensor in (out_grad, out_mul, sqrsum))
    kernel = ascend.kernel(_RMSNORM, "rmsnorm_backward")
    kernel(*inputs, out_mul_grad.view(-1), sqrsum_grad.view(-1), 1 / rms_group_size, rms_eps, *tasks)


def split_forward(
    call: Call,
    input_mixes: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    mixes: Sequence[Tensor],
    post_mult: float,
    eps: float,
) -> None:
    tokens, streams = mixes[0].shape
    tiling.require_streams("mhc_pre_split_mixes_forward", streams, mix_tiling.MAX_STREAMS)
    # Setting a task up costs as much as a group of tokens does, so a task has at least half of its most.
    most = mix_tiling.split_tokens(streams)
    tasks = mix_tiling.spread(tokens, call.cores, most, most // 2)
    inputs = (tensor.contiguous() for tensor in (input_mixes, mhc_scale, mhc_base))
    ascend.kernel(_SPLIT, "split_forward", streams)(*inputs, *mixes, post_mult, eps, *tasks)


def split_backward(
    call: Call,
    mix_grads: Sequence[Tensor],
    saved: Sequence[Tensor],
    gradients: tuple[Tensor, Tensor, Tensor],
    post_mult: float,
    eps: float,
) -> None:
    tokens, streams = mix_grads[0].shape
    tiling.require_streams("mhc_pre_split_mixes_backward", streams, mix_tiling.MAX_STREAMS)
    input_mixes_grad, *sums = gradients
    if not tokens:
        for total in sums:
            total.zero_()
        return
    cores = mix_tiling.split_partials(tokens, streams, call.cores)
    tile, cores = mix_tiling.spread(tokens, cores, mix_tiling.split_tokens(streams), mix_tiling.group_tokens(streams))
    partials = [total[None] if cores == 1 else call.empty((cores, len(total)), torch.float32) for total in sums]
    inputs = (tensor.contiguous() for tensor in (*mix_grads, *saved))
    kernel = ascend.kernel(_SPLIT_GRADIENT, "split_backward", streams)
    kernel(*inputs, input_mixes_grad, *partials, post_mult, eps, tile)
    if cores > 1:
        ascend.kernel(_SPLIT_GRADIENT, "add_partials")(*partials, *sums)


def sinkhorn_forward(call: Call, comb_res_mix: Tensor, comb_res_mix_out: Tensor, repeat: int, eps: float) -> None:
    tokens, streams, _ = comb_res_mix.shape
    tiling.require_streams("mhc_sinkhorn_forward", streams, mix_tiling.MAX_STREAMS)
    matrices = (tensor.contiguous().flatten(1) for tensor in (comb_res_mix, comb_res_mix_out))
    kernel = ascend.kernel(_SINKHORN, "sinkhorn_forward", streams)
    kernel(*matrices, repeat, eps, *_sinkhorn_tasks(call, tokens, streams))


def sinkhorn_backward(call: Call, grad_output: Tensor, x: Tensor, grad_input: Tensor, repeat: int, eps: float) -> None:
    tokens, streams, _ = x.shape
    tiling.require_streams("mhc_sinkhorn_backward", streams, mix_tiling.MAX_STREAMS)
    _require_at_most("mhc_sinkhorn_backward", f"rounds with {streams} streams", repeat, mix_tiling.max_rounds(streams))
    matrices = (tensor.contiguous().flatten(1) for tensor in (grad_output, x, grad_input))
    kernel = ascend.kernel(_SINKHORN, "sinkhorn_backward", streams)
    kernel(*matrices, repeat, eps, *_sinkhorn_tasks(call, tokens, streams))


def big_fuse(call: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor], constants: Constants) -> None:
    (tokens, streams, hidden), dtype = inputs[-1].shape, inputs[-1].dtype
    tiling.require_streams("mhc_pre_big_fuse", streams, mix_tiling.MAX_STREAMS)
    out_mul, sqrsum, *others = (tensor.contiguous() for tensor in inputs)
    row_tiles = tiling.even_tiles(hidden, mix_tiling.fused_width(dtype, streams))
    tasks = mix_tiling.spread(tokens, call.cores, mix_tiling.group_tokens(streams))
    kernel = ascend.kernel(_FUSED, "big_fuse", dtype, streams)
    kernel(out_mul[0], sqrsum[0], *others, *outputs, *constants, 1 / (streams * hidden), *row_tiles, *tasks)


def _rmsnorm_tasks(operator: str, call: Call, tokens: int, logits: int) -> tuple[int, int, int]:
    """Return the kernel's last arguments: the logits of a token, the tokens of a task, and the cores."""
    _require_at_most(operator, "logits for each token", logits, mix_tiling.NORM_ELEMENTS)
    _require_at_most(operator, "logits in all", tokens * logits, _INT32_MAX - mix_tiling.NORM_ELEMENTS)
    most = min(mix_tiling.NORM_TOKENS, mix_tiling.NORM_ELEMENTS // logits)
    unit = min(most, mix_tiling.LANES)
    return logits, *mix_tiling.spread(tokens, call.cores, most // unit * unit, unit)


def _sinkhorn_tasks(call: Call, tokens: int, streams: int) -> tuple[int, int]:
    return mix_tiling.spread(tokens, call.cores, mix_tiling.sinkhorn_tokens(streams), mix_tiling.group_tokens(streams))


def _require_at_most(operator: str, what: str, value: int, limit: int) -> None:
    if value > limit:
        raise NotImplementedError(f"{operator} on Ascend takes at most {limit} {what}, got {value}")
