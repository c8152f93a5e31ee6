"""The kernel of the gates. A task is one token.

Its keys stand in columns, one for each lane of a vector, and the best of each column is its *head*. Choosing an expert
takes the best head, and searches only that column again. A head has its key in the high half of an int64, and the
complement of its expert in the low half, so one comparison also breaks a tie.
"""

from collections.abc import Sequence

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import functions
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.moe import scalars
from cann_ops_tilelang.moe.arguments import EPSILON, MOST_EXPERTS, MOST_GROUPS, MOST_TOPK, REPLICA_STEP, Routing, Rule
from cann_ops_tilelang.moe.cpu.scores import keys_of, scores_of
from cann_ops_tilelang.moe.scalars import FIXED, MASKED, RANDOM, RANKED, STRUCK
from cann_ops_tilelang.moe.scoring import SOFTMAX
from cann_ops_tilelang.runtime import Call

_LOW_HALF = 2**32 - 1
_WORK_PER_BYTE = 4  # a logit takes about as long as moving this many times its bytes


def route(call: Call, *, routing: Routing, rule: Rule, topk_idx: Tensor, topk_weights: Tensor | None) -> None:
    tensors = *routing, topk_weights
    given = sum(1 << position for position, tensor in enumerate(tensors) if tensor is not None)
    replicas = 0 if routing.to_physical_map is None else routing.to_physical_map.shape[1]
    # Rows that are spaced apart are passed as one, so that the launch does not copy them.
    unmapped, pitch = routing.unmapped_topk_idx, rule.topk
    if unmapped is not None and rule.records:
        unmapped, pitch = unmapped[0], unmapped.stride(0)
    tensors = *routing._replace(unmapped_topk_idx=unmapped), topk_weights
    route_tokens()(
        len(topk_idx), _WORK_PER_BYTE * routing.logits.nbytes, *tensors, topk_idx, *rule, replicas, pitch, given
    )


def _largest(values: Sequence[V.Expr]) -> V.Expr:
    """As a tree, so that the comparisons overlap."""
    middle = len(values) // 2
    return V.keep(T.max(_largest(values[:middle]), _largest(values[middle:]))) if middle else values[0]


def _head(key: V.Expr, expert: V.Expr) -> V.Expr:
    return V.keep(V.keep(T.cast(key, "int64") << 32) | V.keep(T.cast(expert, "int64") ^ T.int64(_LOW_HALF)))


@T.macro
def _strike_groups(keys: V.Buffer, size: V.Expr, count: V.Expr, chosen: V.Expr) -> None:
    """Strike out the experts of all but the best `chosen` of `count` groups."""
    merits, two = T.alloc_local((MOST_GROUPS,), "int64"), T.alloc_local((2,), "int32")
    ahead = T.alloc_local((1,), "int64")
    for group in T.serial(count):
        two[0], two[1] = STRUCK, STRUCK
        for member in T.serial(size):
            key = V.keep(keys[group * size + member])
            two[1] = T.max(two[1], T.min(two[0], key))
            two[0] = T.max(two[0], key)
        merits[group] = _head(scalars.key_of(scalars.value_of(two[0]) + scalars.value_of(two[1])), group)
    for group in T.serial(count):
        ahead[0] = 0
        for other in T.serial(count):
            ahead[0] += T.cast(merits[other] > merits[group], "int64")
        ceiling = V.keep(T.Select(ahead[0] < chosen, scalars.NAN_KEY, STRUCK))
        for member in T.serial(size):
            keys[group * size + member] = T.min(keys[group * size + member], ceiling)


