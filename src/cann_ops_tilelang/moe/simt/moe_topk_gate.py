"""The kernel of the gates. A warp takes one token, each lane every 32nd of its experts, and then one of its slots.

The keys are in shared memory, so that one kernel serves any number of experts. A lane touches only its own, and so
needs no barrier.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from cann_ops_tilelang.moe import scalars
from cann_ops_tilelang.moe.arguments import EPSILON, MOST_EXPERTS_ON_CHIP, REPLICA_STEP, Routing, Rule
from cann_ops_tilelang.moe.scalars import FIXED, MASKED, RANDOM, RANKED, STRUCK, Expr, T, keep, key_of, value_of
from cann_ops_tilelang.moe.scoring import SOFTMAX
from cann_ops_tilelang.moe.simt.scores import score_of
from cann_ops_tilelang.moe.simt.threads import MOST_ELEMENTS, WARP, Buffer, PrimFunc, Run, Threads, flat
from cann_ops_tilelang.runtime import Call

_FLAG, _REAL, _COUNT = torch.uint8, torch.float32, torch.int32
_DTYPES = _REAL, _FLAG, _REAL, _REAL, _FLAG, _FLAG, _COUNT, _COUNT, torch.int64, _FLAG, _REAL, _REAL, torch.int64
_IMAGE = 4  # is added to a token's way


def launch(
    call: Call,
    threads: Threads,
    kernel: Callable[..., None],
    routing: Routing,
    rule: Rule,
    topk_idx: Tensor,
    topk_weights: Tensor | None,
) -> None:
    (tokens, experts), pitch = routing.logits.shape, rule.topk
    if (unmapped := routing.unmapped_topk_idx) is not None and rule.records and tokens > 1:
        pitch = unmapped.stride(0)  # rows that are spaced apart are passed with their gaps
        routing = routing._replace(unmapped_topk_idx=unmapped.as_strided(((tokens - 1) * pitch + rule.topk,), (1,)))
    call.require_at_most("token count", tokens, MOST_ELEMENTS // max(experts + rule.shared, pitch), "such rows")
    tensors = (flat(call, each, dtype) for each, dtype in zip((*routing, topk_weights, topk_idx), _DTYPES, strict=True))
    replicas = 0 if routing.to_physical_map is None else routing.to_physical_map.shape[1]
    plan = threads.plan(tokens, threads.pool // experts, threads.count // WARP, call.cores)
    kernel(*tensors, *rule[:-1], int(rule.records), tokens, experts, replicas, pitch, *plan)


def _flag(flags: Buffer, token: Expr, otherwise: int) -> Expr:
    return T.if_then_else(flags.shape[0] > 0, T.cast(flags[token], "int32"), otherwise) != 0


@T.macro
def _find_head(head: Buffer, keys: Run, lane: Expr, count: Expr) -> None:
    """Set `head` to a lane's largest key, and the first expert that has it."""
    head[0], head[1] = STRUCK, 0
    for e in T.serial(lane, count, WARP):
        if keys[e] > head[0]:
            head[0], head[1] = keys[e], e


def _winner(threads: Threads, key: Expr, place: Expr) -> Expr:
    """Return the lowest `place` of the lanes that have the largest `key`."""
    top = threads.largest(key)
    return keep(-threads.largest(T.Select(key == top, -place, STRUCK)))


@T.macro
def _strike_groups(threads: Threads, keys: Run, lane: Expr, size: Expr, count: Expr, chosen: Expr) -> None:
    """Strike out the experts of all but the best `chosen` of `count` groups. Lane g holds the merit of group g."""
    merit, first, second = T.alloc_var("int32", STRUCK), T.alloc_var("int32"), T.alloc_var("int32")
    for group in T.serial(count):
        first, second = STRUCK, STRUCK
        for e in T.serial(group * size + ((lane - group * size) & (WARP - 1)), (group + 1) * size, WARP):
            second = T.max(second, T.min(first, keys[e]))
            first = T.max(first, keys[e])
        holder = _winner(threads, first, lane)
        top, runner_up = threads.largest(first), threads.largest(T.Select(lane == holder, second, first))
        if lane == group:
            merit = key_of(value_of(top) + value_of(runner_up))
    is_kept = T.alloc_var("int32", 0)  # a flag in each lane, since TileLang's PTO target shifts only by constants
    for _ in T.serial(chosen):
        best = _winner(threads, merit, lane)
        if lane == best:
            merit, is_kept = STRUCK, 1
    for group in T.serial(count):
        if threads.largest(T.Select(lane == group, is_kept, 0)) == 0:
            for e in T.serial(group * size + ((lane - group * size) & (WARP - 1)), (group + 1) * size, WARP):
                keys[e] = STRUCK


