"""The compression's kernel, for both directions. A task is a tile of one entry's columns.

A core walks over the entry's tokens a few at a time, with a running softmax. The backward then walks over them again.
"""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.operands import Groups
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.runtime import Call

_PLACES, _COLUMNS, _STAGES = 8, 512, 2
_PEAK, _TOTAL, _WEIGHTED = range(3)
_LOWEST_BITS = -0x00800001


def forward(call: Call, *, groups: Groups, entries: Tensor) -> None:
    _launch(call, groups, entries, None)


def backward(call: Call, *, groups: Groups, grad_entries: Tensor, grads: tuple[Tensor, Tensor, Tensor]) -> None:
    grad_values, grad_gates, grad_bias = grads
    terms = call.empty((*groups.members.shape, grad_bias.shape[1]), torch.float32)
    _launch(call, groups, grad_entries, (grad_values, grad_gates, terms))
    torch.sum(terms, (0, 1), out=grad_bias)


def _launch(call: Call, groups: Groups, entries: Tensor, grads: tuple[Tensor, Tensor, Tensor] | None) -> None:
    batch, tokens, pitch = groups.values.shape
    tasks = batch * groups.members.shape[1] * -(-entries.shape[2] // _COLUMNS)
    call.require_at_most(
        "count of tokens, places or columns", max(batch * tokens, groups.members.numel(), tasks, pitch), 2**30
    )
    values, gates, bias, members, entries = (each.contiguous() for each in (*groups[:4], entries))
    results = (each.flatten(0, -2) for each in grads or (values, gates, bias))
    inputs = values.flatten(0, 1), gates.flatten(0, 1), bias, members.view(-1).clamp(-1, tokens).int()
    sizes, cores = (members.shape[1], tokens, 1 + groups.overlap), min(call.cores, tasks)
    pool(entries.dtype)(*inputs, entries.flatten(0, 1), *results, *sizes, 1 if grads is None else 2, cores)


@ascend.kernel
def pool(dtype: torch.dtype) -> A.PrimFunc:
    """`terms` takes what each entry adds to the gradient of the bias."""
    count, size, width, pitch = (T.dynamic(name) for name in ("count", "size", "width", "pitch"))
    inputs, element = (T.dynamic("rows"), pitch), A.element(dtype)

    @T.prim_func
    def pool(
        values: T.Tensor(inputs, element),
        gates: T.Tensor(inputs, element),
        bias: T.Tensor((size, pitch), "float32"),
        members: T.Tensor((T.dynamic("slots"),), "int32"),
        entries: T.Tensor((count, width), element),
        grad_values: T.Tensor(inputs, element),
        grad_gates: T.Tensor(inputs, element),
        terms: T.Tensor((T.dynamic("places"), pitch), "float32"),
        groups: T.int32,
        tokens: T.int32,
        halves: T.int32,
        sweeps: T.int32,
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            values_ub, gates_ub = [T.alloc_shared((_PLACES, _COLUMNS), element) for _ in "vg"]
            bias_ub, members_ub = (
                T.alloc_shared((_PLACES, _COLUMNS), "float32"),
                T.alloc_shared((_PLACES,), "int32"),
            )
            running_ub, entry_ub = T.alloc_shared((3, _COLUMNS), "float32"), T.alloc_shared((_COLUMNS,), element)
            T.annotate_buffer_versions(dict.fromkeys((values_ub, gates_ub, bias_ub, members_ub), _STAGES))
            tiles, runs = A.computed_once(T.ceildiv(width, _COLUMNS)), A.computed_once(T.ceildiv(size, _PLACES))
            steps = A.computed_once(halves * runs)

            for turn in T.serial(T.truncdiv(count * tiles - core + cores - 1, cores)):
                task = core + turn * cores
                entry = A.computed_once(T.truncdiv(task, tiles))
                left = A.computed_once(T.truncmod(task, tiles) * _COLUMNS)
                start, length = A.computed_once(T.truncdiv(entry, groups) * tokens), T.min(_COLUMNS, width - left)
                if sweeps == 2:
                    T.copy(entries[entry, left : left + length], entry_ub[:length])
                with T.SimdVF():
                    _restart(running_ub, length)
                for step in T.Pipelined(sweeps * steps, num_stages=_STAGES):
                    half = A.computed_once(T.truncdiv(T.truncmod(step, steps), runs))
                    first = A.computed_once(T.truncmod(step, runs) * _PLACES)
                    d, back = A.computed_once(half * width + left), halves - 1 - half
                    height = T.min(_PLACES, size - first)
                    # A first half belongs to the group before. With none, no token is below the bound.
                    bound = A.computed_once(T.Select(T.truncmod(entry, groups) >= back, tokens, 0))
                    slot = A.computed_once(T.max(entry - back, 0) * size + first)
                    T.copy(members[slot : slot + height], members_ub[:height])
                    T.copy(bias[first : first + height, d : d + length], bias_ub[:height, :length])
                    for i in T.serial(height):
                        row = start + T.max(T.min(members[slot + i], tokens - 1), 0)
                        T.copy(values[row, d : d + length], values_ub[i, :length])
                        T.copy(gates[row, d : d + length], gates_ub[i, :length])
                    if step < steps:
                        with T.SimdVF():
                            _add(values_ub, gates_ub, bias_ub, members_ub, running_ub, bound, height, length)
                    else:
                        with T.SimdVF():
                            _pull(values_ub, gates_ub, bias_ub, members_ub, running_ub, entry_ub, bound, height, length)
                        T.assume_no_conflict(terms)
                        place = entry * size + first
                        T.copy(bias_ub[:height, :length], terms[place : place + height, d : d + length])
                        for i in T.serial(height):
                            T.assume_no_conflict(grad_values)
                            T.assume_no_conflict(grad_gates)
                            token = members[slot + i]
                            if T.And(token >= 0, token < bound):
                                T.copy(values_ub[i, :length], grad_values[start + token, d : d + length])
                                T.copy(gates_ub[i, :length], grad_gates[start + token, d : d + length])
                if sweeps == 1:
                    with T.SimdVF():
                        for d in A.steps(length):
                            A.store(entry_ub[d], A.product(_running(running_ub, _WEIGHTED, d), _share(running_ub, d)))
                    T.assume_no_conflict(entries)
                    T.copy(entry_ub[:length], entries[entry, left : left + length])

    return pool


@T.macro
def _running(running_ub: A.Buffer, row: int, d: A.Expr) -> A.Pair:
    even, odd = S.vld(running_ub[row, d]), S.vld(running_ub[row, d + A.LANES])
    return even, odd


@T.macro
def _set_running(running_ub: A.Buffer, d: A.Expr, peak: A.Pair, total: A.Pair, weighted: A.Pair) -> None:
    for half in A.HALVES:
        S.vsts(running_ub[_PEAK, d + half * A.LANES], peak[half])
        S.vsts(running_ub[_TOTAL, d + half * A.LANES], total[half])
        S.vsts(running_ub[_WEIGHTED, d + half * A.LANES], weighted[half])


@T.macro
def _restart(running_ub: A.Buffer, length: A.Expr) -> None:
    """Peaks start at the lowest finite number and not at -inf, from which a gate of -inf would differ by NaN."""
    lowest, zero = T.reinterpret(S.vdup(_LOWEST_BITS, "int32"), "float32x64"), S.vdup(0.0, "float32")
    for d in A.steps(length):
        _set_running(running_ub, d, (lowest, lowest), (zero, zero), (zero, zero))
    S.mem_bar("VST_VLD")


@T.macro
def _share(running_ub: A.Buffer, d: A.Expr) -> A.Pair:
    """Return the reciprocal of the total, which is at least the peak's own weight of 1 unless there is no token."""
    total, one = _running(running_ub, _TOTAL, d), S.vdup(1.0, "float32")
    even, odd = A.divide(one, S.vmax(total[0], one)), A.divide(one, S.vmax(total[1], one))
    return even, odd


@T.macro
def _is_token(members_ub: A.Buffer, i: A.Expr, bound: A.Expr) -> A.Expr:
    token = S.vld(members_ub[i], "BRC_B32")
    return S.vcmps(token, bound, S.vcmps(token, 0, op="ge"), op="lt")


@T.macro
def _add(
    values_ub: A.Buffer,
    gates_ub: A.Buffer,
    bias_ub: A.Buffer,
    members_ub: A.Buffer,
    running_ub: A.Buffer,
    bound: A.Expr,
    height: A.Expr,
    length: A.Expr,
) -> None:
    for d in A.steps(length):
        peak, total, weighted = [A.mutable(_running(running_ub, row, d)) for row in (_PEAK, _TOTAL, _WEIGHTED)]
        for i in T.serial(height):
            value, gate, shift = A.load(values_ub[i, d]), A.load(gates_ub[i, d]), A.load(bias_ub[i, d])
            is_token = _is_token(members_ub, i, bound)
            for half in A.HALVES:
                score = S.vadd(gate[half], shift[half])
                higher = S.vsel(S.vmax(peak[half], score), peak[half], is_token)
                older, weight = S.vexpdif(peak[half], higher), S.vexpdif(score, higher, is_token)
                total[half] = S.vadd(S.vmul(total[half], older), weight)
                weighted[half] = S.vadd(S.vmul(weighted[half], older), S.vmul(weight, value[half], is_token))
                peak[half] = higher
        _set_running(running_ub, d, peak, total, weighted)
    S.mem_bar("VST_VLD")


@T.macro
def _pull(
    values_ub: A.Buffer,
    gates_ub: A.Buffer,
    bias_ub: A.Buffer,
    members_ub: A.Buffer,
    running_ub: A.Buffer,
    grad_ub: A.Buffer,
    bound: A.Expr,
    height: A.Expr,
    length: A.Expr,
) -> None:
    """Replace the values, the gates and the bias by their gradients."""
    for d in A.steps(length):
        peak, share = _running(running_ub, _PEAK, d), _share(running_ub, d)
        mean, grad = A.product(_running(running_ub, _WEIGHTED, d), share), A.product(A.load(grad_ub[d]), share)
        for i in T.serial(height):
            value, gate, shift = A.load(values_ub[i, d]), A.load(gates_ub[i, d]), A.load(bias_ub[i, d])
            is_token, grad_value, grad_gate = _is_token(members_ub, i, bound), A.zeros(), A.zeros()
            for half in A.HALVES:
                grad_value[half] = S.vmul(grad[half], S.vexpdif(S.vadd(gate[half], shift[half]), peak[half]))
                grad_gate[half] = S.vmul(grad_value[half], S.vsub(value[half], mean[half]), is_token)
            A.store(values_ub[i, d], grad_value)
            A.store(gates_ub[i, d], grad_gate)
            A.store(bias_ub[i, d], grad_gate)
