"""The Engram gate, forward and backward."""

import torch
from torch import Tensor

from cann_ops_tilelang.engram.ascend import engram_gate as ascend
from cann_ops_tilelang.engram.cpu import engram_gate as cpu
from cann_ops_tilelang.engram.cuda import engram_gate as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, gradient_of, operator

STREAMS = Limit("stream count", cpu=64, ascend=64, cuda=64)
BACKWARD_STREAMS = Limit("stream count", cpu=64, ascend=ascend.MOST_BACKWARD_STREAMS, cuda=64)

_STATISTICS = "dot", "gate_score", "rstd_x", "rstd_k"
_PARTIALS = {"cpu": cpu.partials, "ascend": ascend.partials, "cuda": cuda.partials}
_launch_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
_launch_backward = Launchers(cpu=cpu.backward, ascend=ascend.backward, cuda=cuda.backward)


def engram_gate_fwd(
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    eps: float,
    clamp_value: float,
    save_for_backward: bool = True,
    image_token_mask: Tensor | None = None,
    inplace: bool = False,
    *,
    residual: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Add to each stream a value, gated by how well the stream matches its key.

    For one token and stream, with x its hidden state, k its key, v the token's value, w the stream's weight and D
    their length, in fp32:

        rstd_x     = 1 / sqrt(mean(x²) + eps)
        rstd_k     = 1 / sqrt(mean(k²) + eps)
        dot        = Σ_d x[d] * w[d] * k[d]
        z          = dot * rstd_x * rstd_k / sqrt(D)
        gate_score = sigmoid(sign(z) * sqrt(max(|z|, clamp_value)))      with sign(0) = 0
        output[d]  = x[d] + gate_score * v[d]

    Args:
        hidden_states: `(tokens, streams, hidden)`, bf16 or fp32.
        kv: `(tokens, (streams + 1) * hidden)` or `(tokens, streams + 1, hidden)`, in the same dtype: a key for each
            stream, then the one value that they share.
        weight_fused: `(streams, hidden)` fp32, from `engram_fused_weight`.
        eps: Finite, zero or more. An all-zero x or k needs it above zero, and then has a gate of 1/2.
        clamp_value: Finite and positive.
        save_for_backward: Whether to return the statistics. The output has the same bits either way.
        image_token_mask: `(tokens,)` bool. Where it is true the gate is shut: the output has the bits of x, the
            statistics are 0, and `kv` may hold anything.
        inplace: Whether to write over `hidden_states`, which must be contiguous, and return it. There is then no
            backward, so it needs `save_for_backward=False`, and inputs that autograd is not recording.
        residual: With `False` the output is `gate_score * v` alone.

    Returns:
        `(output, dot, gate_score, rstd_x, rstd_k)`. The output is like `hidden_states`. The statistics are
        `(tokens, streams)` fp32, or `None`. Only the output is differentiable.
    """
    eps, clamp_value = bool_as_real(eps), bool_as_real(clamp_value)
    arguments = hidden_states, kv, weight_fused, image_token_mask, eps, clamp_value, save_for_backward, residual
    if not isinstance(inplace, bool):
        raise TypeError(f"inplace must be a bool, got {type(inplace).__name__}")
    if inplace:
        if torch.is_grad_enabled() and any([getattr(each, "requires_grad", False) for each in arguments[:3]]):
            raise ValueError("inplace=True has no gradient, so it needs torch.no_grad() for inputs that require one")
        _engram_gate_fwd_inplace(*arguments)
        return hidden_states, None, None, None, None
    output, *saved = _engram_gate_fwd(*arguments)
    dot, gate_score, rstd_x, rstd_k = saved or (None, None, None, None)
    return output, dot, gate_score, rstd_x, rstd_k


def engram_gate_bwd(
    grad_out: Tensor,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    dot: Tensor,
    gate_score: Tensor,
    rstd_x: Tensor,
    rstd_k: Tensor,
    clamp_value: float,
    image_token_mask: Tensor | None = None,
    *,
    residual: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `engram_gate_fwd`, from its inputs and statistics.

    In the notation of the forward, with G the stream's `grad_out` and g its `gate_score`:

        grad_dot  = Σ_d G[d] * v[d] * g * (1 - g) / 2 * sqrt(rstd_x * rstd_k / sqrt(D) / max(|dot|, 1e-30))
                    or 0 where |z| < clamp_value
        grad_x[d] = G[d] + grad_dot * (w[d] * k[d] - x[d] * dot * rstd_x² / D)
        grad_k[d] =        grad_dot * (w[d] * x[d] - k[d] * dot * rstd_k² / D)
        grad_v[d] = Σ_streams g * G[d]
        grad_w[d] = Σ_tokens grad_dot * x[d] * k[d]

    With `residual=False`, `grad_x` lacks its first term. `grad_out` is like `hidden_states`. For a token of
    `image_token_mask`, `grad_dot` and g are 0, whatever its `kv` and statistics hold.

    Returns:
        `(grad_hidden_states, grad_kv, grad_w_partial)`. The first two are like their inputs. The last is
        `(partials, streams, hidden)` fp32 and sums over axis 0 to `grad_w`; pass it to `engram_grad_w_reduce`. The
        back end chooses the number of partials, whatever the token count.
    """
    clamp_value = bool_as_real(clamp_value)
    return _engram_gate_bwd(
        grad_out,
        hidden_states,
        kv,
        weight_fused,
        dot,
        gate_score,
        rstd_x,
        rstd_k,
        image_token_mask,
        clamp_value,
        residual,
    )


@operator()
def _engram_gate_fwd(
    call: Call,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    image_token_mask: Tensor | None,
    eps: float,
    clamp_value: float,
    save_for_backward: bool,
    residual: bool,
) -> list[Tensor]:
    shape = _check_inputs(hidden_states, kv, weight_fused, image_token_mask, clamp_value)
    output = call.empty(shape, hidden_states.dtype)
    statistics = [call.empty(shape[:2], torch.float32) for _ in _STATISTICS if save_for_backward]
    _forward(call, hidden_states, kv, weight_fused, image_token_mask, eps, clamp_value, residual, output, statistics)
    return [output, *statistics]


@operator("hidden_states")
def _engram_gate_fwd_inplace(
    call: Call,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    image_token_mask: Tensor | None,
    eps: float,
    clamp_value: float,
    save_for_backward: bool,
    residual: bool,
) -> None:
    if save_for_backward:
        raise ValueError("inplace=True overwrites what the backward reads, so it needs save_for_backward=False")
    shape = _check_inputs(hidden_states, kv, weight_fused, image_token_mask, clamp_value)
    check.output("hidden_states", hidden_states, check.ACTIVATIONS, shape)
    _forward(call, hidden_states, kv, weight_fused, image_token_mask, eps, clamp_value, residual, hidden_states, [])


def _forward(
    call: Call,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    image_token_mask: Tensor | None,
    eps: float,
    clamp_value: float,
    residual: bool,
    output: Tensor,
    statistics: list[Tensor],
) -> None:
    check.not_negative("eps", eps)
    STREAMS.require(call, output.shape[1])
    if output.numel():
        _launch_forward(
            call,
            hidden_states=hidden_states,
            kv=kv,
            weight_fused=weight_fused,
            image_token_mask=image_token_mask,
            output=output,
            statistics=statistics,
            eps=eps,
            clamp_value=clamp_value,
            residual=residual,
        )


@operator(needs_cores=True)
def _engram_gate_bwd(
    call: Call,
    grad_out: Tensor,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    dot: Tensor,
    gate_score: Tensor,
    rstd_x: Tensor,
    rstd_k: Tensor,
    image_token_mask: Tensor | None,
    clamp_value: float,
    residual: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, streams, hidden = shape = _check_inputs(hidden_states, kv, weight_fused, image_token_mask, clamp_value)
    check.tensor("grad_out", grad_out, (hidden_states.dtype,), shape)
    statistics = dot, gate_score, rstd_x, rstd_k
    for name, statistic in zip(_STATISTICS, statistics, strict=True):
        check.tensor(name, statistic, check.FP32, (tokens, streams))
    BACKWARD_STREAMS.require(call, streams)
    grad_hidden_states, grad_kv = call.empty(shape, hidden_states.dtype), call.empty(kv.shape, kv.dtype)
    grad_w_partial = call.empty((_PARTIALS[call.backend](call.cores, streams), streams, hidden), torch.float32)
    if tokens:
        _launch_backward(
            call,
            grad_out=grad_out,
            hidden_states=hidden_states,
            kv=kv,
            weight_fused=weight_fused,
            statistics=statistics,
            image_token_mask=image_token_mask,
            grad_hidden_states=grad_hidden_states,
            grad_kv=grad_kv,
            grad_w_partial=grad_w_partial,
            clamp_value=clamp_value,
            residual=residual,
        )
    else:
        grad_w_partial.zero_()
    return grad_hidden_states, grad_kv, grad_w_partial


@gradient_of(_engram_gate_fwd, "output", *_STATISTICS)
def _gradient(
    grad_out: Tensor,
    *,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    image_token_mask: Tensor | None,
    eps: float,
    clamp_value: float,
    residual: bool,
    dot: Tensor | None,
    gate_score: Tensor,
    rstd_x: Tensor,
    rstd_k: Tensor,
) -> tuple[Tensor, Tensor, Tensor, None]:
    inputs = hidden_states, kv, weight_fused
    if dot is None:  # the forward was told to save nothing
        _, dot, gate_score, rstd_x, rstd_k = _engram_gate_fwd(
            *inputs, image_token_mask, eps, clamp_value, True, residual
        )
    grad_hidden_states, grad_kv, grad_w_partial = _engram_gate_bwd(
        grad_out, *inputs, dot, gate_score, rstd_x, rstd_k, image_token_mask, clamp_value, residual
    )
    grad_w = grad_w_partial.sum(0) if len(grad_w_partial) > 1 else grad_w_partial.squeeze(0)
    return grad_hidden_states, grad_kv, grad_w, None


def _check_inputs(
    hidden_states: Tensor, kv: Tensor, weight_fused: Tensor, image_token_mask: Tensor | None, clamp_value: float
) -> torch.Size:
    shape = check.axes("hidden_states", hidden_states, check.ACTIVATIONS, "tokens", "streams", "hidden")
    check.not_empty("hidden_states", shape, first_axis=1)
    tokens, streams, hidden = shape
    kv_shape = (tokens, streams + 1, hidden) if kv.ndim == 3 else (tokens, (streams + 1) * hidden)
    check.tensor("kv", kv, (hidden_states.dtype,), kv_shape)
    check.tensor("weight_fused", weight_fused, check.FP32, (streams, hidden))
    if image_token_mask is not None:
        check.tensor("image_token_mask", image_token_mask, (torch.bool,), (tokens,))
    check.positive("clamp_value", clamp_value)
    return shape


def bool_as_real(value: float) -> float:
    """Unlike the other families, this one takes a bool for a real, as CANN's library does."""
    return float(value) if isinstance(value, bool) else value