def route_tokens(threads: Threads) -> PrimFunc:
    """All tensors are flat, and one that is absent has no elements. Without weights, only the experts are written."""
    names = *Routing._fields, "topk_weights", "topk_idx"
    sizes = {name: (T.dynamic(f"{name}_size"),) for name in names}
    has = {name: size > 0 for name, (size,) in sizes.items()}

    @T.prim_func
    def route_tokens(
        logits: T.Tensor(sizes["logits"], "float32"),
        mask: T.Tensor(sizes["mask"], "uint8"),
        bias: T.Tensor(sizes["bias"], "float32"),
        image_bias: T.Tensor(sizes["image_bias"], "float32"),
        image_token_mask: T.Tensor(sizes["image_token_mask"], "uint8"),
        fix_routing_mask: T.Tensor(sizes["fix_routing_mask"], "uint8"),
        to_physical_map: T.Tensor(sizes["to_physical_map"], "int32"),
        logical_count: T.Tensor(sizes["logical_count"], "int32"),
        unmapped_topk_idx: T.Tensor(sizes["unmapped_topk_idx"], "int64"),
        force_random: T.Tensor(sizes["force_random"], "uint8"),
        scores: T.Tensor(sizes["scores"], "float32"),
        topk_weights: T.Tensor(sizes["topk_weights"], "float32"),
        topk_idx: T.Tensor(sizes["topk_idx"], "int64"),
        topk: T.int32,
        shared: T.int32,
        routed_scaling_factor: T.float32,
        ep_rank: T.int32,
        scoring: T.int32,
        groups: T.int32,
        topk_groups: T.int32,
        records: T.int32,
        tokens: T.int32,
        experts: T.int32,
        replicas: T.int32,
        pitch: T.int32,
        tile: T.int32,
        tasks: T.int32,
        blocks: T.int32,
    ) -> None:
        with threads.blocks(blocks) as block:
            all_keys, staged = T.alloc_shared((threads.pool,), "int32"), threads.staging(threads.pool, versions=2)
            text_biases = threads.fetch(threads.staging(MOST_EXPERTS_ON_CHIP), Run(bias), keep(bias.shape[0]))
            image_biases = threads.fetch(
                threads.staging(MOST_EXPERTS_ON_CHIP), Run(image_bias), keep(image_bias.shape[0])
            )
            for task in threads.tasks(tasks, blocks, block):
                first = keep(task * tile)
                height = keep(T.min(tile, tokens - first))
                rows = threads.fetch(staged, Run(logits, keep(first * experts)), keep(height * experts))
                with threads.running():
                    lane = keep(threads.number() & (WARP - 1))
                    for row in T.serial(threads.number() // WARP, height, threads.count // WARP):
                        t, slots = keep(first + row), keep(topk + shared)
                        z, keys = rows.after(keep(row * experts)), Run(all_keys, keep(row * experts))
                        found = T.alloc_var("int32", 0)
                        if lane == 0:  # so that the masks are read once
                            found = T.Select(_flag(fix_routing_mask, t, 0), FIXED, RANKED)
                            found += T.Select(_flag(image_token_mask, t, 0), _IMAGE, 0)
                            found = T.Select(_flag(force_random, t, 0), RANDOM, found)
                            found = T.Select(_flag(mask, t, 1), found, MASKED)
                        found = threads.largest(found)
                        way = keep(found & (_IMAGE - 1))
                        is_recorded = T.And(has["unmapped_topk_idx"], records != 0)

                        if way < FIXED:
                            choices = T.alloc_var("int32", T.Select(replicas > 0, 0, experts + shared))
                            if replicas > 0 and way == RANDOM:
                                for e in T.serial(experts + shared):
                                    choices += T.max(T.min(logical_count[e], replicas), 1)
                            for k in T.serial(lane, slots, WARP):
                                drawn, weight = T.alloc_var("int32", -1), T.alloc_var("float32", 0.0)
                                if way == RANDOM:
                                    drawn = scalars.random_expert(keep(ep_rank), t, keep(k), choices)
                                    weight = scalars.random_weight(ep_rank, t, k)
                                topk_idx[t * slots + k], topk_weights[t * slots + k] = drawn, weight
                            if is_recorded and lane < topk:
                                unmapped_topk_idx[t * pitch + lane] = -1
                            if has["scores"]:
                                for e in T.serial(lane, experts, WARP):
                                    scores[t * experts + e] = 0.0
                        else:
                            function = keep(scoring)
                            peak, reciprocal = T.alloc_var("float32", 0.0), T.alloc_var("float32", 0.0)
                            if scoring == SOFTMAX:
                                top = T.alloc_var("int32", STRUCK)
                                for e in T.serial(lane, experts, WARP):
                                    top = T.max(top, key_of(z[e]))
                                peak = value_of(threads.largest(top))
                                for e in T.serial(lane, experts, WARP):
                                    reciprocal += T.exp(z[e] - peak)
                                reciprocal = 1.0 / threads.total(reciprocal)
                            for e in T.serial(lane, experts, WARP):
                                key = T.alloc_var("float32", z[e])
                                score = score_of(keep(key), function, peak, reciprocal)
                                if has["scores"]:
                                    scores[t * experts + e] = score
                                if scoring != SOFTMAX:
                                    key = score
                                if found >= _IMAGE:
                                    key += image_biases[e]
                                elif has["bias"]:
                                    key += text_biases[e]
                                keys[e] = key_of(key)

                            expert = T.alloc_var("int32", -1)
                            if way == RANKED:
                                if groups > 0:
                                    size = keep(T.truncdiv(experts, groups))
                                    _strike_groups(threads, keys, lane, size, keep(groups), keep(topk_groups))
                                head = T.alloc_local((2,), "int32")
                                _find_head(head, keys, lane, keep(experts))
                                for k in T.serial(topk):
                                    winner = _winner(threads, head[0], head[1])
                                    if lane == k:
                                        expert = winner
                                    if lane == winner & (WARP - 1):
                                        if k >= WARP:  # which only `topk_gate` allows
                                            topk_idx[t * slots + k] = winner
                                        keys[winner] = STRUCK
                                        _find_head(head, keys, lane, keep(experts))
                                if is_recorded and lane < topk:
                                    unmapped_topk_idx[t * pitch + lane] = expert
                            elif lane < topk:
                                fixed = keep(unmapped_topk_idx[t * pitch + lane])
                                if fixed >= 0 and fixed < experts:
                                    expert = T.cast(fixed, "int32")

                            share = T.alloc_var("float32", 0.0)
                            if expert >= 0:
                                share = score_of(keep(z[expert]), function, peak, reciprocal)
                            denominator = keep(threads.total(share) + EPSILON)
                            share = keep(share / denominator) * routed_scaling_factor
                            for k in T.serial(lane, T.Select(has["topk_weights"], slots, T.min(topk, WARP)), WARP):
                                physical = T.alloc_var("int32", T.Select(k < topk, expert, experts + k - topk))
                                if replicas > 0 and physical >= 0:
                                    copies = keep(T.cast(T.max(T.min(logical_count[physical], replicas), 1), "int64"))
                                    turn = T.cast(ep_rank, "int64") + T.cast(t, "int64") * REPLICA_STEP
                                    replica = keep(T.cast(T.truncmod(turn, copies), "int32"))
                                    physical = to_physical_map[physical * replicas + replica]
                                topk_idx[t * slots + k] = physical
                                if has["topk_weights"]:
                                    topk_weights[t * slots + k] = T.Select(k < topk, share, 1.0)

    return route_tokens
