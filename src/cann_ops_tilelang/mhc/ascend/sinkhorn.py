"""Sinkhorn's kernels. A matrix stays in registers through all of its rounds, in the layout of `lane_groups`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.mhc.ascend import lane_groups as G
from cann_ops_tilelang.mhc.ascend import mix_tiling
from cann_ops_tilelang.mhc.ascend.lane_groups import Lanes, each
from cann_ops_tilelang.mhc.ascend.mix_tiling import STAGES
from cann_ops_tilelang.runtime import Call

Exchanges = Sequence[A.Expr]

MOST_STREAMS = mix_tiling.MAX_STREAMS


def forward(call: Call, *, comb_res_mix: Tensor, comb_res_mix_out: Tensor, repeat: int, eps: float) -> None:
    tokens, streams, _ = comb_res_mix.shape
    matrices = (tensor.contiguous().flatten(1) for tensor in (comb_res_mix, comb_res_mix_out))
    sinkhorn_forward(streams)(*matrices, repeat, eps, *_tasks(call, tokens, streams))


def most_backward_rounds(streams: int, device: torch.device) -> int:
    return mix_tiling.max_rounds(streams)


def backward(call: Call, *, grad_output: Tensor, x: Tensor, grad_input: Tensor, repeat: int, eps: float) -> None:
    tokens, streams, _ = x.shape
    matrices = (tensor.contiguous().flatten(1) for tensor in (grad_output, x, grad_input))
    sinkhorn_backward(streams)(*matrices, repeat, eps, *_tasks(call, tokens, streams))


def _tasks(call: Call, tokens: int, streams: int) -> tuple[int, int]:
    return mix_tiling.spread(tokens, call.cores, mix_tiling.sinkhorn_tokens(streams), mix_tiling.group_tokens(streams))


def along_rows(lanes: Lanes) -> Exchanges:
    """Return the exchanges that reduce a row."""
    return G.partners(lanes, 1, mix_tiling.span(lanes.streams))


@T.macro
def _softmax(matrix: A.Buffer, lanes: Lanes, exchanges: Exchanges) -> None:
    for i in each(lanes.streams):
        if lanes.streams == mix_tiling.span(lanes.streams):
            largest = G.fold(S.vmax, matrix[i], exchanges)
        else:
            # The padding takes the place of the row's first logit, which cannot raise the maximum.
            padded = S.vsel(matrix[i], S.vselr(matrix[i], S.vsub(lanes.index, lanes.column)), lanes.is_column)
            largest = G.fold(S.vmax, padded, exchanges)
        powers = S.vexpdif(matrix[i], largest, lanes.is_column)
        matrix[i] = A.divide(powers, G.fold(S.vadd, powers, exchanges))


@T.macro
def _start(matrix: A.Buffer, lanes: Lanes, exchanges: Exchanges, eps: A.Expr) -> None:
    _softmax(matrix, lanes, exchanges)
    for i in each(lanes.streams):
        matrix[i] = S.vadds(matrix[i], eps, lanes.is_column)


@T.macro
def _column_factor(matrix: A.Buffer, one: A.Expr, lanes: Lanes, eps: A.Expr) -> A.Expr:
    """Return what a column step multiplies by. It is zero in the padding, whose sum may be zero too."""
    total = S.alloc_local((1,), "float32")
    total[0] = S.vadds(matrix[0], eps)
    for i in each(lanes.streams)[1:]:
        total[0] = S.vadd(total[0], matrix[i])
    factor = S.vdiv(one, total[0], lanes.is_column, precision="ftz_true")
    return factor


@T.macro
def _column_step(matrix: A.Buffer, one: A.Expr, lanes: Lanes, eps: A.Expr) -> None:
    factor = _column_factor(matrix, one, lanes, eps)
    for i in each(lanes.streams):
        matrix[i] = S.vmul(matrix[i], factor)


@T.macro
def _row_step(matrix: A.Buffer, i: int, exchanges: Exchanges, eps: A.Expr) -> A.Expr:
    """Normalise row `i`, and return its divisor."""
    divisor = S.vadds(G.fold(S.vadd, matrix[i], exchanges), eps)
    matrix[i] = A.divide(matrix[i], divisor)
    return divisor


@T.macro
def normalise(matrix: A.Buffer, lanes: Lanes, exchanges: Exchanges, repeat: A.Expr, eps: A.Expr) -> None:
    """Turn a group's logits into its mixes, in place."""
    one = S.vdup(1.0, "float32")
    _start(matrix, lanes, exchanges, eps)
    for _ in T.serial(repeat - 1):
        _column_step(matrix, one, lanes, eps)
        for i in each(lanes.streams):
            _row_step(matrix, i, exchanges, eps)
    _column_step(matrix, one, lanes, eps)


