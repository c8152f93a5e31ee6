"""The kernel of the gate's backward. A warp takes one token, and a task's tokens belong to one sequence.

A token's gradient is put together in shared memory, where each lane touches only every 32nd expert, in the order of
the slots. All its scores are read only if each has a gradient. Those of its slots are then read twice, which costs less
than handing them from lane to lane.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cann_ops_tilelang.moe.arguments import EPSILON, MOST_EXPERTS_ON_CHIP, Routed
from cann_ops_tilelang.moe.scalars import STRUCK, T, keep
from cann_ops_tilelang.moe.scoring import SOFTMAX
from cann_ops_tilelang.moe.simt.scores import slope_of
from cann_ops_tilelang.moe.simt.threads import MOST_ELEMENTS, WARP, PrimFunc, Run, Threads, flat
from cann_ops_tilelang.runtime import Call

_DTYPES = torch.float32, torch.int64, torch.float32, torch.float32, torch.uint8, torch.float32, torch.float32


def launch(
    call: Call, threads: Threads, kernel: Callable[..., None], routed: Routed, factor: float, scoring: int, out: Tensor
) -> None:
    tokens, experts = out.shape
    call.require_at_most("token count", tokens, MOST_ELEMENTS // experts, f"{experts} experts")
    sequences = 1 if routed.grad_scores_sum is None else len(routed.grad_scores_sum)
    length = tokens // sequences
    tile, *_ = threads.plan(tokens, min(length, threads.pool // experts), threads.count // WARP, call.cores)
    tasks = sequences * -(-length // tile)
    tensors = (flat(call, each, dtype) for each, dtype in zip((*routed, out), _DTYPES, strict=True))
    sizes = experts, routed.topk_idx.shape[1], length, tile, tasks, threads.plan(tasks, 1, 1, call.cores)[-1]
    kernel(*tensors, factor, scoring, *sizes)


def route_backward(threads: Threads) -> PrimFunc:
    """All tensors are flat. Without a balance loss, `mask` and `grad_scores_sum` have no elements."""
    size, slots, masked, summed = (T.dynamic(name) for name in ("size", "slots", "masked", "summed"))

    @T.prim_func
    def route_backward(
        scores: T.Tensor((size,), "float32"),
        topk_idx: T.Tensor((slots,), "int64"),
        topk_weights: T.Tensor((slots,), "float32"),
        grad_topk_weights: T.Tensor((slots,), "float32"),
        mask: T.Tensor((masked,), "uint8"),
        grad_scores_sum: T.Tensor((summed,), "float32"),
        grad_logits: T.Tensor((size,), "float32"),
        routed_scaling_factor: T.float32,
        scoring: T.int32,
        experts: T.int32,
        topk: T.int32,
        length: T.int32,
        tile: T.int32,
        tasks: T.int32,
        blocks: T.int32,
    ) -> None:
        with threads.blocks(blocks) as block:
            all_grads = T.alloc_shared((threads.pool,), "float32")
            staged = threads.staging(MOST_EXPERTS_ON_CHIP, versions=2)
            for task in threads.tasks(tasks, blocks, block):
                sequence = keep(T.truncdiv(task, T.truncdiv(length + tile - 1, tile)))
                first = keep((task - sequence * T.truncdiv(length + tile - 1, tile)) * tile)
                height, count = keep(T.min(tile, length - first)), keep(T.min(summed, experts))
                h = threads.fetch(staged, Run(grad_scores_sum, keep(sequence * experts)), count)
                with threads.running():
                    lane, function = keep(threads.number() & (WARP - 1)), keep(scoring)
                    for row in T.serial(threads.number() // WARP, height, threads.count // WARP):
                        t, grads = keep(sequence * length + first + row), Run(all_grads, keep(row * experts))
                        expert, counts = T.alloc_var("int32", -1), T.alloc_var("int32", 0)
                        u, grad = T.alloc_var("float32", 0.0), T.alloc_var("float32", 0.0)
                        weighted = T.alloc_var("float32", 0.0)
                        if lane < topk:
                            index = keep(topk_idx[t * topk + lane])
                            if index >= 0 and index < experts:
                                expert = T.cast(index, "int32")
                                u = scores[t * experts + expert]
                                grad = grad_topk_weights[t * topk + lane]
                                weighted = grad * topk_weights[t * topk + lane]
                        if lane == 0 and masked > 0:
                            counts = T.cast(mask[t], "int32")
                        total = keep(threads.total(u) + EPSILON)
                        weighted = threads.total(weighted)
                        grad = (routed_scaling_factor * grad - weighted) * keep(slope_of(keep(u), function) / total)

                        if threads.largest(counts) != 0:
                            whole, mean = T.alloc_var("float32", 0.0), T.alloc_var("float32", 0.0)
                            for e in T.serial(lane, experts, WARP):
                                grads[e] = scores[t * experts + e]
                                whole += grads[e]
                                mean += grads[e] * h[e]
                            whole = threads.total(whole)
                            mean = threads.total(mean) / whole
                            for e in T.serial(lane, experts, WARP):
                                score = keep(grads[e])
                                grads[e] = T.Select(score == 0, 0.0, (h[e] - mean) / whole * slope_of(score, function))
                        else:
                            through_sum = keep(-weighted * keep(EPSILON / total))  # of a softmax, which nearly cancels
                            for e in T.serial(lane, experts, WARP):
                                grads[e] = T.if_then_else(
                                    scoring == SOFTMAX, through_sum * scores[t * experts + e], 0.0
                                )
                        for k in T.serial(topk):
                            target = threads.largest(T.Select(lane == k, expert, STRUCK))
                            bits = threads.largest(T.Select(lane == k, T.reinterpret(grad, "int32"), STRUCK))
                            if target >= 0 and lane == target & (WARP - 1):
                                grads[target] += T.reinterpret(bits, "float32")
                        for e in T.serial(lane, experts, WARP):
                            grad_logits[t * experts + e] = grads[e]

    return route_backward
