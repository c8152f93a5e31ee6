"""The gate's backward, in one pass over the tokens.

The weights and weight gradients of all streams would fill UB, so a core keeps those of one stream, and takes one slice
of the tokens. The value's gradient needs every stream: the cores of a token each sum one share of its columns.
"""

import torch

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.engram.ascend import gate_tiling as tiling
from cann_ops_tilelang.engram.ascend import image_tokens

_DOT, _GATE, _RSTD_X, _RSTD_K = range(4)  # the rows of `statistics_ub`
_SMALLEST_DOT = 1e-30


@T.macro
def _add_to_grad_gate(grad_gate: A.Pair, grad_ub: A.Buffer, v_ub: A.Buffer, d: A.Expr, inside: A.Pair | None) -> None:
    A.add_product(grad_gate, A.padded(A.load(grad_ub[d]), inside), A.padded(A.load(v_ub[d]), inside))


@T.macro
def _statistic(statistics_ub: A.Buffer, row: int, h: A.Expr) -> A.Expr:
    statistic = S.vld(statistics_ub[row, h], "BRC_B32")
    return statistic


@T.macro
def _factors(
    grad_gate: A.Expr, statistics_ub: A.Buffer, h: A.Expr, clamp_value: A.Expr, per_element: A.Expr, per_root: A.Expr
) -> tuple[A.Pair, A.Pair, A.Pair]:
    """Return the gradient of the dot product, and the factors of x and k that come through their norms."""
    p, g, rx, rk = [_statistic(statistics_ub, row, h) for row in (_DOT, _GATE, _RSTD_X, _RSTD_K)]
    size = S.vabs(p)
    norm = S.vmuls(S.vmul(rx, rk), per_root)
    gate_slope = S.vmul(g, S.vadds(S.vmuls(g, -0.5), 0.5))
    # Two roots, since the quotient itself can overflow.
    root_slope = A.divide(S.vsqrt(norm), S.vsqrt(S.vmaxs(size, _SMALLEST_DOT)))
    is_clamped = S.vcmps(S.vmul(size, norm), clamp_value, op="lt")
    grad_dot = S.vsel(S.vdup(0.0, "float32"), S.vmul(S.vmul(grad_gate, gate_slope), root_slope), is_clamped)
    through_norm = S.vneg(S.vmuls(S.vmul(grad_dot, p), per_element))
    return A.both(grad_dot), A.both(S.vmul(S.vmul(through_norm, rx), rx)), A.both(S.vmul(S.vmul(through_norm, rk), rk))


@T.macro
def _differentiate(
    factors: tuple[A.Pair, A.Pair, A.Pair],
    residual_grad_ub: A.Buffer | None,
    x_ub: A.Buffer,
    k_ub: A.Buffer,
    w_ub: A.Buffer,
    grad_w_ub: A.Buffer,
    d: A.Expr,
) -> None:
    """Replace one step of x and k by their gradients, and add to that of w."""
    grad_dot, through_rx, through_rk = factors
    x, k, w = A.load(x_ub[d]), A.load(k_ub[d]), A.load(w_ub[d])
    scaled_x, scaled_k = A.product(grad_dot, x), A.product(grad_dot, k)
    if residual_grad_ub is None:
        grad_x = A.mutable(A.product(w, scaled_k))
    else:
        grad_x = A.mutable(A.load(residual_grad_ub[d]))
        A.add_product(grad_x, w, scaled_k)
    A.add_product(grad_x, through_rx, x)
    grad_k = A.mutable(A.product(w, scaled_x))
    A.add_product(grad_k, through_rk, k)
    grad_w = A.mutable(A.load(grad_w_ub[d]))
    A.add_product(grad_w, scaled_x, k)
    A.store(x_ub[d], grad_x)
    A.store(k_ub[d], grad_k)
    A.store(grad_w_ub[d], grad_w)


