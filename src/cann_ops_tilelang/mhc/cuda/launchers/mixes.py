"""Launchers of the steps from the projection's sums to the mixes."""

from collections.abc import Sequence

from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.mhc.cuda.launchers.common import clear, require_streams
from cann_ops_tilelang.mhc.pre_big_fuse import Constants
from cann_ops_tilelang.runtime import Call

_FUSED, _RMSNORM, _SINKHORN, _SPLIT = (
    f"cann_ops_tilelang.mhc.cuda.{module}" for module in ("fused", "rmsnorm", "sinkhorn", "split")
)

_LEAST_TOKENS_PER_PARTIAL = 64


def rmsnorm_forward(
    call: Call,
    out_mul_splitted: Tensor,
    sqrsum_splitted: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out: Tensor,
    group_size: int,
    eps: float,
) -> None:
    tensors = out_mul_splitted[:, :, 0], sqrsum_splitted[..., 0], out_mul[:, 0], sqrsum[:, 0], out
    cuda.kernel(_RMSNORM, "rmsnorm_forward", out.shape[1])(*tensors, float(group_size), eps)


def rmsnorm_backward(
    call: Call,
    out_grad: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out_mul_grad: Tensor,
    sqrsum_grad: Tensor,
    group_size: int,
    eps: float,
) -> None:
    tensors = (tensor[:, 0] for tensor in (out_mul, sqrsum, out_mul_grad, sqrsum_grad))
    cuda.kernel(_RMSNORM, "rmsnorm_backward", out_grad.shape[1])(out_grad, *tensors, float(group_size), eps)


def split_forward(
    call: Call, input_mixes: Tensor, mhc_scale: Tensor, mhc_base: Tensor, mixes: Sequence[Tensor], *scalars: float
) -> None:
    cuda.kernel(_SPLIT, "split_forward", mixes[0].shape[1])(input_mixes, mhc_scale, mhc_base, *mixes, *scalars)


def split_backward(
    call: Call, mix_grads: Sequence[Tensor], saved: Sequence[Tensor], gradients: Sequence[Tensor], *scalars: float
) -> None:
    (tokens, streams), (input_mixes_grad, *sums) = mix_grads[0].shape, gradients
    require_streams("mhc_pre_split_mixes_backward", streams)
    if not tokens:
        clear(*sums)
        return
    count = min(call.cores, -(-tokens // _LEAST_TOKENS_PER_PARTIAL))
    partials = input_mixes_grad.new_empty(count, 2, input_mixes_grad.shape[1])
    cuda.kernel(_SPLIT, "split_backward", streams)(*mix_grads, *saved, input_mixes_grad, partials, *scalars)
    cuda.kernel(_SPLIT, "add_partials", streams)(partials, *sums)


def sinkhorn_forward(call: Call, logits: Tensor, result: Tensor, repeat: int, eps: float) -> None:
    kernel = cuda.kernel(_SINKHORN, "sinkhorn_forward", require_streams("mhc_sinkhorn_forward", logits.shape[1]))
    kernel(logits.flatten(1), result.flatten(1), repeat, eps)


def sinkhorn_backward(
    call: Call, grad_output: Tensor, logits: Tensor, grad_input: Tensor, repeat: int, eps: float
) -> None:
    streams = require_streams("mhc_sinkhorn_backward", logits.shape[1])
    kernel = cuda.kernel(_SINKHORN, "sinkhorn_backward", streams, repeat)
    kernel(grad_output.flatten(1), logits.flatten(1), grad_input.flatten(1), eps)


def big_fuse(call: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor], constants: Constants) -> None:
    out_mul, sqrsum, mhc_scale, mhc_base, residual = inputs
    _, streams, hidden = residual.shape
    kernel = cuda.kernel(_FUSED, "big_fuse", residual.dtype, require_streams("mhc_pre_big_fuse", streams), hidden)
    kernel(out_mul[0], sqrsum[0], mhc_scale, mhc_base, residual, *outputs, *constants)
