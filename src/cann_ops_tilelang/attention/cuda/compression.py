"""The compression's kernels. A thread takes one pack of one entry, and walks over that entry's tokens."""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.operands import Groups
from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.runtime import Call

_LOWEST = torch.finfo(torch.float32).min


def forward(call: Call, *, groups: Groups, entries: Tensor) -> None:
    _launch(groups, entries, (None, None, None))


def backward(call: Call, *, groups: Groups, grad_entries: Tensor, grads: tuple[Tensor, Tensor, Tensor]) -> None:
    grad_values, grad_gates, grad_bias = grads
    terms = call.empty((*groups.members.shape, grad_bias.shape[1]), torch.float32)
    _launch(groups, grad_entries, (grad_values, grad_gates, terms))
    torch.sum(terms, (0, 1), out=grad_bias)


def _launch(groups: Groups, entries: Tensor, grads: tuple[Tensor | None, ...]) -> None:
    row = C.row(entries.dtype, entries.shape[2])
    tensors = (None if each is None else each.reshape(-1, row.pack) for each in (*groups[:3], entries, *grads))
    kernel = pool(entries.dtype, row.pack, is_backward=grads[0] is not None)
    kernel(*tensors, groups.members, groups.values.shape[1], row.packs, 1 + groups.overlap)


@cuda.kernel
def pool(dtype: torch.dtype, pack: int, is_backward: bool) -> C.PrimFunc:
    """A token has `halves` rows of `packs`. `terms` takes what each entry adds to the gradient of the bias."""
    inputs, biases, outputs, all_terms = ((count, pack) for count in C.sizes("inputs", "biases", "outputs", "all"))
    batch, groups, size = C.sizes("batch", "groups", "size")
    element = C.element(dtype)

    @T.prim_func
    def pool(
        values: T.Tensor(inputs, element),
        gates: T.Tensor(inputs, element),
        bias: T.Tensor(biases, "float32"),
        entries: T.Tensor(outputs, element),
        grad_values: T.Tensor(inputs, element),
        grad_gates: T.Tensor(inputs, element),
        terms: T.Tensor(all_terms, "float32"),
        members: T.Tensor((batch, groups, size), "int64"),
        tokens: T.int64,
        packs: T.int64,
        halves: T.int64,
    ) -> None:
        with T.Kernel(C.blocks(outputs[0]), threads=C.THREADS) as block:
            item = C.keep(C.item(block))
            entry, d = C.keep(T.truncdiv(item, packs)), C.keep(T.truncmod(item, packs))
            b, group = C.keep(T.truncdiv(entry, groups)), C.keep(T.truncmod(entry, groups))
            value, gate, shift, peak, total, mean, grad = [C.floats(pack) for _ in range(7)]
            if item < outputs[0]:
                for i in T.unroll(pack):
                    peak[i], total[i], mean[i] = _LOWEST, 0.0, 0.0
                if is_backward:
                    C.move(grad[0], entries[item, 0], pack)
                for sweep in T.unroll(1 + is_backward):
                    for half in T.serial(halves):
                        source = C.keep(group + half + 1 - halves)  # a first half belongs to the group before
                        for place in T.serial(size):
                            token = C.keep(T.if_then_else(source >= 0, members[b, source, place], T.int64(-1)))
                            at = C.keep(((b * tokens + token) * halves + half) * packs + d)
                            in_bias = C.keep((place * halves + half) * packs + d)
                            if T.And(token >= 0, token < tokens):
                                C.move(value[0], values[at, 0], pack)
                                C.move(gate[0], gates[at, 0], pack)
                                C.move(shift[0], bias[in_bias, 0], pack)
                                if sweep == 0:
                                    for i in T.unroll(pack):
                                        _pool_one(value[i], gate[i] + shift[i], peak[i], total[i], mean[i])
                                else:
                                    for i in T.unroll(pack):
                                        shift[i] = grad[i] * T.exp(gate[i] + shift[i] - peak[i]) * total[i]
                                        gate[i] = shift[i] * (value[i] - mean[i])
                                    C.move(grad_values[at, 0], shift[0], pack)
                                    C.move(grad_gates[at, 0], gate[0], pack)
                            else:
                                T.clear(gate)
                            if sweep == 1:
                                C.move(terms[entry * size * halves * packs + in_bias, 0], gate[0], pack)
                    if sweep == 0:
                        for i in T.unroll(pack):
                            total[i] = 1.0 / T.Select(total[i] == 0, 1.0, total[i])
                            mean[i] = mean[i] * total[i]
                if not is_backward:
                    C.move(entries[item, 0], mean[0], pack)

    return pool


@T.macro
def _pool_one(value: C.Expr, score: C.Expr, peak: T.Ref, total: T.Ref, weighted: T.Ref) -> None:
    """Add a token to a running softmax. Of the old sums' factor and the token's weight, one is 1."""
    decay, is_peak = C.keep(T.exp(-T.abs(score - peak))), score > peak
    older, weight = C.keep(T.Select(is_peak, decay, 1.0)), C.keep(T.Select(is_peak, 1.0, decay))
    total = C.fma(total, older, weight)
    weighted = C.fma(weight, value, weighted * older)
    peak = T.max(peak, score)
