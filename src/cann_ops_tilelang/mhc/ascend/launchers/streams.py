"""Launchers of the kernels that mix the streams themselves."""

from collections.abc import Sequence

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.mhc.ascend import stream_tiling, tiling
from cann_ops_tilelang.mhc.ascend.stream_tiling import MAX_MIXED_STREAMS, RECOMPUTE_LAYERS
from cann_ops_tilelang.runtime import Call

_APPLY, _POST, _MULTILAYER = (f"cann_ops_tilelang.mhc.ascend.{name}" for name in ("apply", "post", "multilayer"))


def apply_forward(call: Call, x: Tensor, mix: Tensor, o: Tensor) -> None:
    tokens, streams, hidden = x.shape
    tiling.require_streams("mhc_pre_apply_mix_forward", streams)
    tiles, columns = tiling.even_tiles(hidden, stream_tiling.apply_forward_width(x.dtype, streams))
    kernel = ascend.kernel(_APPLY, "apply_forward", x.dtype, streams)
    kernel(x.contiguous(), mix.contiguous(), o, tiles, columns, min(call.cores, tokens * tiles))


def apply_backward(call: Call, o_grad: Tensor, x: Tensor, mix: Tensor, x_grad: Tensor, mix_grad: Tensor) -> None:
    tokens, streams, hidden = x.shape
    tiling.require_streams("mhc_pre_apply_mix_backward", streams)
    tiles, columns = tiling.even_tiles(hidden, stream_tiling.apply_backward_width(x.dtype, streams))
    inputs = (tensor.contiguous() for tensor in (o_grad, x, mix))
    kernel = ascend.kernel(_APPLY, "apply_backward", x.dtype, streams)
    kernel(*inputs, x_grad, mix_grad, tiles, columns, min(call.cores, tokens))


def post_forward(
    call: Call, x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor, out: Tensor
) -> None:
    tokens, streams, hidden = residual.shape
    tiling.require_streams("mhc_post_forward", streams, MAX_MIXED_STREAMS)
    tiles, columns = tiling.even_tiles(hidden, stream_tiling.post_forward_width(x.dtype, streams))
    inputs = _post_operands(x, residual, post_layer_mix, comb_res_mix)
    kernel = ascend.kernel(_POST, "post_forward", x.dtype, streams)
    kernel(*inputs, out, tiles, columns, min(call.cores, tokens * tiles))


def post_backward(
    call: Call,
    x: Tensor,
    residual: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    d_o: Tensor,
    *gradients: Tensor,
) -> None:
    tokens, streams, hidden = residual.shape
    tiling.require_streams("mhc_post_backward", streams, MAX_MIXED_STREAMS)
    tiles, columns = tiling.even_tiles(hidden, stream_tiling.post_backward_width(x.dtype, streams))
    inputs = _post_operands(x, residual, post_layer_mix, comb_res_mix)
    kernel = ascend.kernel(_POST, "post_backward", x.dtype, streams)
    kernel(*inputs, d_o.contiguous(), *_post_operands(*gradients), tiles, columns, min(call.cores, tokens))


def recompute(
    call: Call,
    initial_residual: Tensor,
    saved: Sequence[Sequence[Tensor]],
    layer_inputs: Sequence[Tensor],
    residuals: Sequence[Tensor],
) -> None:
    tokens, streams, hidden = shape = initial_residual.shape
    tiling.require_streams("mhc_multilayer_recompute", streams, MAX_MIXED_STREAMS)
    tiles, columns = tiling.even_tiles(hidden, stream_tiling.recompute_width(initial_residual.dtype, streams))
    kernel = ascend.kernel(_MULTILAYER, "recompute", initial_residual.dtype, streams)
    for first in range(0, len(layer_inputs), RECOMPUTE_LAYERS):
        group = slice(first, first + RECOMPUTE_LAYERS)
        start = residuals[first - 1].view(shape) if first else initial_residual.contiguous()
        # A copy made here may be freed once the launch is queued, since its memory is reused in the stream's order.
        lists = [[tensor.contiguous() for tensor in tensors[group]] for tensors in (*saved, layer_inputs, residuals)]
        sizes = len(layer_inputs[group]), len(residuals[group]), tiles, columns, min(call.cores, tokens * tiles)
        addresses = (address for tensors in lists for address in _addresses(tensors))
        kernel(start, *sizes, *addresses, indirect=[tensor for tensors in lists for tensor in tensors])


def _post_operands(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> list[Tensor]:
    """Return the inputs of the final mix, or views of their contiguous gradients, as the kernels take them."""
    return [tensor.contiguous() for tensor in (x, residual, post.flatten(1), comb.flatten(1))]


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors] + [0] * (RECOMPUTE_LAYERS - len(tensors))
