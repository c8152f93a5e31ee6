"""The gate's kernels. A row comes from memory once, for its sums, and from the cache for its result."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

_FEWEST_SLICE_TOKENS = 16  # fewer save less than clearing and adding a slice's sums costs


def forward(
    call: Call,
    *,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    image_token_mask: Tensor | None,
    output: Tensor,
    statistics: Sequence[Tensor],
    eps: float,
    clamp_value: float,
    residual: bool,
) -> None:
    tokens, streams, hidden = output.shape
    is_inplace = output is hidden_states  # its lines are in the cache already
    bypasses_cache = not is_inplace and cpu.should_stream(output, hidden * output.itemsize)
    tensors = hidden_states, kv, weight_fused, image_token_mask, output, *(statistics or (None, None, None, None))
    flags = bool(statistics), image_token_mask is not None, is_inplace, bypasses_cache
    gate_forward(output.dtype, residual)(tokens * streams, 3 * output.nbytes, *tensors, eps, clamp_value, *flags)


def partials(cores: int, streams: int) -> int:
    """The threads' sums are added up before they are returned, so that no shape depends on the thread count."""
    return 1


def backward(
    call: Call,
    *,
    grad_out: Tensor,
    hidden_states: Tensor,
    kv: Tensor,
    weight_fused: Tensor,
    statistics: Sequence[Tensor],
    image_token_mask: Tensor | None,
    grad_hidden_states: Tensor,
    grad_kv: Tensor,
    grad_w_partial: Tensor,
    clamp_value: float,
    residual: bool,
) -> None:
    tokens, streams, hidden = grad_out.shape
    traffic = 5 * grad_out.nbytes
    slices = cpu.threads_for(tokens // _FEWEST_SLICE_TOKENS, traffic)
    sums = grad_w_partial if slices == 1 else call.empty((slices, streams, hidden), torch.float32)
    bypasses_cache = cpu.should_stream(grad_hidden_states, hidden * grad_out.itemsize, grad_kv)
    kernel = gate_backward(grad_out.dtype, streams, residual)
    inputs = grad_out, hidden_states, kv, weight_fused, *statistics, image_token_mask
    flags = image_token_mask is not None, bypasses_cache
    kernel(slices, traffic, *inputs, grad_hidden_states, grad_kv, sums, clamp_value, *flags)
    if slices > 1:
        torch.sum(sums, 0, keepdim=True, out=grad_w_partial)


@T.macro
def _clear(first: T.Ref, length: V.Expr) -> None:
    for d, count in V.pieces(length, V.lanes()):
        V.store(first.buffer[first.indices[0], first.indices[1], d], V.splat(0.0), count)


@cpu.kernel
def gate_forward(dtype: torch.dtype, residual: bool) -> V.PrimFunc:
    """A task is one stream of one token."""
    tokens, streams, hidden = V.sizes("tokens", "streams", "hidden")
    element = V.storage(dtype)

    @T.prim_func
    def gate_forward(
        task: T.int64,
        hidden_states: T.Tensor((tokens, streams, hidden), element),
        kv: T.Tensor((tokens, streams + 1, hidden), element),
        weight_fused: T.Tensor((streams, hidden), "float32"),
        image_token_mask: T.Tensor((tokens,), "uint8"),
        output: T.Tensor((tokens, streams, hidden), element),
        dot: T.Tensor((tokens, streams), "float32"),
        gate_score: T.Tensor((tokens, streams), "float32"),
        rstd_x: T.Tensor((tokens, streams), "float32"),
        rstd_k: T.Tensor((tokens, streams), "float32"),
        eps: T.float32,
        clamp_value: T.float32,
        save: T.int64,
        has_mask: T.int64,
        is_inplace: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            t = V.div(task, streams)
            h = V.mod(task, streams)
            if T.if_then_else(has_mask != 0, image_token_mask[t], 0) != 0:
                if save != 0:
                    dot[t, h], gate_score[t, h], rstd_x[t, h], rstd_k[t, h] = 0.0, 0.0, 0.0, 0.0
                if not residual:
                    _clear(output[t, h, 0], V.keep(hidden))
                elif is_inplace == 0:
                    V.copy_run(output[t, h, 0], hidden_states[t, h, 0], hidden, bypasses_cache)
            else:
                # Each of the two passes fetches half of what the next task reads, so that memory is never idle.
                next_key = T.if_then_else(h + 1 < streams, h + 1, h + 2)

                sums = T.alloc_local((3,), V.FLOATS)
                for index in (0, 1, 2):
                    sums[index] = V.splat(0.0)
                for d, count in V.vectors(hidden):
                    V.prefetch(hidden_states[t, h + 1, d])
                    V.prefetch(kv[t, streams, d])
                    x = V.load(hidden_states[t, h, d], count)
                    k = V.load(kv[t, h, d], count)
                    sums[0] = V.fma(x, x, sums[0])
                    sums[1] = V.fma(k, k, sums[1])
                    sums[2] = V.fma(x * V.load(weight_fused[h, d], count), k, sums[2])

                length = T.cast(hidden, "float32")
                rx = 1.0 / V.libm("sqrtf", V.total(sums[0]) / length + eps)
                rk = 1.0 / V.libm("sqrtf", V.total(sums[1]) / length + eps)
                p = V.total(sums[2])
                z = p * rx * rk / V.libm("sqrtf", length)
                root = V.libm("sqrtf", T.max(clamp_value, V.libm("fabsf", z)))  # in this order, max passes a NaN on
                g = 1.0 / (1.0 + V.libm("expf", T.if_then_else(z == 0, 0.0, V.libm("copysignf", root, -z))))
                if save != 0:
                    dot[t, h] = p
                    gate_score[t, h] = g
                    rstd_x[t, h] = rx
                    rstd_k[t, h] = rk

                for d, count in V.vectors(hidden):
                    V.prefetch(kv[t, next_key, d])
                    v = V.load(kv[t, streams, d], count)
                    y = V.fma(g, v, V.load(hidden_states[t, h, d], count)) if residual else V.splat(g) * v
                    V.store(output[t, h, d], y, count, bypasses_cache)

    return gate_forward


def _sum_access(count: V.Expr) -> tuple[Callable[..., V.Expr], Callable[..., V.Expr]]:
    """Whole vectors of the weight's gradient stay in the order of their lanes until the last token."""
    return (V.load_any_order, V.store_any_order) if isinstance(count, int) else (V.load, V.store)


@cpu.kernel
def gate_backward(dtype: torch.dtype, streams: int, residual: bool) -> V.PrimFunc:
    """A task is one slice of the tokens, whose weight gradient it sums in their order."""
    tokens, hidden, slices = V.sizes("tokens", "hidden", "slices")
    element = V.storage(dtype)

    @T.prim_func
    def gate_backward(
        task: T.int64,
        grad_out: T.Tensor((tokens, streams, hidden), element),
        hidden_states: T.Tensor((tokens, streams, hidden), element),
        kv: T.Tensor((tokens, streams + 1, hidden), element),
        weight_fused: T.Tensor((streams, hidden), "float32"),
        dot: T.Tensor((tokens, streams), "float32"),
        gate_score: T.Tensor((tokens, streams), "float32"),
        rstd_x: T.Tensor((tokens, streams), "float32"),
        rstd_k: T.Tensor((tokens, streams), "float32"),
        image_token_mask: T.Tensor((tokens,), "uint8"),
        grad_hidden_states: T.Tensor((tokens, streams, hidden), element),
        grad_kv: T.Tensor((tokens, streams + 1, hidden), element),
        grad_w: T.Tensor((slices, streams, hidden), "float32"),
        clamp_value: T.float32,
        has_mask: T.int64,
        bypasses_cache: T.int64,
    ) -> None:
        with T.Kernel(1):
            grad_gate = T.alloc_local((streams,), V.FLOATS)
            grad_v = T.alloc_local((1,), V.FLOATS)
            staged = T.alloc_local((2, V.RUN), element)
            length = T.cast(hidden, "float32")
            for d, count in V.vectors(streams * hidden):
                V.store(grad_w[task, 0, d], V.splat(0.0), count)

            for t in T.serial(V.div(tokens * task, slices), V.div(tokens * (task + 1), slices)):
                if T.if_then_else(has_mask != 0, image_token_mask[t], 0) != 0:
                    _clear(grad_kv[t, 0, 0], V.keep((streams + 1) * hidden))
                    if residual:
                        V.copy_run(grad_hidden_states[t, 0, 0], grad_out[t, 0, 0], streams * hidden, bypasses_cache)
                    else:
                        _clear(grad_hidden_states[t, 0, 0], V.keep(streams * hidden))
                    continue
                for h in T.unroll(streams):
                    grad_gate[h] = V.splat(0.0)
                for d, count in V.vectors(hidden):
                    V.prefetch(hidden_states[t, 0, d])
                    V.prefetch(kv[t, 0, d])
                    v = V.load(kv[t, streams, d], count)
                    grad_v[0] = V.splat(0.0)
                    for h in T.unroll(streams):
                        grad = V.load(grad_out[t, h, d], count)
                        grad_gate[h] = V.pinned(V.fma(grad, v, grad_gate[h]))
                        grad_v[0] = V.pinned(V.fma(gate_score[t, h], grad, grad_v[0]))
                    V.store(grad_kv[t, streams, d], grad_v[0], count, bypasses_cache)

                for h in T.serial(streams):
                    p, g, rx, rk = dot[t, h], gate_score[t, h], rstd_x[t, h], rstd_k[t, h]
                    size = V.libm("fabsf", p)
                    norm = rx * rk / V.libm("sqrtf", length)
                    slope = 0.5 * g * (1.0 - g) * V.libm("sqrtf", norm) / V.libm("sqrtf", T.max(1e-30, size))
                    grad_dot = V.keep(T.if_then_else(size * norm < clamp_value, 0.0, V.total(grad_gate[h]) * slope))
                    through_rx = V.keep(-p * rx * rx / length)
                    through_rk = V.keep(-p * rk * rk / length)
                    for start, run in V.pieces(hidden, V.RUN):
                        for offset, count in V.vectors(run):
                            d = start + offset
                            V.prefetch(grad_out[t + 1, h, d])
                            V.prefetch(hidden_states[t, h + 1, d])
                            V.prefetch(kv[t, T.if_then_else(h + 1 < streams, h + 1, 2 * streams + 1), d])
                            x = V.keep(V.load(hidden_states[t, h, d], count))
                            k = V.keep(V.load(kv[t, h, d], count))
                            w = V.keep(V.load(weight_fused[h, d], count))
                            load, store = _sum_access(count)
                            store(grad_w[task, h, d], V.fma(grad_dot, x * k, load(grad_w[task, h, d], count)), count)
                            direct = V.load(grad_out[t, h, d], count) if residual else V.splat(0.0)
                            grad_x = V.fma(grad_dot, V.fma(through_rx, x, w * k), direct)
                            grad_k = V.pinned(V.splat(grad_dot) * V.fma(through_rk, k, w * x))
                            V.store(staged[0, offset], grad_x, V.lanes())
                            V.store(staged[1, offset], grad_k, V.lanes())
                        V.copy_run(grad_hidden_states[t, h, start], staged[0, 0], run, bypasses_cache)
                        V.copy_run(grad_kv[t, h, start], staged[1, 0], run, bypasses_cache)

            for h, vector in T.grid(streams, V.div(hidden, V.lanes())):
                d = vector * V.lanes()
                V.store(grad_w[task, h, d], V.load_any_order(grad_w[task, h, d], V.lanes()), V.lanes())

    return gate_backward
