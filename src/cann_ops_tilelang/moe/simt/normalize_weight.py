"""The kernel of `normalize_weight`. A thread sums one token, and then the threads divide the slots in order."""

from collections.abc import Callable

import torch
from torch import Tensor

from cann_ops_tilelang.moe.arguments import EPSILON
from cann_ops_tilelang.moe.scalars import T, keep
from cann_ops_tilelang.moe.simt.threads import MOST_ELEMENTS, PrimFunc, Run, Threads, flat
from cann_ops_tilelang.runtime import Call


def launch(call: Call, threads: Threads, kernel: Callable[..., None], topk_weights: Tensor, *results: Tensor) -> None:
    tokens, topk = topk_weights.shape
    call.require_at_most("token count", tokens, MOST_ELEMENTS // topk, f"{topk} slots")
    plan = threads.plan(tokens, min(threads.count, threads.pool // topk), threads.count, call.cores)
    kernel(*(flat(call, each, torch.float32) for each in (topk_weights, *results)), topk, *plan)


def divide_by_sums(threads: Threads) -> PrimFunc:
    tokens, slots = T.dynamic("tokens"), T.dynamic("slots")

    @T.prim_func
    def divide_by_sums(
        topk_weights: T.Tensor((slots,), "float32"),
        denominator: T.Tensor((tokens,), "float32"),
        normalized_weights: T.Tensor((slots,), "float32"),
        topk: T.int32,
        tile: T.int32,
        tasks: T.int32,
        blocks: T.int32,
    ) -> None:
        with threads.blocks(blocks) as block:
            sums, staged = T.alloc_shared((threads.count,), "float32"), threads.staging(threads.pool, versions=2)
            for task in threads.tasks(tasks, blocks, block):
                first = keep(task * tile)
                height = keep(T.min(tile, tokens - first))
                weights = threads.fetch(staged, Run(topk_weights, keep(first * topk)), keep(height * topk))
                with threads.running():
                    row, total = threads.number(), T.alloc_var("float32", 0.0)
                    if row < height:
                        for k in T.serial(topk):
                            total += weights[row * topk + k]
                        total += EPSILON
                        sums[row], denominator[first + row] = total, total
                    T.sync_threads()
                    for i in T.serial(threads.number(), height * topk, threads.count):
                        normalized_weights[first * topk + i] = weights[i] / sums[T.truncdiv(i, topk)]

    return divide_by_sums
