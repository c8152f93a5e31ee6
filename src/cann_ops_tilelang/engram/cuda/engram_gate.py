"""The kernels of the Engram gate. A block takes a token's streams in turn, and holds the rows of one in registers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.engram.masks import mask_bytes
from cann_ops_tilelang.runtime import Call

_SPARE_SHARED_BYTES = 2048  # for the backward's sums over a block, and their alignment
_MOST_PACKS_AHEAD = 1024  # in a row of which the backward has registers for two steps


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
    _require_width(call, output)
    is_inplace = output is hidden_states
    kernel = gate_forward(output.dtype, streams, hidden, residual, is_inplace)
    inputs = hidden_states, kv.reshape(tokens, -1, hidden), weight_fused, mask_bytes(call, image_token_mask)
    saved = statistics or [weight_fused.new_empty(0, streams)] * 4
    kernel(*inputs, None if is_inplace else output, *saved, eps, clamp_value)


def partials(cores: int, streams: int) -> int:
    """Each SM sums over its own tokens."""
    return cores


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
    _require_width(call, grad_out)
    sums_on_chip = weight_fused.nbytes + _SPARE_SHARED_BYTES <= cuda.shared_memory_limit(call.device)
    kernel = gate_backward(grad_out.dtype, streams, hidden, residual, sums_on_chip)
    inputs = grad_out, hidden_states, kv.reshape(tokens, -1, hidden), weight_fused, *statistics
    results = grad_hidden_states, grad_kv.view(tokens, -1, hidden), grad_w_partial
    kernel(*inputs, mask_bytes(call, image_token_mask), *results, clamp_value)


def _require_width(call: Call, rows: Tensor) -> None:
    hidden = rows.shape[-1]
    pack = C.row(rows.dtype, hidden).pack
    call.require_at_most("hidden size", hidden, C.MOST_HELD_PACKS * pack, f"{rows.dtype} in packs of {pack}")


@dataclass(frozen=True)
class _Held:
    """A thread's packs of a row as they were loaded, and the registers for one of them in fp32."""

    row: C.Row
    packs: C.Buffer
    values: C.Buffer


@T.macro
def _hold(row: C.Row) -> _Held:
    packs = T.alloc_local((row.chunks, row.pack), row.element)
    values = C.floats(row.pack)
    return _Held(row, packs, values)


@T.macro
def _fetch(held: _Held, tensor: C.Buffer, token: C.Expr, stream: C.Expr) -> None:
    """Nothing here waits for a load, so all of them are under way at once."""
    for chunk in T.unroll(held.row.chunks):
        if held.row.has(chunk):
            C.move(held.packs[chunk, 0], tensor[token, stream, held.row.column(chunk)], held.row.pack)


def _widen(chunk: C.Expr, *rows: _Held) -> None:
    for held in rows:
        C.move(held.values[0], held.packs[chunk, 0], held.row.pack)


@dataclass(frozen=True)
class _Step:
    """What the backward reads for one stream of a token."""

    grad: _Held
    x: _Held
    k: _Held
    v: _Held
    statistics: C.Buffer


@T.macro
def _hold_step(row: C.Row) -> _Step:
    statistics = C.floats(4)
    return _Step(_hold(row), _hold(row), _hold(row), _hold(row), statistics)


def _is_image(mask: C.Buffer, token: C.Expr) -> C.Expr:
    return T.if_then_else(mask.shape[0] > 0, T.cast(mask[token], "int32"), 0) != 0


@T.macro
def _fetch_step(step: _Step, inputs: tuple[C.Buffer, ...], token: C.Expr, stream: C.Expr) -> None:
    """An image token gets zeros in place of all but its gradient, which shut its gate."""
    grad_out, hidden_states, kv, dot, gate_score, rstd_x, rstd_k, image_token_mask = inputs
    _fetch(step.grad, grad_out, token, stream)
    if _is_image(image_token_mask, token):
        for held in (step.x, step.k, step.v):
            T.clear(held.packs)
        T.clear(step.statistics)
    else:
        if stream == 0:
            _fetch(step.v, kv, token, grad_out.shape[1])
        _fetch(step.x, hidden_states, token, stream)
        _fetch(step.k, kv, token, stream)
        step.statistics[0] = dot[token, stream]
        step.statistics[1] = gate_score[token, stream]
        step.statistics[2] = rstd_x[token, stream]
        step.statistics[3] = rstd_k[token, stream]


def _take_over(step: _Step, source: _Step) -> None:
    for held, other in ((step.grad, source.grad), (step.x, source.x), (step.k, source.k), (step.v, source.v)):
        for chunk in range(held.row.chunks):
            C.move(held.packs[chunk, 0], other.packs[chunk, 0], held.row.pack)
    C.move(step.statistics[0], source.statistics[0], 4)


