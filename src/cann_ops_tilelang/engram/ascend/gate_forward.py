"""The gate's forward. A core keeps the weights of one group of streams in UB, and takes one slice of the tokens."""

import torch

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import BLOCK_BYTES
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.engram.ascend import gate_tiling as tiling
from cann_ops_tilelang.engram.ascend import image_tokens


@T.macro
def _add_to_sums(
    sums: list[A.Pair], x_ub: A.Buffer, k_ub: A.Buffer, w_ub: A.Buffer, member: A.Expr, d: A.Expr, inside: A.Pair | None
) -> None:
    """Add one step to Σx², Σk² and Σxwk."""
    x = A.padded(A.load(x_ub[d]), inside)
    k = A.padded(A.load(k_ub[d]), inside)
    w = A.padded(A.load(w_ub[member, d]), inside)
    A.add_product(sums[0], x, x)
    A.add_product(sums[1], k, k)
    A.add_product(sums[2], A.product(x, w), k)


@T.macro
def _rstd(squares: A.Expr, per_element: A.Expr, eps: A.Expr) -> A.Expr:
    return A.divide(S.vdup(1.0, "float32"), S.vsqrt(S.vadds(S.vmuls(squares, per_element), eps)))


@T.macro
def _gate(z: A.Expr, clamp_value: A.Expr) -> A.Expr:
    root = S.vsqrt(S.vmaxs(S.vabs(z), clamp_value))
    # What is neither above nor below zero, a zero or a NaN, passes as it is.
    above, below = S.vcmps(z, 0.0, op="gt"), S.vcmps(z, 0.0, op="lt")
    return A.sigmoid(S.vsel(root, S.vsel(S.vneg(root), z, below), above))[0]


@ascend.kernel
def gate_forward(dtype: torch.dtype, save_for_backward: bool, residual: bool, has_mask: bool = False) -> A.PrimFunc:
    """There are `tasks` pairs of a group and a slice.

    `per_element` is 1 / hidden and `per_root` its square root. As arguments, they need no scalar float arithmetic.
    """
    tokens, streams, hidden = T.dynamic("tokens"), T.dynamic("streams"), T.dynamic("hidden")
    marked = T.dynamic("marked")
    element, width = A.element(dtype), tiling.forward_width(dtype)

    @T.prim_func
    def gate_forward(
        hidden_states: T.Tensor((tokens, streams, hidden), element),
        kv: T.Tensor((tokens, streams + 1, hidden), element),
        weight_fused: T.Tensor((streams, hidden), "float32"),
        image_token_mask: T.Tensor((marked,), "uint8"),
        output: T.Tensor((tokens, streams, hidden), element),
        dot: T.Tensor((tokens, streams), "float32"),
        gate_score: T.Tensor((tokens, streams), "float32"),
        rstd_x: T.Tensor((tokens, streams), "float32"),
        rstd_k: T.Tensor((tokens, streams), "float32"),
        eps: T.float32,
        clamp_value: T.float32,
        per_element: T.float32,
        per_root: T.float32,
        is_inplace: T.int32,
        group: T.int32,
        slices: T.int32,
        tasks: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(hidden <= width)
            T.assume(group <= tiling.MAX_GROUP)
            w_ub = T.alloc_shared((tiling.MAX_GROUP, width), "float32")
            x_ub = T.alloc_shared((width,), element)
            k_ub = T.alloc_shared((width,), element)
            v_ub = T.alloc_shared((width,), element)
            statistics_ub = T.alloc_shared((4, BLOCK_BYTES // 4), "float32")
            # The output replaces the key, so one key is being loaded, one used and one stored.
            T.annotate_buffer_versions({w_ub: 1, x_ub: 2, k_ub: 3, v_ub: 2})
            if save_for_backward:
                T.annotate_buffer_versions({statistics_ub: 2})

            for task in T.Persistent([tasks], cores, core, group_size=1):
                first = A.computed_once(task // slices * group)
                first_token = A.computed_once(task % slices)
                T.copy(weight_fused[first : first + group, :], w_ub[:group, :hidden])
                turns = A.computed_once(T.ceildiv(tokens - first_token, slices))
                for turn in T.Pipelined(turns, num_stages=2):
                    t = first_token + turn * slices
                    is_text = image_tokens.is_text(image_token_mask, t) if has_mask else 1
                    is_stored = T.max(is_text, 1 - is_inplace) if has_mask and residual else 1
                    # The lengths of the copies: of k and v, of x, and of the output.
                    lengths = [hidden * each for each in (is_text, is_stored if residual else is_text, is_stored)]
                    T.copy(kv[t, streams, : lengths[0]], v_ub[: lengths[0]])
                    for member in T.Pipelined(group, num_stages=3):
                        T.assume_no_conflict(output)
                        T.copy(
                            hidden_states[t, first + member, : lengths[1]],
                            x_ub[: lengths[1]],
                            l2_cache_ctrl=A.READ_ONCE,
                        )
                        T.copy(kv[t, first + member, : lengths[0]], k_ub[: lengths[0]], l2_cache_ctrl=A.READ_ONCE)
                        with T.SimdVF():
                            if is_text == 0:
                                image_tokens.pass_on(k_ub[0], x_ub if residual else None, lengths[2])
                                for index in (0, 1, 2, 3) if save_for_backward else ():
                                    S.vsts(statistics_ub[index, member], S.vdup(0.0, "float32"), dist="ONEPT_B32")
                            else:
                                sums = [A.zeros(), A.zeros(), A.zeros()]
                                A.each_step(hidden, _add_to_sums, sums, x_ub, k_ub, w_ub, member)
                                rx = _rstd(A.total(sums[0]), per_element, eps)
                                rk = _rstd(A.total(sums[1]), per_element, eps)
                                p = A.total(sums[2])
                                g = _gate(S.vmuls(S.vmul(S.vmul(p, rx), rk), per_root), clamp_value)
                                if save_for_backward:
                                    for index, statistic in enumerate((p, g, rx, rk)):
                                        S.vsts(statistics_ub[index, member], statistic, dist="ONEPT_B32")
                                for d in A.steps(hidden):
                                    if residual:
                                        y = A.mutable(A.load(x_ub[d]))
                                        A.add_product(y, A.both(g), A.load(v_ub[d]))
                                    else:
                                        y = A.product(A.both(g), A.load(v_ub[d]))
                                    A.store(k_ub[d], y)
                        T.copy(k_ub[: lengths[2]], output[t, first + member, : lengths[2]])
                    if save_for_backward:
                        T.assume_no_conflict(dot)
                        T.assume_no_conflict(gate_score)
                        T.assume_no_conflict(rstd_x)
                        T.assume_no_conflict(rstd_k)
                        with T.Task():
                            T.copy(statistics_ub[0, :group], dot[t, first : first + group])
                            T.copy(statistics_ub[1, :group], gate_score[t, first : first + group])
                            T.copy(statistics_ub[2, :group], rstd_x[t, first : first + group])
                            T.copy(statistics_ub[3, :group], rstd_k[t, first : first + group])

    return gate_forward
