"""The kernels of `simt`, for CUDA."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.moe.arguments import Mapping, Routed, Routing, Rule
from cann_ops_tilelang.moe.simt import mapping as sorting
from cann_ops_tilelang.moe.simt import moe_topk_gate, moe_topk_gate_backward, normalize_weight
from cann_ops_tilelang.moe.simt.threads import Run, Threads
from cann_ops_tilelang.runtime import Call


class _Block(Threads):
    """A block has one task, and reads its tensors where they are."""

    count, pool = C.THREADS, 4096

    def plan(self, items: int, most: int, per_turn: int, cores: int) -> tuple[int, int, int]:
        tasks = -(-items // (tile := min(most, per_turn)))
        return tile, tasks, tasks

    def blocks(self, count: C.Expr) -> Any:
        return T.Kernel(count, threads=self.count)

    def tasks(self, count: C.Expr, blocks: C.Expr, block: C.Expr) -> Any:
        return T.serial(block, block + 1)

    def running(self) -> Any:
        return nullcontext()

    def number(self) -> C.Expr:
        return C.thread()

    def largest(self, value: C.Expr) -> C.Expr:
        return C.warp_max(C.keep(value))  # to nvcc, the smallest int32 in an expression is a long

    def total(self, value: C.Expr) -> C.Expr:
        for distance in (16, 8, 4, 2, 1):
            value = C.keep(value)
            value += T.shfl_xor(value, distance)
        return C.keep(value)

    def staging(self, size: int, versions: int = 1) -> C.Buffer:
        return None

    def fetch(self, staging: C.Buffer, source: Run, count: C.Expr) -> Run:
        return source


_THREADS = _Block()


def assign_rows(call: Call, *, topk_idx: Tensor, experts: int, alignment: int, mapping: Mapping) -> None:
    sorting.launch(call, sort_slots(), topk_idx, experts, alignment, mapping)


def route(call: Call, *, routing: Routing, rule: Rule, topk_idx: Tensor, topk_weights: Tensor | None) -> None:
    moe_topk_gate.launch(call, _THREADS, route_tokens(), routing, rule, topk_idx, topk_weights)


def differentiate(
    call: Call, *, routed: Routed, routed_scaling_factor: float, scoring: int, grad_logits: Tensor
) -> None:
    moe_topk_gate_backward.launch(call, _THREADS, route_backward(), routed, routed_scaling_factor, scoring, grad_logits)


def normalize(call: Call, *, topk_weights: Tensor, denominator: Tensor, normalized_weights: Tensor) -> None:
    normalize_weight.launch(call, _THREADS, divide_by_sums(), topk_weights, denominator, normalized_weights)


@cuda.kernel
def sort_slots() -> C.PrimFunc:
    return sorting.sort_slots(_THREADS)


@cuda.kernel
def route_tokens() -> C.PrimFunc:
    return moe_topk_gate.route_tokens(_THREADS)


@cuda.kernel
def route_backward() -> C.PrimFunc:
    return moe_topk_gate_backward.route_backward(_THREADS)


@cuda.kernel
def divide_by_sums() -> C.PrimFunc:
    return normalize_weight.divide_by_sums(_THREADS)