@T.macro
def _choose(chosen: T.Ref, keys: V.Buffer, height: V.Expr, count: V.Expr) -> None:
    """Write the places of the `count` largest keys, which fill `height` vectors, from `chosen` on."""
    lanes = V.lanes()
    best, staged = T.alloc_local((2,), V.INTS), T.alloc_local((2, lanes), "int32")
    heads, head = T.alloc_local((lanes,), "int64"), T.alloc_local((1,), "int64")
    best[0], best[1] = V.splat(STRUCK), V.splat(0)
    for row in T.serial(height):
        row_keys = V.load(keys[row * lanes], lanes)
        best[1] = V.if_less(best[0], row_keys, V.splat(row * lanes), best[1])
        best[0] = V.maximum(best[0], row_keys)
    V.store(staged[0, 0], best[0], lanes)
    V.store(staged[1, 0], best[1] + V.lane_indices(), lanes)
    for lane in T.serial(lanes):
        heads[lane] = _head(staged[0, lane], staged[1, lane])
    for k in T.serial(count):
        expert = V.keep(~_largest([heads[lane] for lane in range(lanes)]) & T.int64(_LOW_HALF))
        chosen.buffer[chosen.indices[0], k] = expert
        keys[expert] = STRUCK
        column = V.keep(V.mod(expert, lanes))
        head[0] = _head(keys[column], column)
        for row in T.serial(1, height):
            head[0] = T.max(head[0], _head(keys[row * lanes + column], row * lanes + column))
        heads[column] = head[0]


@T.macro
def _softmax_terms(terms: V.Buffer, first: T.Ref, length: V.Expr) -> None:
    """Set `terms` to the largest of a row of logits, and the reciprocal of the sum of their exponentials."""
    lanes, row = V.lanes(), first.indices[0]
    running, staged = T.alloc_local((1,), V.FLOATS), T.alloc_local((lanes,), "float32")
    running[0] = V.splat(first)
    for e, count in V.vectors(length):
        running[0] = V.maximum(running[0], _inside(V.load(first.buffer[row, e], count), count, running[0]))
    V.store(staged[0], running[0], lanes)
    terms[0] = _largest([staged[lane] for lane in range(lanes)])
    running[0] = V.splat(0.0)
    for e, count in V.vectors(length):
        running[0] += _inside(functions.decay(V.load(first.buffer[row, e], count) - V.splat(terms[0])), count, 0.0)
    terms[1] = 1.0 / V.total(running[0])


def _inside(values: V.Expr, count: V.Expr, otherwise: V.Expr) -> V.Expr:
    return values if isinstance(count, int) else V.if_less(V.lane_indices(), count, values, otherwise)


