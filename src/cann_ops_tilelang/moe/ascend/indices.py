"""The kernels of `simt`, for Ascend. Choosing and sorting have no good form in vector registers."""

from typing import Any

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.moe.arguments import Mapping, Routed, Routing, Rule
from cann_ops_tilelang.moe.scalars import keep
from cann_ops_tilelang.moe.simt import mapping as sorting
from cann_ops_tilelang.moe.simt import moe_topk_gate, moe_topk_gate_backward, normalize_weight
from cann_ops_tilelang.moe.simt.threads import Run, Threads
from cann_ops_tilelang.runtime import Call


class _Core(Threads):
    """A core takes its tasks in turn. The copy engine brings the next one's tile while the threads work."""

    count, pool = 512, 8192

    def plan(self, items: int, most: int, per_turn: int, cores: int) -> tuple[int, int, int]:
        waves = -(-items // (cores * most))
        tile = -(-items // (cores * waves))
        tasks = -(-items // tile)
        return tile, tasks, min(cores, tasks)

    def blocks(self, count: A.Expr) -> Any:
        # The kernels have their own guards and barriers, which the simulator checks.
        passes = "thread_storage_sync", "safe_memory_legalize", "loop_unswitching"
        T.annotate_pass_configs({f"tl.disable_{name}": True for name in passes})
        return T.Kernel(count)

    def tasks(self, count: A.Expr, blocks: A.Expr, block: A.Expr) -> Any:
        return T.Persistent([count], blocks, block, group_size=1, num_stages=2)

    def running(self) -> Any:
        return T.SimtVF(threads=self.count)

    def number(self) -> A.Expr:
        return T.get_thread_binding()

    def largest(self, value: A.Expr) -> A.Expr:
        return keep(T.warp_reduce_max(keep(value)))

    def total(self, value: A.Expr) -> A.Expr:
        return keep(T.warp_reduce_sum(value))

    def staging(self, size: int, versions: int = 1) -> A.Buffer:
        return _staging(size, versions)

    def fetch(self, staging: A.Buffer, source: Run, count: A.Expr) -> Run:
        _copy(staging, source, count)
        return Run(staging)


@T.macro
def _staging(size: int, versions: int) -> A.Buffer:
    staging = T.alloc_shared((size,), "float32")
    T.annotate_buffer_versions({staging: versions})
    return staging


@T.macro
def _copy(staging: A.Buffer, source: Run, count: A.Expr) -> None:
    T.copy(source.buffer[source.first : source.first + count], staging[:count])


_THREADS = _Core()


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


@ascend.kernel
def sort_slots() -> A.PrimFunc:
    return sorting.sort_slots(_THREADS)


@ascend.kernel
def route_tokens() -> A.PrimFunc:
    return moe_topk_gate.route_tokens(_THREADS)


@ascend.kernel
def route_backward() -> A.PrimFunc:
    return moe_topk_gate_backward.route_backward(_THREADS)


@ascend.kernel
def divide_by_sums() -> A.PrimFunc:
    return normalize_weight.divide_by_sums(_THREADS)
