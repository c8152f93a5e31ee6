"""The compression's kernel, for both directions.

A task is a run of columns of all entries, so that it can add up the gradient of the bias in one order.
"""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.operands import Groups
from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import products as P
from cann_ops_tilelang.backends.cpu.functions import decay
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

_COLUMNS = 64
_LOWEST = torch.finfo(torch.float32).min


def forward(call: Call, *, groups: Groups, entries: Tensor) -> None:
    _launch(groups, entries, (None, None, None))


def backward(call: Call, *, groups: Groups, grad_entries: Tensor, grads: tuple[Tensor, Tensor, Tensor]) -> None:
    _launch(groups, grad_entries, grads)


def _launch(groups: Groups, entries: Tensor, grads: tuple[Tensor | None, ...]) -> None:
    sizes = *groups.members.shape, groups.values.shape[1], entries.shape[2], groups.overlap
    tasks, traffic = -(-entries.shape[2] // _COLUMNS), 4 * groups.values.nbytes
    pool(entries.dtype)(tasks, traffic, *groups[:4], *sizes, entries, grads[0] is not None, *grads)


@cpu.kernel
def pool(dtype: torch.dtype) -> V.PrimFunc:
    element = V.storage(dtype)

    @T.prim_func
    def pool(
        task: T.int64,
        values: P.flat("values", element),
        gates: P.flat("gates", element),
        bias: P.flat("bias", "float32"),
        members: P.flat("members", "int64"),
        batch: T.int64,
        groups: T.int64,
        size: T.int64,
        tokens: T.int64,
        width: T.int64,
        overlap: T.int64,
        entries: P.flat("entries", element),
        is_backward: T.int64,
        grad_values: P.flat("grad_values", element),
        grad_gates: P.flat("grad_gates", element),
        grad_bias: P.flat("grad_bias", "float32"),
    ) -> None:
        with T.Kernel(1):
            left, pitch = V.keep(task * _COLUMNS), V.keep(width * (1 + overlap))
            peak, total, mean = [T.alloc_local((1,), V.FLOATS) for _ in "ptm"]
            for entry in T.serial(batch * groups):
                start = V.keep(V.div(entry, groups) * tokens * pitch)
                earlier = V.keep(T.if_then_else(V.mod(entry, groups) > 0, overlap * size, 0))
                for offset, count in V.vectors(V.keep(T.min(_COLUMNS, width - left))):
                    d = V.keep(left + offset)
                    peak[0], total[0], mean[0] = V.splat(_LOWEST), V.splat(0.0), V.splat(0.0)
                    for sweep in T.serial(2 + is_backward):
                        for step in T.serial(earlier + size):
                            # The places of the group before come first, and use the first half of the columns.
                            token, is_own = V.keep(members[entry * size - earlier + step]), step >= earlier
                            column = V.keep(d + T.if_then_else(is_own, overlap * width, 0))
                            in_bias = V.keep((step - T.if_then_else(is_own, earlier, 0)) * pitch + column)
                            if token >= 0:
                                at = V.keep(start + token * pitch + column)
                                gate = V.keep(V.load(gates[at], count) + V.load(bias[in_bias], count))
                                if sweep == 0:
                                    V.prefetch(gates[at + 8 * pitch])
                                    V.prefetch(values[at + 8 * pitch])
                                    peak[0] = V.maximum(gate, peak[0])
                                else:
                                    weight, value = V.keep(decay(gate - peak[0])), V.keep(V.load(values[at], count))
                                    if sweep == 1:
                                        total[0], mean[0] = total[0] + weight, V.fma(weight, value, mean[0])
                                    else:
                                        grad = V.keep(V.load(entries[entry * width + d], count) * weight * total[0])
                                        grad_gate = V.keep(grad * (value - mean[0]))
                                        V.store(grad_values[at], grad, count)
                                        V.store(grad_gates[at], grad_gate, count)
                                        V.store(
                                            grad_bias[in_bias], V.load(grad_bias[in_bias], count) + grad_gate, count
                                        )
                        if sweep == 1:
                            total[0] = V.splat(1.0) / V.maximum(1.0, total[0])  # the peak's own weight is 1
                            mean[0] = mean[0] * total[0]
                    if is_backward == 0:
                        V.store(entries[entry * width + d], mean[0], count)

    return pool
