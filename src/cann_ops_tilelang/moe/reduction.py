"""Summing each token's rows of the expert-major layout. This and the expansion are each other's gradient."""

import torch
from torch import Tensor

from cann_ops_tilelang.codec.layout import VALUE_DTYPES
from cann_ops_tilelang.moe import expansion
from cann_ops_tilelang.moe.arguments import MOST_SLOTS, Reduction
from cann_ops_tilelang.moe.ascend import reduction as ascend
from cann_ops_tilelang.moe.cpu import reduction as cpu
from cann_ops_tilelang.moe.cuda import reduction as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, gradient_of, operator
from cann_ops_tilelang.runtime.indices import require_between

SLOTS = Limit("count of slots for a token", cpu=MOST_SLOTS, ascend=MOST_SLOTS, cuda=MOST_SLOTS)
HIDDEN = Limit("hidden size", cpu=2**62, ascend=ascend.MOST_HIDDEN, cuda=2**62)

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
_launch_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)


def reduce_fused(
    x: Tensor | tuple[Tensor, Tensor],
    topk_weights: Tensor | None,
    token_topk_to_pos: Tensor,
    fp8_format: str = "",
    sf: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return `(tokens, hidden)`, the weighted sum of each token's rows. With `p = token_topk_to_pos[t, k]`:

        result[t] = Σ_k topk_weights[t, k] * scale[p] * x[p]

    The sum is in fp32, in the order of k, and is rounded once. A slot whose row is -1 is skipped, and its weight is not
    used. The gradient needs each row to belong to at most one slot, as it does after `get_fused_mapping`.

    Args:
        x: `(rows, hidden)` in bf16, fp16 or fp32, which is the result's dtype. Or a pair of that and `scale`, `(rows,)`
            fp32.
        topk_weights: `(tokens, topk)` fp32, or `None` for ones.
        token_topk_to_pos: `(tokens, topk)` int32. The CPU raises `ValueError` for an entry that is neither a row nor
            -1, and an accelerator takes it for -1.
        fp8_format: With `"e4m3"` the result has that format, saturates, and is outside autograd.
        sf: `(1,)` fp32, by which the sum is multiplied before it becomes e4m3.
        out: A buffer to fill and return, outside autograd.
    """
    rows, scale = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, None)
    if out is not None:
        _reduce_fused_out(rows, scale, topk_weights, token_topk_to_pos, fp8_format, sf, out)
        return out
    result = _reduce_fused(rows, scale, topk_weights, token_topk_to_pos, fp8_format, sf)
    return result.detach() if fp8_format else result


def reduce_fused_backward(
    grad: Tensor, x: Tensor, topk_weights: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `(grad_x, grad_weights)` of `reduce_fused` without scales. With `p = token_topk_to_pos[t, k]`:

        grad_x[p]          = topk_weights[t, k] * grad[t]            and 0 for padding
        grad_weights[t, k] = Σ_d grad[t, d] * x[p, d]                and 0 for an empty slot

    Args:
        grad: `(tokens, hidden)`, in the dtype of `x`.
        pos_to_expert: As for `expand_to_fused`.
    """
    return _reduce_fused_backward(grad, x, topk_weights, token_topk_to_pos, pos_to_expert)


@operator()
def _reduce_fused(
    call: Call,
    x: Tensor,
    scale: Tensor | None,
    topk_weights: Tensor | None,
    token_topk_to_pos: Tensor,
    fp8_format: str,
    sf: Tensor | None,
) -> Tensor:
    inputs = Reduction(x, scale, topk_weights, token_topk_to_pos, sf)
    out = call.empty(*_check(call, inputs, fp8_format))
    if out.numel():
        _launch(call, inputs=inputs, out=out)
    return out


@operator("out")
def _reduce_fused_out(
    call: Call,
    x: Tensor,
    scale: Tensor | None,
    topk_weights: Tensor | None,
    token_topk_to_pos: Tensor,
    fp8_format: str,
    sf: Tensor | None,
    out: Tensor,
) -> None:
    inputs = Reduction(x, scale, topk_weights, token_topk_to_pos, sf)
    shape, dtype = _check(call, inputs, fp8_format)
    check.output("out", out, (dtype,), shape)
    if out.numel():
        _launch(call, inputs=inputs, out=out)


@operator(needs_cores=True)
def _reduce_fused_backward(
    call: Call, grad: Tensor, x: Tensor, topk_weights: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor
) -> tuple[Tensor, Tensor]:
    shape, dtype = _check(call, Reduction(x, None, topk_weights, token_topk_to_pos, None), "")
    check.tensor("grad", grad, (dtype,), shape)
    check.tensor("pos_to_expert", pos_to_expert, (torch.int32,), x.shape[:1])
    grad_x, grad_weights = call.empty(x.shape, dtype), call.empty(topk_weights.shape, torch.float32)
    if call.is_real and len(x):  # with no tokens, the expansion only clears the padding
        positions = token_topk_to_pos[:0]
        expansion.launch(call, x=grad[:0], token_topk_to_pos=positions, pos_to_expert=pos_to_expert, expanded=grad_x)
    if grad.numel():
        _launch_backward(
            call,
            grad=grad,
            x=x,
            topk_weights=topk_weights,
            token_topk_to_pos=token_topk_to_pos,
            grad_x=grad_x,
            grad_weights=grad_weights,
        )
    return grad_x, grad_weights


def _check(call: Call, inputs: Reduction, fp8_format: str) -> tuple[tuple[int, int], torch.dtype]:
    """Return the result's shape and dtype."""
    x, scale, topk_weights, token_topk_to_pos, sf = inputs
    rows, hidden = shape = check.axes("x", x, VALUE_DTYPES, "rows", "hidden")
    check.not_empty("x", shape, first_axis=1)
    tokens, topk = slots = check.axes("token_topk_to_pos", token_topk_to_pos, (torch.int32,), "tokens", "topk")
    check.not_empty("token_topk_to_pos", slots, first_axis=1)
    check.one_of("fp8_format", fp8_format, ("", "e4m3"))
    if sf is not None and not fp8_format:
        raise ValueError('sf scales a result in e4m3, so it needs fp8_format="e4m3"')
    for name, factor, wanted in ("scale", scale, (rows,)), ("topk_weights", topk_weights, slots), ("sf", sf, (1,)):
        if factor is not None:
            check.tensor(name, factor, check.FP32, wanted)
    SLOTS.require(call, topk)
    HIDDEN.require(call, hidden)
    require_between(call, "token_topk_to_pos", token_topk_to_pos, -1, rows - 1)
    return (tokens, hidden), torch.float8_e4m3fn if fp8_format else x.dtype


@gradient_of(_reduce_fused)
def _reduction_gradient(
    grad: Tensor, *, x: Tensor, scale: Tensor | None, topk_weights: Tensor | None, token_topk_to_pos: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None, None, None]:
    rows = x.shape[0]
    # The slots without a row share one more, which is then dropped.
    places = torch.where((token_topk_to_pos >= 0) & (token_topk_to_pos < rows), token_topk_to_pos, rows).long()
    marks = token_topk_to_pos.new_full((rows + 1,), -1).index_fill(0, places.flatten(), 0)[:rows]
    if scale is None and topk_weights is None:
        return expansion.expand_to_fused(grad, token_topk_to_pos, marks), None, None, None, None
    weights = torch.ones_like(places, dtype=torch.float32) if topk_weights is None else topk_weights
    if scale is None:
        grad_x, grad_weights = _reduce_fused_backward(grad, x, weights, token_topk_to_pos, marks)
        return grad_x, None, grad_weights, None, None
    scales = torch.cat([scale, scale.new_zeros(1)])[places]
    grad_x, grad_factors = _reduce_fused_backward(grad, x, weights * scales, token_topk_to_pos, marks)
    grad_scale = scale.new_zeros(rows + 1).index_put((places,), grad_factors * weights)[:rows]
    return grad_x, grad_scale, grad_factors * scales, None, None


@gradient_of(expansion._expand_to_fused)
def _expansion_gradient(grad: Tensor, *, token_topk_to_pos: Tensor) -> tuple[Tensor, None, None]:
    return reduce_fused(grad, None, token_topk_to_pos), None, None


@gradient_of(expansion.moe_dispatch, "expanded", "positions", "psum")
def _dispatch_gradient(grad: Tensor, *, positions: Tensor) -> tuple[Tensor, None]:
    return reduce_fused(grad, None, positions), None
