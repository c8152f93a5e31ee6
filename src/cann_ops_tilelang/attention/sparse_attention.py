"""Attention in which each query names its keys, forward and backward."""

from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.attention.ascend import sparse_attention as ascend
from cann_ops_tilelang.attention.ascend import sparse_attention_backward as ascend_backward
from cann_ops_tilelang.attention.cpu import sparse_attention as cpu
from cann_ops_tilelang.attention.cpu import sparse_attention_backward as cpu_backward
from cann_ops_tilelang.attention.cuda import sparse_attention as cuda
from cann_ops_tilelang.attention.cuda import sparse_attention_backward as cuda_backward
from cann_ops_tilelang.attention.operands import WIDEST_HEAD, Gradients, Operands
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, gradient_of, operator
from cann_ops_tilelang.runtime.indices import require_values

HEAD_SIZE = Limit("head size", cpu=WIDEST_HEAD, ascend=512, cuda=512)

_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)
_backward = Launchers(cpu=cpu_backward.backward, ascend=ascend_backward.backward, cuda=cuda_backward.backward)


def sparse_attention_forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float | None = None,
    cos_sin: Tensor | None = None,
    norm_eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(out, lse)` of attention over the rows of `kv` that each query names. A row is both key and value.

    For one query and head h, with j over the slots that are not empty, in fp32 and rounded once:

        s[j]   = scale * Σ_d q[d] * kv[indices[j], d]
        lse    = log(exp(sinks[h]) + Σ_j exp(s[j]))
        out[d] = Σ_j exp(s[j] - lse) * kv[indices[j], d]

    A query with no slot gives zeros, and without sinks its `lse` is the lowest finite fp32. Rows that a query does not
    name are not read. Gradients go from `out` to `q`, `kv` and `sinks`. In bf16, an accelerator also rounds the
    weights and the rotated `q` to bf16, for its matrix unit.

    Args:
        q: `(batch, tokens, heads, D)`, bf16 or fp32. `out` is like it, and `lse` is `(batch, tokens, heads)` fp32.
        kv: `(batch, rows, D)` in the same dtype.
        indices: `(batch, tokens, slots)`, int32 or int64. A negative one is an empty slot, and a repeated one counts
            each time. One of `rows` or more is a `ValueError` on the CPU, and an empty slot elsewhere.
        sinks: `(heads,)` fp32.
        scale: By default `1 / sqrt(D)`.
        cos_sin: `(batch, tokens, R)` fp32: R/2 cosines, then R/2 sines. As in DeepSeek-V4, pairs of neighbours in the
            *last* R columns of `q` are first rotated by these, and those of `out` are rotated back. D and R are even.
        norm_eps: If given, each head of `q` is divided by `sqrt(mean(q²) + norm_eps)` before that.
    """
    return _sparse_attention_forward(q, kv, indices, sinks, cos_sin, scale, norm_eps)


def sparse_attention_backward(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float | None = None,
    cos_sin: Tensor | None = None,
    norm_eps: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(grad_q, grad_kv, grad_sinks)` from the results and the arguments of `sparse_attention_forward`.

    `grad_out` is like `out`. `grad_sinks` is `(heads,)` fp32, and zero without sinks. Sums over queries are taken in
    their order, so they have the same bits on any number of threads.
    """
    return _sparse_attention_backward(grad_out, out, lse, q, kv, indices, sinks, cos_sin, scale, norm_eps)


@operator()
def _sparse_attention_forward(
    call: Call,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    cos_sin: Tensor | None,
    scale: float | None,
    norm_eps: float | None,
) -> tuple[Tensor, Tensor]:
    operands = _checked(call, q, kv, indices, sinks, cos_sin, scale, norm_eps)
    out, lse = call.empty(q.shape, q.dtype), call.empty(q.shape[:3], torch.float32)
    _forward(call, operands=operands, out=out, lse=lse)
    return out, lse


@operator()
def _sparse_attention_backward(
    call: Call,
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    cos_sin: Tensor | None,
    scale: float | None,
    norm_eps: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    operands = _checked(call, q, kv, indices, sinks, cos_sin, scale, norm_eps)
    check.tensor("grad_out", grad_out, (q.dtype,), q.shape)
    check.tensor("out", out, (q.dtype,), q.shape)
    check.tensor("lse", lse, check.FP32, q.shape[:3])
    grad_q, grad_kv = call.empty(q.shape, q.dtype), call.empty(kv.shape, q.dtype)
    grads = Gradients(grad_q, grad_kv, call.empty(q.shape[2:3], torch.float32))
    _backward(call, operands=operands, grad_out=grad_out, out=out, lse=lse, grads=grads)
    return grads.q, grads.kv, grads.sinks


@gradient_of(_sparse_attention_forward, "out", "lse")
def _gradient(
    grad_out: Tensor,
    *,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    cos_sin: Tensor | None,
    scale: float | None,
    norm_eps: float | None,
) -> tuple[Tensor | None, ...]:
    if cos_sin is not None and cos_sin.requires_grad:
        raise NotImplementedError("sparse_attention_forward has no derivative in cos_sin; pass cos_sin.detach()")
    arguments = q, kv, indices, sinks, cos_sin, scale, norm_eps
    grad_q, grad_kv, grad_sinks = _sparse_attention_backward(grad_out, out, lse, *arguments)
    return grad_q, grad_kv, None, None if sinks is None else grad_sinks, None


def _checked(
    call: Call,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    cos_sin: Tensor | None,
    scale: float | None,
    norm_eps: float | None,
) -> Operands:
    batch, tokens, heads, size = shape = check.axes("q", q, check.ACTIVATIONS, "batch", "tokens", "heads", "D")
    check.not_empty("q", shape, 2)
    rows = check.axes("kv", kv, (q.dtype,), "batch", "rows", "D")[1]
    check.tensor("kv", kv, (q.dtype,), (batch, rows, size))
    slots = check.axes("indices", indices, check.INDICES, "batch", "tokens", "slots")[2]
    check.tensor("indices", indices, check.INDICES, (batch, tokens, slots))
    if sinks is not None:
        check.tensor("sinks", sinks, check.FP32, (heads,))
    if cos_sin is not None:
        rotated = check.axes("cos_sin", cos_sin, check.FP32, "batch", "tokens", "R")[2]
        check.tensor("cos_sin", cos_sin, check.FP32, (batch, tokens, rotated))
        if rotated % 2 or size % 2 or not 0 < rotated <= size:
            raise ValueError(f"cos_sin needs an even R from 2 to an even head size, got {rotated} and {size}")
    if scale is not None:
        check.finite("scale", scale)
    if norm_eps is not None:
        check.not_negative("norm_eps", norm_eps)
    HEAD_SIZE.require(call, size)
    if (numbered := rows if call.backend == "cpu" else batch * rows) >= 2**31:
        call.refuse(f"takes fewer than 2**31 rows of kv, got {numbered}")
    require_values(call, partial(_require_rows, rows), indices)
    return Operands(q, kv, indices, sinks, cos_sin, size**-0.5 if scale is None else scale, norm_eps)


def _require_rows(rows: int, indices: Tensor) -> None:
    if indices.numel() and (highest := int(indices.max())) >= rows:
        raise ValueError(f"indices must be below {rows}, the rows of kv, got {highest}")
