"""Attention with a key and a value for each head, in which each query sees a run of them: forward and backward."""

from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.attention.cpu import span_attention as cpu
from cann_ops_tilelang.attention.cpu import span_attention_backward as cpu_backward
from cann_ops_tilelang.attention.operands import WIDEST_SPAN_HEAD, SpanOperands
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, gradient_of, operator
from cann_ops_tilelang.runtime.indices import outlier, require_values

HEAD_SIZE = Limit("head size", cpu=WIDEST_SPAN_HEAD, ascend=WIDEST_SPAN_HEAD, cuda=WIDEST_SPAN_HEAD)

_forward = Launchers(cpu=cpu.forward)
_backward = Launchers(cpu=cpu_backward.backward)


def span_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, *, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)` of attention in which each query sees a span of neighbouring keys.

    Causal masks, sliding windows, padding at either end and packed sequences are all spans. For one query and head,
    with j over its span, in fp32 and rounded once:

        s[j]   = scale * Σ_d q[d] * k[j, d]
        lse    = log Σ_j exp(s[j])
        out[d] = Σ_j exp(s[j] - lse) * v[j, d]

    An empty span gives zeros, and the lowest finite fp32 as its `lse`. As in PyTorch's attention, a key or a value that
    is not finite may reach queries that do not see it. Gradients go from `out` to `q`, `k` and `v`.

    Args:
        q: `(batch, tokens, heads, D)`, bf16 or fp32. `lse` is `(batch, tokens, heads)` fp32.
        k: `(batch, rows, key heads, D)` in the same dtype. Each serves `heads / key heads` neighbouring heads of `q`.
        v: `(batch, rows, key heads, E)`. `out` is `(batch, tokens, heads, E)`.
        spans: `(batch, tokens, 2)` int32, from 0 to `rows`: a query's first key, and the one after its last.
        scale: By default `1 / sqrt(D)`.
    """
    return _span_attention_forward(q, k, v, spans, scale)


def span_attention_backward(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(grad_q, grad_k, grad_v)` from the results and the arguments of `span_attention_forward`.

    `grad_out` is like `out`. The sums have the same bits on any number of threads.
    """
    return _span_attention_backward(grad_out, out, lse, q, k, v, spans, scale)


@operator()
def _span_attention_forward(
    call: Call, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    operands = _checked(call, q, k, v, spans, scale)
    out, lse = call.empty((*q.shape[:3], v.shape[3]), q.dtype), call.empty(q.shape[:3], torch.float32)
    _forward(call, operands=operands, out=out, lse=lse)
    return out, lse


@operator()
def _span_attention_backward(
    call: Call,
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    operands = _checked(call, q, k, v, spans, scale)
    for name, tensor in (("grad_out", grad_out), ("out", out)):
        check.tensor(name, tensor, (q.dtype,), (*q.shape[:3], v.shape[3]))
    check.tensor("lse", lse, check.FP32, q.shape[:3])
    grad_q, grad_k, grad_v = (call.empty(each.shape, q.dtype) for each in (q, k, v))
    _backward(call, operands=operands, grad_out=grad_out, out=out, lse=lse, grads=(grad_q, grad_k, grad_v))
    return grad_q, grad_k, grad_v


@gradient_of(_span_attention_forward, "out", "lse")
def _gradient(
    grad_out: Tensor, *, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float | None
) -> tuple[Tensor | None, ...]:
    return *_span_attention_backward(grad_out, out, lse, q, k, v, spans, scale), None


def _checked(call: Call, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float | None) -> SpanOperands:
    batch, tokens, heads, size = shape = check.axes("q", q, check.ACTIVATIONS, "batch", "tokens", "heads", "D")
    check.not_empty("q", shape, 2)
    _, rows, key_heads, _ = check.axes("k", k, (q.dtype,), "batch", "rows", "key heads", "D")
    check.tensor("k", k, (q.dtype,), (batch, rows, key_heads, size))
    value_size = check.axes("v", v, (q.dtype,), "batch", "rows", "key heads", "E")[3]
    check.tensor("v", v, (q.dtype,), (batch, rows, key_heads, value_size))
    check.not_empty("v", v.shape, 2)
    if heads % key_heads:
        raise ValueError(f"the heads of k must divide the {heads} of q, got {key_heads}")
    check.tensor("spans", spans, (torch.int32,), (batch, tokens, 2))
    if scale is not None:
        check.finite("scale", scale)
    for each in (size, value_size):
        HEAD_SIZE.require(call, each)
    require_values(call, partial(_require_rows, rows), spans)
    return SpanOperands(q, k, v, spans, size**-0.5 if scale is None else scale)


def _require_rows(rows: int, spans: Tensor) -> None:
    if (found := outlier(spans.flatten(), 0, rows)) is not None:
        raise ValueError(f"spans must have entries from 0 to {rows}, the rows of k, got {found}")