@cpu.kernel
def route_tokens() -> V.PrimFunc:
    """`given` has a bit for each tensor up to `topk_weights`. Without those weights, only the experts are written."""
    tokens, experts, slots, size = V.sizes("tokens", "experts", "slots", "size")
    lanes, names = V.lanes(), (*Routing._fields, "topk_weights")

    @T.prim_func
    def route_tokens(
        t: T.int64,
        logits: T.Tensor((tokens, experts), "float32"),
        mask: T.Tensor((tokens,), "uint8"),
        bias: T.Tensor((experts,), "float32"),
        image_bias: T.Tensor((experts,), "float32"),
        image_token_mask: T.Tensor((tokens,), "uint8"),
        fix_routing_mask: T.Tensor((tokens,), "uint8"),
        to_physical_map: T.Tensor((size,), "int32"),
        logical_count: T.Tensor((size,), "int32"),
        unmapped_topk_idx: T.Tensor((size,), "int64"),
        force_random: T.Tensor((tokens,), "uint8"),
        scores: T.Tensor((tokens, experts), "float32"),
        topk_weights: T.Tensor((size,), "float32"),
        topk_idx: T.Tensor((tokens, slots), "int64"),
        topk: T.int64,
        shared: T.int64,
        routed_scaling_factor: T.float32,
        ep_rank: T.int64,
        scoring: T.int64,
        groups: T.int64,
        topk_groups: T.int64,
        records: T.int64,
        replicas: T.int64,
        pitch: T.int64,
        given: T.int64,
    ) -> None:
        with T.Kernel(1):
            has = {name: V.keep(given & (1 << position)) != 0 for position, name in enumerate(names)}
            keys, u = T.alloc_local((MOST_EXPERTS,), "int32"), T.alloc_local((MOST_TOPK,), "float32")
            terms, total = T.alloc_local((2,), "float32"), T.alloc_local((1,), "float32")
            key, choices = T.alloc_local((1,), V.FLOATS), T.alloc_local((1,), "int64")
            way = T.alloc_local((1,), "int32")
            way[0] = RANKED
            if T.if_then_else(has["fix_routing_mask"], fix_routing_mask[t], 0) != 0:
                way[0] = FIXED
            if T.if_then_else(has["force_random"], force_random[t], 0) != 0:
                way[0] = RANDOM
            if T.if_then_else(has["mask"], mask[t], 1) == 0:
                way[0] = MASKED

            if way[0] < FIXED:
                choices[0] = T.if_then_else(replicas > 0, 0, slots - topk + experts)
                for e in T.serial(T.if_then_else(replicas > 0 and way[0] == RANDOM, experts + shared, 0)):
                    choices[0] += logical_count[e]
                for k in T.serial(slots):
                    topk_idx[t, k], topk_weights[t * slots + k] = -1, 0.0
                    if way[0] == RANDOM:
                        topk_idx[t, k] = scalars.random_expert(V.keep(ep_rank), V.keep(t), V.keep(k), choices[0])
                        topk_weights[t * slots + k] = scalars.random_weight(ep_rank, t, k)
                if has["unmapped_topk_idx"] and records != 0:
                    for k in T.serial(topk):
                        unmapped_topk_idx[t * pitch + k] = -1
                if has["scores"]:
                    for e in T.serial(experts):
                        scores[t, e] = 0.0
            else:
                function = V.keep(scoring)
                terms[0], terms[1] = 0.0, 0.0
                if scoring == SOFTMAX:
                    _softmax_terms(terms, logits[t, 0], V.keep(experts))
                is_image = V.keep(T.if_then_else(has["image_bias"], T.cast(image_token_mask[t], "int32"), 0))
                if way[0] == RANKED or has["scores"]:
                    for e, count in V.vectors(experts):
                        V.prefetch(logits[t + 1, e])
                        z = V.load(logits[t, e], count)
                        key[0] = z
                        if scoring != SOFTMAX or has["scores"]:
                            score = scores_of(z, function, terms[0], terms[1])
                            if has["scores"]:
                                V.store(scores[t, e], score, count)
                            if scoring != SOFTMAX:
                                key[0] = score
                        if is_image != 0:
                            key[0] += V.load(image_bias[e], count)
                        elif has["bias"]:
                            key[0] += V.load(bias[e], count)
                        V.store(keys[e], _inside(keys_of(key[0]), count, STRUCK), lanes)
                if way[0] == RANKED:
                    if groups > 0:
                        _strike_groups(keys, V.keep(V.div(experts, groups)), V.keep(groups), V.keep(topk_groups))
                    _choose(topk_idx[t, 0], keys, V.keep(V.ceil_div(experts, lanes)), V.keep(topk))

                if has["topk_weights"]:
                    for k in T.serial(MOST_TOPK):
                        u[k] = 0.0
                    for k in T.serial(topk):
                        if way[0] == FIXED:
                            topk_idx[t, k] = unmapped_topk_idx[t * pitch + k]
                        elif has["unmapped_topk_idx"] and records != 0:
                            unmapped_topk_idx[t * pitch + k] = topk_idx[t, k]
                        u[k] = logits[t, topk_idx[t, k]]
                    for k, _ in V.pieces(topk, lanes):
                        V.store(u[k], scores_of(V.load(u[k], lanes), function, terms[0], terms[1]), lanes)
                    total[0] = 0.0
                    for k in T.serial(topk):
                        total[0] += u[k]
                    total[0] += EPSILON
                    for k in T.serial(topk):
                        topk_weights[t * slots + k] = V.keep(u[k] / total[0]) * routed_scaling_factor
                    for i in T.serial(shared):
                        topk_idx[t, topk + i], topk_weights[t * slots + topk + i] = experts + i, 1.0
                    if replicas > 0:
                        for k in T.serial(slots):
                            e = V.keep(topk_idx[t, k])
                            replica = V.mod(ep_rank + REPLICA_STEP * t, T.cast(logical_count[e], "int64"))
                            topk_idx[t, k] = to_physical_map[e * replicas + replica]

    return route_tokens
