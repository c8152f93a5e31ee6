"""The indexer's scores. An AI core holds a panel of keys in L1, and a run of queries passes them.

Each of its vector cores adds up the heads for half of the panel.
"""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.ascend.threads import keep_best
from cann_ops_tilelang.attention.tiled import lightning_indexer as tiled
from cann_ops_tilelang.attention.tiled.padding import width_of
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.runtime import Call

_HEADS, _PANEL, _RUN = 64, 2 * A.STEP, 32


def choose(call: Call, *, q: Tensor, weights: Tensor, keys: Tensor, counts: Tensor, indices: Tensor) -> None:
    kernels = score_keys(q.dtype, width_of(q)), keep_best()
    tiled.choose(call, (_HEADS, _PANEL), kernels, (q, weights, keys, counts), indices)


@ascend.kernel
@ascend.without_pto  # it cannot split the columns of L0C between the vector cores
def score_keys(dtype: torch.dtype, width: int) -> A.PrimFunc:
    batch, tokens, heads, rows, pitch = map(T.dynamic, ("batch", "tokens", "heads", "rows", "pitch"))
    element, panels, runs = A.element(dtype), pitch // _PANEL, T.ceildiv(tokens, _RUN)

    @T.prim_func
    def score_keys(
        q: T.Tensor((batch, tokens, heads, width), element),
        weights: T.Tensor((batch, tokens, heads), "float32"),
        keys: T.Tensor((batch, rows, width), element),
        counts: T.Tensor((batch, tokens), "int32"),
        scores: T.Tensor((batch, tokens, pitch), "float32"),
        real_heads: T.int32,
        k: T.int32,
    ) -> None:
        with T.MixedKernel(batch * runs * panels) as (task, side):
            T.assume(heads % _HEADS == 0)
            keys_l1, q_l1 = T.alloc_l1((_PANEL, width), element), T.alloc_l1((_HEADS, width), element)
            products_l0 = T.alloc_l0c((_HEADS, _PANEL), "float32")
            products_ub = T.alloc_shared((_HEADS, A.STEP), "float32")
            weights_ub, scores_ub = T.alloc_shared((_HEADS,), "float32"), T.alloc_shared((A.STEP,), "float32")
            T.annotate_buffer_versions(dict.fromkeys((q_l1, products_l0, products_ub, weights_ub, scores_ub), 2))
            top, run = T.truncmod(task, panels) * _PANEL, T.truncdiv(task, panels)
            b, first = T.truncdiv(run, runs), T.truncmod(run, runs) * _RUN
            T.copy(keys[b, top : top + _PANEL, :], keys_l1)
            for i in T.Pipelined(T.min(_RUN, tokens - first), num_stages=2):
                T.assume_no_conflict(scores)
                if counts[b, first + i] > T.max(top, k):
                    with T.SimdVF():
                        A.clear(scores_ub, A.STEP)
                    for group in T.serial(heads // _HEADS):
                        T.copy(q[b, first + i, group * _HEADS : (group + 1) * _HEADS, :], q_l1)
                        T.copy(weights[b, first + i, group * _HEADS : (group + 1) * _HEADS], weights_ub)
                        T.gemm(q_l1, keys_l1, products_l0, transpose_B=True, clear_accum=True)
                        T.dual_copy(products_l0, products_ub)
                        with T.SimdVF():
                            totals = A.mutable(A.load(scores_ub[0]))
                            for head in T.serial(T.min(_HEADS, real_heads - group * _HEADS)):
                                even, odd = A.load(products_ub[head, 0])
                                weight = A.both(S.vld(weights_ub[head], "BRC_B32"))
                                A.add_product(totals, weight, (S.vmaxs(even, 0.0), S.vmaxs(odd, 0.0)))
                            A.store(scores_ub[0], totals)
                    T.copy(scores_ub, scores[b, first + i, top + side * A.STEP : top + (side + 1) * A.STEP])

    return score_keys