@cuda.kernel
def gate_forward(dtype: torch.dtype, streams: int, hidden: int, residual: bool, is_inplace: bool) -> C.PrimFunc:
    """The statistics and the mask have a row for each token, or none."""
    tokens, saved, marked = C.sizes("tokens", "saved", "marked")
    row = C.held_row(dtype, hidden, chunks=4)

    @T.prim_func
    def gate_forward(
        hidden_states: T.Tensor((tokens, streams, hidden), row.element),
        kv: T.Tensor((tokens, streams + 1, hidden), row.element),
        weight_fused: T.Tensor((streams, hidden), "float32"),
        image_token_mask: T.Tensor((marked,), "uint8"),
        output: T.Tensor((tokens, streams, hidden), row.element),
        dot: T.Tensor((saved, streams), "float32"),
        gate_score: T.Tensor((saved, streams), "float32"),
        rstd_x: T.Tensor((saved, streams), "float32"),
        rstd_k: T.Tensor((saved, streams), "float32"),
        eps: T.float32,
        clamp_value: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(tokens, 1), threads=row.threads) as block:
            token = C.wide(block)
            target = [hidden_states if is_inplace else output]  # a plain variable would rename the parameter
            x, k, v = _hold(row), _hold(row), _hold(row)
            w, own_sums = C.floats(row.pack), C.floats(3)
            sums = C.alloc_sums(2 * 3, row.threads)  # the streams alternate between two sets
            if _is_image(image_token_mask, token):
                T.clear(x.packs)
                for m in T.serial(0 if is_inplace and residual else streams):
                    if residual:
                        _fetch(x, hidden_states, token, m)
                    for chunk in T.unroll(row.chunks):
                        if row.has(chunk):
                            C.move(target[0][token, m, row.column(chunk)], x.packs[chunk, 0], row.pack)
                    if C.thread() == 0 and token < saved:
                        dot[token, m], gate_score[token, m], rstd_x[token, m], rstd_k[token, m] = 0.0, 0.0, 0.0, 0.0
            else:
                _fetch(v, kv, token, streams)
                for m in T.serial(streams):
                    _fetch(x, hidden_states, token, m)
                    _fetch(k, kv, token, m)
                    T.clear(own_sums)
                    for chunk in T.unroll(row.chunks):
                        if row.has(chunk):
                            C.move(w[0], weight_fused[m, row.column(chunk)], row.pack)
                            _widen(chunk, x, k)
                            for i in T.unroll(row.pack):
                                own_sums[0] = C.fma(x.values[i], x.values[i], own_sums[0])
                                own_sums[1] = C.fma(k.values[i], k.values[i], own_sums[1])
                                own_sums[2] = C.fma(x.values[i] * w[i], k.values[i], own_sums[2])
                    first = m % 2 * 3
                    C.share_sums(own_sums, sums, first)

                    rx = C.keep(C.rstd(C.total(sums, first), hidden, eps))
                    rk = C.keep(C.rstd(C.total(sums, first + 1), hidden, eps))
                    product = C.keep(C.total(sums, first + 2))
                    z = product * rx * rk * hidden**-0.5
                    root = T.sqrt(T.max(T.abs(z), clamp_value))
                    gate = C.keep(C.sigmoid(C.keep(T.Select(z > 0, root, T.Select(z < 0, -root, z))))[0])
                    if C.thread() == 0 and token < saved:
                        dot[token, m] = product
                        gate_score[token, m] = gate
                        rstd_x[token, m] = rx
                        rstd_k[token, m] = rk
                    for chunk in T.unroll(row.chunks):
                        if row.has(chunk):
                            _widen(chunk, x, v)
                            for i in T.unroll(row.pack):
                                x.values[i] = C.fma(gate, v.values[i], x.values[i]) if residual else gate * v.values[i]
                            C.move(target[0][token, m, row.column(chunk)], x.values[0], row.pack)

    return gate_forward


