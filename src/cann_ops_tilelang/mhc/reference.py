"""The mHC operators in plain PyTorch. They compute in `precision`, and round where the contracts do."""

import torch
from torch import Tensor


def expand_to_mhc_forward(x: Tensor, output: Tensor) -> None:
    """See `cann_ops_tilelang.expand_to_mhc_forward`."""
    output.copy_(x[:, None])


def expand_to_mhc_backward(output_grad: Tensor, x_grad: Tensor) -> None:
    """See `cann_ops_tilelang.expand_to_mhc_backward`, which fixes the precision and the order of the sum."""
    first, *others = output_grad.float().unbind(1)
    x_grad.copy_(sum(others, first))


def mhc_head_compute_mix_forward(
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    output_mix: Tensor,
    mhc_pre_eps: float,
    token_block_size: int = 0,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_head_compute_mix_forward`."""
    output_mix.copy_(torch.sigmoid(input_mix.to(precision) * mhc_scale + mhc_base) + mhc_pre_eps)


def mhc_head_compute_mix_backward(
    output_mix_grad: Tensor,
    input_mix: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    input_mix_grad: Tensor,
    mhc_scale_grad_partial: Tensor,
    mhc_base_grad_partial: Tensor,
    num_vec_cores: int,
    token_block_size: int = 0,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_head_compute_mix_backward`. The first partial takes the whole sum."""
    x = input_mix.to(precision)
    sigmoid = torch.sigmoid(x * mhc_scale + mhc_base)
    grad_logit = sigmoid * (1 - sigmoid) * output_mix_grad
    input_mix_grad.copy_(grad_logit * mhc_scale)
    mhc_scale_grad_partial.zero_()[0] = (grad_logit * x).sum()
    mhc_base_grad_partial.zero_()[0] = grad_logit.sum(0)


def mhc_fn_normw_merge_forward(fn: Tensor, normw: Tensor, out_fn: Tensor) -> None:
    """See `cann_ops_tilelang.mhc_fn_normw_merge_forward`."""
    out_fn.copy_(fn * normw)


def mhc_fn_normw_merge_backward(
    fn: Tensor,
    normw: Tensor,
    out_fn_grad: Tensor,
    fn_grad: Tensor,
    normw_grad: Tensor,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_fn_normw_merge_backward`."""
    grad = out_fn_grad.to(precision)
    fn_grad.add_(grad * normw)
    normw_grad.add_((grad * fn).sum(0))


def mhc_gemm_with_sqrsum_forward(
    x: Tensor,
    fn: Tensor,
    out_mul_splitted: Tensor,
    sqrsum_splitted: Tensor,
    n_splits: int = 16,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_gemm_with_sqrsum_forward`."""
    wide = x.to(precision)
    out_mul_splitted.copy_((wide @ fn.to(precision).T)[:, None])
    sqrsum_splitted.copy_(wide.square().sum(1, keepdim=True))


def mhc_gemm_with_sqrsum_backward(
    out_mul_grad: Tensor,
    sqrsum_grad: Tensor,
    x: Tensor,
    fn: Tensor,
    x_grad: Tensor,
    fn_grad: Tensor,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_gemm_with_sqrsum_backward`."""
    grad, wide = out_mul_grad[:, 0].to(precision), x.to(precision)
    x_grad.copy_(grad @ fn.to(precision) + x_grad + 2 * sqrsum_grad * wide)
    fn_grad.copy_(grad.T @ wide)


def mhc_reduce_partials_and_rmsnorm_forward(
    out_mul_splitted: Tensor,
    sqrsum_splitted: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out: Tensor,
    rms_group_size: int,
    rms_eps: float,
    n_splits: int,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_reduce_partials_and_rmsnorm_forward`."""
    products, squares = out_mul_splitted.to(precision).sum(0), sqrsum_splitted.to(precision).sum(0)
    out_mul.copy_(products)
    sqrsum.copy_(squares)
    out.copy_(products[:, 0] * (squares / rms_group_size + rms_eps).rsqrt())


def mhc_reduce_partials_and_rmsnorm_backward(
    out_grad: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out_mul_grad: Tensor,
    sqrsum_grad: Tensor,
    rms_group_size: int,
    rms_eps: float,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_reduce_partials_and_rmsnorm_backward`."""
    grad, rstd = out_grad.to(precision), (sqrsum.to(precision) / rms_group_size + rms_eps).rsqrt()
    out_mul_grad.copy_((grad * rstd)[:, None])
    sqrsum_grad.copy_(-(rstd**3) / (2 * rms_group_size) * (grad * out_mul[:, 0]).sum(1, keepdim=True))


def mhc_pre_split_mixes_forward(
    input_mixes: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    pre_layer_mix: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    mhc_post_mult_value: float,
    mhc_pre_eps: float,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_pre_split_mixes_forward`."""
    streams = pre_layer_mix.shape[1]
    mixes = split_mixes(input_mixes.to(precision), mhc_scale, mhc_base, streams, mhc_post_mult_value, mhc_pre_eps)
    for buffer, mix in zip((pre_layer_mix, post_layer_mix, comb_res_mix), mixes, strict=True):
        buffer.copy_(mix)


def mhc_pre_split_mixes_backward(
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
    mhc_post_mult_value: float,
    mhc_pre_eps: float,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_pre_split_mixes_backward`."""
    pre, post = pre_layer_mix.to(precision) - mhc_pre_eps, post_layer_mix.to(precision)
    grads = [
        pre_layer_mix_grad * pre * (1 - pre),
        post_layer_mix_grad * post * (1 - post / mhc_post_mult_value),
        comb_res_mix_grad.to(precision),
    ]
    segments = input_mixes.split([grad.shape[1] for grad in grads], 1)
    input_mixes_grad.copy_(torch.cat([grad * scale for grad, scale in zip(grads, mhc_scale, strict=True)], 1))
    mhc_scale_grad.copy_(torch.stack([(grad * x).sum() for grad, x in zip(grads, segments, strict=True)]))
    mhc_base_grad.copy_(torch.cat(grads, 1).sum(0))


def mhc_sinkhorn_forward(
    comb_res_mix: Tensor, comb_res_mix_out: Tensor, repeat: int, eps: float, *, precision: torch.dtype = torch.float64
) -> None:
    """See `cann_ops_tilelang.mhc_sinkhorn_forward`."""
    comb_res_mix_out.copy_(sinkhorn(comb_res_mix.to(precision), repeat, eps))


def mhc_sinkhorn_backward(
    grad_output: Tensor,
    x: Tensor,
    grad_input: Tensor,
    repeat: int,
    eps: float,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_sinkhorn_backward`. Autograd derives it."""
    pull_back = torch.func.vjp(lambda logits: sinkhorn(logits, repeat, eps), x.to(precision))[1]
    grad_input.copy_(pull_back(grad_output.to(precision))[0])


def mhc_pre_apply_mix_forward(x: Tensor, mix: Tensor, o: Tensor, *, precision: torch.dtype = torch.float64) -> None:
    """See `cann_ops_tilelang.mhc_pre_apply_mix_forward`."""
    o.copy_((mix.to(precision)[..., None] * x).sum(-2))


def mhc_pre_apply_mix_backward(
    o_grad: Tensor, x: Tensor, mix: Tensor, x_grad: Tensor, *, precision: torch.dtype = torch.float64
) -> Tensor:
    """See `cann_ops_tilelang.mhc_pre_apply_mix_backward`."""
    grad = o_grad.to(precision)[:, None]
    x_grad.copy_(x_grad + mix[..., None] * grad)
    return (grad * x).sum(-1).float()


def mhc_post_forward(
    x: Tensor,
    residual: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    out: Tensor | None = None,
    *,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    """See `cann_ops_tilelang.mhc_post_forward`."""
    mixed = post_layer_mix.to(precision) * x[..., None, :] + comb_res_mix.to(precision).mT @ residual.to(precision)
    return mixed.to(residual.dtype) if out is None else out.copy_(mixed)


def mhc_post_backward(
    x: Tensor,
    residual: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    d_o: Tensor,
    *,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """See `cann_ops_tilelang.mhc_post_backward`."""
    grad = d_o.to(precision)
    return (
        (post_layer_mix * grad).sum(-2).to(x.dtype),
        (comb_res_mix.to(precision) @ grad).to(residual.dtype),
        (x[..., None, :] * grad).sum(-1, keepdim=True).float(),
        (residual.to(precision) @ grad.mT).float(),
    )


def mhc_pre_big_fuse(
    gemm_out_mul: Tensor,
    gemm_out_sqrsum: Tensor,
    mhc_scale: Tensor,
    mhc_base: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor,
    layer_input: Tensor,
    rms_eps: float,
    mhc_pre_eps: float,
    mhc_sinkhorn_eps: float,
    mhc_post_mult_value: float,
    sinkhorn_repeat: int,
    n_splits: int = 16,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_pre_big_fuse`."""
    _, streams, hidden = residual.shape
    rstd = (gemm_out_sqrsum[0, :, None].to(precision) / (streams * hidden) + rms_eps).rsqrt()
    pre, post, comb = split_mixes(
        gemm_out_mul[0] * rstd, mhc_scale, mhc_base, streams, mhc_post_mult_value, mhc_pre_eps
    )
    post_mix.copy_(post)
    comb_mix.copy_(sinkhorn(comb.unflatten(1, (streams, streams)), sinkhorn_repeat, mhc_sinkhorn_eps).flatten(1))
    mhc_pre_apply_mix_forward(residual, pre, layer_input, precision=precision)


def mhc_multilayer_recompute(
    initial_residual: Tensor,
    pre_mix_list: list[Tensor],
    layer_output_list: list[Tensor],
    post_mix_list: list[Tensor],
    comb_mix_list: list[Tensor],
    layer_input_list: list[Tensor],
    residual_list: list[Tensor],
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    """See `cann_ops_tilelang.mhc_multilayer_recompute`."""
    residual = initial_residual
    for layer, pre in enumerate(pre_mix_list):
        mhc_pre_apply_mix_forward(residual, pre[..., 0], layer_input_list[layer], precision=precision)
        if layer < len(residual_list):
            mixes = post_mix_list[layer], comb_mix_list[layer]
            x, out = layer_output_list[layer], residual_list[layer]
            residual = mhc_post_forward(x, residual, *mixes, out, precision=precision)


def split_mixes(
    logits: Tensor, scale: Tensor, base: Tensor, streams: int, post_mult: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mixes of `mhc_pre_split_mixes_forward`, differentiably and in the precision of `logits`."""
    sizes = [streams, streams, streams * streams]
    pre, post, comb = (x * a + b for x, a, b in zip(logits.split(sizes, -1), scale, base.split(sizes), strict=True))
    return pre.sigmoid() + eps, post.sigmoid() * post_mult, comb


def sinkhorn(logits: Tensor, repeat: int, eps: float) -> Tensor:
    """Return the result of `mhc_sinkhorn_forward`, differentiably and in the precision of `logits`."""
    matrix = logits.softmax(-1) + eps
    for axis in [-2, *[-1, -2] * (repeat - 1)]:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return matrix