@ascend.kernel
def gate_backward(
    dtype: torch.dtype, streams: int, versions: int, residual: bool, has_mask: bool = False
) -> A.PrimFunc:
    """`per_element` and `per_root` are as in the forward, and `share` is `tiling.backward_share`."""
    tokens, hidden, slices = T.dynamic("tokens"), T.dynamic("hidden"), T.dynamic("slices")
    element, width = A.element(dtype), tiling.backward_width(dtype, streams, versions)
    widest_share = tiling.backward_share(width, streams)
    others, marked = tuple(range(streams - 1)), T.dynamic("marked")

    @T.prim_func
    def gate_backward(
        grad_out: T.Tensor((tokens, streams, hidden), element),
        hidden_states: T.Tensor((tokens, streams, hidden), element),
        kv: T.Tensor((tokens, streams + 1, hidden), element),
        weight_fused: T.Tensor((streams, hidden), "float32"),
        dot: T.Tensor((tokens, streams), "float32"),
        gate_score: T.Tensor((tokens, streams), "float32"),
        rstd_x: T.Tensor((tokens, streams), "float32"),
        rstd_k: T.Tensor((tokens, streams), "float32"),
        image_token_mask: T.Tensor((marked,), "uint8"),
        grad_hidden_states: T.Tensor((tokens, streams, hidden), element),
        grad_kv: T.Tensor((tokens, streams + 1, hidden), element),
        grad_w_partial: T.Tensor((slices, streams, hidden), "float32"),
        clamp_value: T.float32,
        per_element: T.float32,
        per_root: T.float32,
        share: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(hidden <= width)
            T.assume(share <= widest_share)
            w_ub = T.alloc_shared((width,), "float32")
            grad_w_ub = T.alloc_shared((width,), "float32")
            grad_ub = T.alloc_shared((width,), element)
            v_ub = T.alloc_shared((width,), element)
            statistics_ub = T.alloc_shared((4, tiling.MAX_BACKWARD_STREAMS), "float32")
            # The gradients of x, k and v replace these three.
            x_ub = T.alloc_shared((width,), element)
            k_ub = T.alloc_shared((width,), element)
            others_ub = T.alloc_shared((max(len(others), 1), widest_share), element)
            T.annotate_buffer_versions(
                {
                    w_ub: 1,
                    grad_w_ub: 1,
                    grad_ub: 2,
                    v_ub: 2,
                    statistics_ub: 2,
                    x_ub: versions,
                    k_ub: versions,
                    others_ub: versions,
                }
            )

            for task in T.Persistent([slices * streams], cores, core, group_size=1):
                h = A.computed_once(task % streams)
                first_token = A.computed_once(task // streams)
                turns = A.computed_once(T.ceildiv(tokens - first_token, slices))
                first = A.computed_once(h * share)
                columns = A.computed_once(T.max(0, T.min(share, hidden - first)))
                with T.Stage(0):  # it keeps this loop in source order, which saves the scheduler seconds of search
                    T.copy(weight_fused[h, :], w_ub[:hidden])
                with T.SimdVF():
                    A.clear(grad_w_ub, hidden)

                for turn in T.Pipelined(turns, num_stages=versions):
                    T.assume_no_conflict(grad_hidden_states)
                    T.assume_no_conflict(grad_kv)
                    t = first_token + turn * slices
                    is_text = image_tokens.is_text(image_token_mask, t) if has_mask else 1
                    lengths = [hidden * is_text, columns * is_text]  # of a row, and of a share
                    with T.Task():
                        T.copy(grad_out[t, h, :], grad_ub[:hidden])
                        for other in others:
                            T.copy(
                                grad_out[t, (h + 1 + other) % streams, first : first + lengths[1]],
                                others_ub[other, : lengths[1]],
                            )
                        T.copy(hidden_states[t, h, : lengths[0]], x_ub[: lengths[0]], l2_cache_ctrl=A.READ_ONCE)
                        T.copy(kv[t, h, : lengths[0]], k_ub[: lengths[0]], l2_cache_ctrl=A.READ_ONCE)
                        T.copy(kv[t, streams, : lengths[0]], v_ub[: lengths[0]])
                        T.copy(dot[t, :], statistics_ub[_DOT, :streams])
                        T.copy(gate_score[t, :], statistics_ub[_GATE, :streams])
                        T.copy(rstd_x[t, :], statistics_ub[_RSTD_X, :streams])
                        T.copy(rstd_k[t, :], statistics_ub[_RSTD_K, :streams])
                    with T.SimdVF():
                        if is_text == 0:
                            image_tokens.pass_on(x_ub[0], grad_ub if residual else None, hidden)
                            image_tokens.pass_on(k_ub[0], None, hidden)
                            image_tokens.pass_on(others_ub[0, 0], None, columns)
                        else:
                            gates = [
                                _statistic(statistics_ub, _GATE, (h + ahead) % streams) for ahead in range(streams)
                            ]
                            for d in A.steps(columns):
                                grad_v = A.mutable(A.product(A.both(gates[0]), A.load(grad_ub[first + d])))
                                for other in others:
                                    A.add_product(grad_v, A.both(gates[1 + other]), A.load(others_ub[other, d]))
                                A.store(others_ub[0, d], grad_v)

                            grad_gate = A.zeros()
                            A.each_step(hidden, _add_to_grad_gate, grad_gate, grad_ub, v_ub)
                            factors = _factors(A.total(grad_gate), statistics_ub, h, clamp_value, per_element, per_root)
                            for d in A.steps(hidden):
                                _differentiate(factors, grad_ub if residual else None, x_ub, k_ub, w_ub, grad_w_ub, d)
                    with T.Task():
                        T.copy(x_ub[:hidden], grad_hidden_states[t, h, :])
                        T.copy(k_ub[:hidden], grad_kv[t, h, :])
                        T.copy(others_ub[0, :columns], grad_kv[t, streams, first : first + columns])

                T.copy(grad_w_ub[:hidden], grad_w_partial[first_token, h, :])

    return gate_backward