@T.macro
def _undo_column_step(grad: A.Buffer, before: A.Buffer, one: A.Expr, lanes: Lanes, eps: A.Expr) -> None:
    factor = _column_factor(before, one, lanes, eps)
    dot = S.alloc_local((1,), "float32")
    dot[0] = S.vmul(grad[0], before[0])
    for i in each(lanes.streams)[1:]:
        S.vmula(dot[0], grad[i], before[i])
    mean = S.vmul(dot[0], factor)
    for i in each(lanes.streams):
        grad[i] = S.vmul(S.vsub(grad[i], mean), factor)


@T.macro
def _centred(grad: A.Expr, weights: A.Expr, exchanges: Exchanges) -> A.Expr:
    """Return a row of the gradient less its weighted mean."""
    terms = S.vmul(grad, weights)
    return S.vsub(grad, G.fold(S.vadd, terms, exchanges))


@ascend.kernel
def sinkhorn_forward(streams: int) -> A.PrimFunc:
    tokens, size = T.dynamic("tokens"), streams * streams
    most, group = mix_tiling.sinkhorn_tokens(streams), mix_tiling.group_tokens(streams)

    @T.prim_func
    def sinkhorn_forward(
        comb_res_mix: T.Tensor((tokens, size), "float32"),
        comb_res_mix_out: T.Tensor((tokens, size), "float32"),
        repeat: T.int32,
        eps: T.float32,
        tile: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(tile <= most)
            input_ub = T.alloc_shared((most, size), "float32")
            output_ub = T.alloc_shared((most, size), "float32")
            T.annotate_buffer_versions({input_ub: STAGES, output_ub: STAGES})

            for task in T.Persistent([T.ceildiv(tokens, tile)], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(comb_res_mix_out)
                t = task * tile
                count = T.min(tile, tokens - t)
                T.copy(comb_res_mix[t : t + count, :], input_ub[:count, :])
                with T.SimdVF():
                    lanes = G.lanes_of(streams)
                    offsets, exchanges = G.places(lanes, size), along_rows(lanes)
                    for first in T.serial(0, count, group):
                        matrix = G.load_matrix(input_ub, offsets, first, lanes)
                        normalise(matrix, lanes, exchanges, repeat, eps)
                        G.store_matrix(output_ub, offsets, first, lanes, matrix)
                T.copy(output_ub[:count, :], comb_res_mix_out[t : t + count, :])

    return sinkhorn_forward


@T.macro
def _replay(
    history_ub: A.Buffer, matrix: A.Buffer, one: A.Expr, lanes: Lanes, exchanges: Exchanges, repeat: A.Expr, eps: A.Expr
) -> None:
    """Run all but the last column step. Keep each round's first matrix, and its row divisors in one register."""
    _start(matrix, lanes, exchanges, eps)
    divisors = S.alloc_local((1,), "float32")
    for k in T.serial(repeat - 1):
        for i in each(lanes.streams):
            S.vsts(history_ub[k, i, 0], matrix[i])
        _column_step(matrix, one, lanes, eps)
        divisors[0] = _row_step(matrix, 0, exchanges, eps)
        for i in each(lanes.streams)[1:]:
            is_own = S.vcmps(lanes.column, i, op="eq")
            divisors[0] = S.vsel(_row_step(matrix, i, exchanges, eps), divisors[0], is_own)
        S.vsts(history_ub[k, lanes.streams, 0], divisors[0])


@T.macro
def _rewind(
    history_ub: A.Buffer,
    grad: A.Buffer,
    matrix: A.Buffer,
    one: A.Expr,
    lanes: Lanes,
    exchanges: Exchanges,
    repeat: A.Expr,
    eps: A.Expr,
) -> None:
    """Take `grad` back to the softmax's result, from the state that `_replay` leaves."""
    row_start = S.vsub(lanes.index, lanes.column)
    _undo_column_step(grad, matrix, one, lanes, eps)
    for undone in T.serial(repeat - 1):
        k = repeat - 2 - undone
        divisors = S.vld(history_ub[k, lanes.streams, 0])
        for i in each(lanes.streams):
            grad[i] = A.divide(_centred(grad[i], matrix[i], exchanges), S.vselr(divisors, S.vadds(row_start, i)))
            matrix[i] = S.vld(history_ub[k, i, 0])
        _undo_column_step(grad, matrix, one, lanes, eps)


@ascend.kernel
def sinkhorn_backward(streams: int) -> A.PrimFunc:
    tokens, size = T.dynamic("tokens"), streams * streams
    most, group = mix_tiling.sinkhorn_tokens(streams), mix_tiling.group_tokens(streams)
    max_rounds = mix_tiling.max_rounds(streams)

    @T.prim_func
    def sinkhorn_backward(
        grad_output: T.Tensor((tokens, size), "float32"),
        x: T.Tensor((tokens, size), "float32"),
        grad_input: T.Tensor((tokens, size), "float32"),
        repeat: T.int32,
        eps: T.float32,
        tile: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(tile <= most)
            T.assume(repeat <= max_rounds)
            grad_output_ub = T.alloc_shared((most, size), "float32")
            x_ub = T.alloc_shared((most, size), "float32")
            grad_input_ub = T.alloc_shared((most, size), "float32")
            history_ub = T.alloc_shared((max_rounds - 1, streams + 1, A.LANES), "float32")
            T.annotate_buffer_versions({grad_output_ub: STAGES, x_ub: STAGES, grad_input_ub: STAGES, history_ub: 1})

            for task in T.Persistent([T.ceildiv(tokens, tile)], cores, core, group_size=1, num_stages=STAGES):
                T.assume_no_conflict(grad_input)
                t = task * tile
                count = T.min(tile, tokens - t)
                T.copy(x[t : t + count, :], x_ub[:count, :])
                T.copy(grad_output[t : t + count, :], grad_output_ub[:count, :])
                with T.SimdVF():
                    lanes, one = G.lanes_of(streams), S.vdup(1.0, "float32")
                    offsets, exchanges = G.places(lanes, size), along_rows(lanes)
                    for first in T.serial(0, count, group):
                        matrix = G.load_matrix(x_ub, offsets, first, lanes)
                        _replay(history_ub, matrix, one, lanes, exchanges, repeat, eps)
                        S.mem_bar("VST_VLD")
                        grad = G.load_matrix(grad_output_ub, offsets, first, lanes)
                        _rewind(history_ub, grad, matrix, one, lanes, exchanges, repeat, eps)
                        S.mem_bar("VLD_VST")  # the next group overwrites the history
                        # Taking eps off the first matrix would lose the softmax's small values.
                        softmax = G.load_matrix(x_ub, offsets, first, lanes)
                        _softmax(softmax, lanes, exchanges)
                        for i in each(streams):
                            grad[i] = S.vmul(_centred(grad[i], softmax[i], exchanges), softmax[i])
                        G.store_matrix(grad_input_ub, offsets, first, lanes, grad)
                T.copy(grad_input_ub[:count, :], grad_input[t : t + count, :])

    return sinkhorn_backward
