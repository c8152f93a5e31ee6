"""The kernel of `normalize_weight`."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.moe.arguments import EPSILON, MOST_SLOTS
from cann_ops_tilelang.runtime import Call


def normalize(call: Call, *, topk_weights: Tensor, denominator: Tensor, normalized_weights: Tensor) -> None:
    tile = MOST_SLOTS // topk_weights.shape[1]
    tasks = -(-len(topk_weights) // tile)
    divide_by_sums()(tasks, 4 * topk_weights.nbytes, topk_weights, denominator, normalized_weights, tile)


@cpu.kernel
def divide_by_sums() -> V.PrimFunc:
    """A task is `tile` tokens. Their sums are spread out beside the weights, so that rows need not fill a vector."""
    tokens, topk = V.sizes("tokens", "topk")

    @T.prim_func
    def divide_by_sums(
        task: T.int64,
        topk_weights: T.Tensor((tokens, topk), "float32"),
        denominator: T.Tensor((tokens,), "float32"),
        normalized_weights: T.Tensor((tokens, topk), "float32"),
        tile: T.int64,
    ) -> None:
        with T.Kernel(1):
            divisors, total = T.alloc_local((MOST_SLOTS + V.lanes(),), "float32"), T.alloc_local((1,), "float32")
            first = V.keep(task * tile)
            count = V.keep(T.min(tile, tokens - first))
            for row in T.serial(count):
                total[0] = 0.0
                for k in T.serial(topk):
                    total[0] += topk_weights[first + row, k]
                total[0] += EPSILON
                denominator[first + row] = total[0]
                for k, _ in V.pieces(topk, V.lanes()):
                    V.store(divisors[row * topk + k], V.splat(total[0]), V.lanes())
            for i, size in V.vectors(count * topk):
                quotients = V.load(topk_weights[first, i], size) / V.load(divisors[i], V.lanes())
                V.store(normalized_weights[first, i], quotients, size)

    return divide_by_sums