@cuda.kernel
def gate_backward(dtype: torch.dtype, streams: int, hidden: int, residual: bool, sums_on_chip: bool) -> C.PrimFunc:
    """A block has one partial, and a thread its own columns of it: in shared memory if they fit, else in place.

    An SM has only this block, so nothing else would keep its loads going. It therefore fetches a step ahead, if two
    steps fit in its registers.
    """
    tokens, partials, marked = C.sizes("tokens", "partials", "marked")
    row = C.held_row(dtype, hidden, chunks=1)
    is_ahead = row.packs <= _MOST_PACKS_AHEAD

    @T.prim_func
    def gate_backward(
        grad_out: T.Tensor((tokens, streams, hidden), row.element),
        hidden_states: T.Tensor((tokens, streams, hidden), row.element),
        kv: T.Tensor((tokens, streams + 1, hidden), row.element),
        weight_fused: T.Tensor((streams, hidden), "float32"),
        dot: T.Tensor((tokens, streams), "float32"),
        gate_score: T.Tensor((tokens, streams), "float32"),
        rstd_x: T.Tensor((tokens, streams), "float32"),
        rstd_k: T.Tensor((tokens, streams), "float32"),
        image_token_mask: T.Tensor((marked,), "uint8"),
        grad_hidden_states: T.Tensor((tokens, streams, hidden), row.element),
        grad_kv: T.Tensor((tokens, streams + 1, hidden), row.element),
        grad_w_partial: T.Tensor((partials, streams, hidden), "float32"),
        clamp_value: T.float32,
    ) -> None:
        with T.Kernel(C.blocks(partials, 1), threads=row.threads) as block:
            partial = C.wide(block)
            grad_w = T.alloc_shared((1, streams, hidden), "float32") if sums_on_chip else grad_w_partial
            own = 0 if sums_on_chip else partial
            inputs = grad_out, hidden_states, kv, dot, gate_score, rstd_x, rstd_k, image_token_mask
            step, coming = _hold_step(row), _hold_step(row)
            grad, x, k, v = step.grad, step.x, step.k, step.v
            grad_v = T.alloc_local((row.chunks, row.pack), "float32")
            w = T.alloc_local((row.chunks, row.pack), "float32")
            grad_w_pack, own_sum = C.floats(row.pack), C.floats(1)
            sums = C.alloc_sums(2, row.threads)

            if partial < tokens if is_ahead else False:
                _fetch_step(coming, inputs, partial, 0)
            T.clear(grad_w_pack)
            for m, chunk in T.grid(streams, row.chunks):
                if row.has(chunk):
                    C.move(grad_w[own, m, row.column(chunk)], grad_w_pack[0], row.pack)

            for turn in T.serial(T.truncdiv(tokens - partial + partials - 1, partials)):
                token = partial + turn * partials
                T.clear(grad_v)
                for m in T.serial(streams):
                    if is_ahead:
                        _take_over(step, coming)
                        for chunk in T.unroll(row.chunks):
                            if row.has(chunk):
                                C.move(w[chunk, 0], weight_fused[m, row.column(chunk)], row.pack)
                        next_token = C.keep(T.Select(m == streams - 1, token + partials, token))
                        if next_token < tokens:
                            _fetch_step(coming, inputs, next_token, C.keep((m + 1) % streams))
                    else:
                        _fetch_step(step, inputs, token, m)
                    product, gate, rx, rk = [step.statistics[i] for i in range(4)]
                    own_sum[0] = 0
                    for chunk in T.unroll(row.chunks):
                        if row.has(chunk):
                            _widen(chunk, grad, v)
                            for i in T.unroll(row.pack):
                                own_sum[0] = C.fma(grad.values[i], v.values[i], own_sum[0])
                                grad_v[chunk, i] = C.fma(gate, grad.values[i], grad_v[chunk, i])
                    which = T.cast((turn * streams + m) % 2, "int32")
                    C.share_sums(own_sum, sums, which)

                    norm = rx * rk * hidden**-0.5
                    slope = 0.5 * gate * (1.0 - gate) * T.sqrt(norm / T.max(T.abs(product), 1e-30))
                    grad_dot = T.Select(T.abs(product) * norm < clamp_value, 0.0, C.total(sums, which) * slope)
                    x_pull, k_pull = -product * rx * rx / hidden, -product * rk * rk / hidden
                    for chunk in T.unroll(row.chunks):
                        if row.has(chunk):
                            if not is_ahead:
                                C.move(w[chunk, 0], weight_fused[m, row.column(chunk)], row.pack)
                            C.move(grad_w_pack[0], grad_w[own, m, row.column(chunk)], row.pack)
                            _widen(chunk, grad, x, k)
                            for i in T.unroll(row.pack):
                                x_i, k_i = x.values[i], k.values[i]
                                grad_w_pack[i] = C.fma(grad_dot * x_i, k_i, grad_w_pack[i])
                                to_x = C.fma(x_i, x_pull, w[chunk, i] * k_i)
                                x.values[i] = C.fma(grad_dot, to_x, grad.values[i]) if residual else grad_dot * to_x
                                k.values[i] = grad_dot * C.fma(k_i, k_pull, w[chunk, i] * x_i)
                            C.move(grad_w[own, m, row.column(chunk)], grad_w_pack[0], row.pack)
                            C.move(grad_hidden_states[token, m, row.column(chunk)], x.values[0], row.pack)
                            C.move(grad_kv[token, m, row.column(chunk)], k.values[0], row.pack)
                if _is_image(image_token_mask, token):  # its gradient need not be finite
                    T.clear(grad_v)
                for chunk in T.unroll(row.chunks):
                    if row.has(chunk):
                        C.move(grad_kv[token, streams, row.column(chunk)], grad_v[chunk, 0], row.pack)

            if sums_on_chip:
                for m, chunk in T.grid(streams, row.chunks):
                    if row.has(chunk):
                        C.move(grad_w_partial[partial, m, row.column(chunk)], grad_w[0, m, row.column(chunk)], row.pack)

    return gate_backward
