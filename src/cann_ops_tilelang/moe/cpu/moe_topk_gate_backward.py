"""The kernel of the gate's backward. A task is one token. It reads all its scores only if each has a gradient."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.moe.arguments import EPSILON, MOST_TOPK, Routed
from cann_ops_tilelang.moe.cpu.scores import slopes_of
from cann_ops_tilelang.moe.scoring import SOFTMAX
from cann_ops_tilelang.runtime import Call


def differentiate(
    call: Call, *, routed: Routed, routed_scaling_factor: float, scoring: int, grad_logits: Tensor
) -> None:
    tokens = len(grad_logits)
    length = 0 if routed.grad_scores_sum is None else tokens // len(routed.grad_scores_sum)
    route_backward()(tokens, 2 * grad_logits.nbytes, *routed, grad_logits, routed_scaling_factor, scoring, length)


@cpu.kernel
def route_backward() -> V.PrimFunc:
    """`length` is that of a sequence, or 0 if there is no balance loss."""
    tokens, experts, topk, sequences = V.sizes("tokens", "experts", "topk", "sequences")
    lanes = V.lanes()

    @T.prim_func
    def route_backward(
        t: T.int64,
        scores: T.Tensor((tokens, experts), "float32"),
        topk_idx: T.Tensor((tokens, topk), "int64"),
        topk_weights: T.Tensor((tokens, topk), "float32"),
        grad_topk_weights: T.Tensor((tokens, topk), "float32"),
        mask: T.Tensor((tokens,), "uint8"),
        grad_scores_sum: T.Tensor((sequences, experts), "float32"),
        grad_logits: T.Tensor((tokens, experts), "float32"),
        routed_scaling_factor: T.float32,
        scoring: T.int64,
        length: T.int64,
    ) -> None:
        with T.Kernel(1):
            u, sums = T.alloc_local((MOST_TOPK,), "float32"), T.alloc_local((2,), "float32")
            vectors, function = T.alloc_local((2,), V.FLOATS), V.keep(scoring)
            sums[0], sums[1] = 0.0, 0.0
            for k in T.serial(MOST_TOPK):
                u[k] = 0.0
            for k in T.serial(topk):
                V.prefetch(scores[t + 2, topk_idx[T.min(t + 2, tokens - 1), k]], 1)
                if topk_idx[t, k] >= 0:
                    u[k] = scores[t, topk_idx[t, k]]
                    sums[0] += u[k]
                    sums[1] += grad_topk_weights[t, k] * topk_weights[t, k]
            total, weighted = V.keep(sums[0] + EPSILON), V.keep(sums[1])
            for k, _ in V.pieces(topk, lanes):
                V.store(u[k], slopes_of(V.load(u[k], lanes), function), lanes)

            if T.if_then_else(length > 0, mask[t], 0) != 0:
                sequence = V.keep(V.div(t, length))
                vectors[0], vectors[1] = V.splat(0.0), V.splat(0.0)
                for e, count in V.vectors(experts):
                    V.prefetch(scores[t + 1, e])
                    score = V.load(scores[t, e], count)
                    vectors[0] += score
                    vectors[1] = V.fma(score, V.load(grad_scores_sum[sequence, e], count), vectors[1])
                whole = V.keep(V.total(vectors[0]))
                mean, reciprocal = V.splat(V.total(vectors[1]) / whole), V.splat(1.0 / whole)
                for e, count in V.vectors(experts):
                    score = V.load(scores[t, e], count)
                    grad = (V.load(grad_scores_sum[sequence, e], count) - mean) * reciprocal
                    V.store(grad_logits[t, e], V.if_equal(score, 0.0, 0.0, grad * slopes_of(score, function)), count)
            elif scoring == SOFTMAX:  # only EPSILON keeps its denominator from cancelling
                through_sum = V.keep(-weighted * V.keep(EPSILON / total))
                for e in T.serial(experts):
                    grad_logits[t, e] = through_sum * scores[t, e]
            else:
                for e in T.serial(experts):
                    grad_logits[t, e] = 0.0
            for k in T.serial(topk):
                if topk_idx[t, k] >= 0:
                    pull = V.keep(routed_scaling_factor * grad_topk_weights[t, k] - weighted)
                    grad_logits[t, topk_idx[t, k]] += pull * V.keep(u[k] / total)

    return route_backward
