"""What the kernels from the projection's sums to the mixes share. A task has as many tokens as a vector has lanes."""

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.backends.cpu.functions import sigmoid
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.mhc.logits import logit_count


def count_groups(tokens: int) -> int:
    """Return the number of tasks."""
    return -(-tokens // isa.current().lanes)


@T.macro
def tokens_of(task: V.Expr, size: V.Expr, tokens: V.Expr) -> tuple[V.Expr, V.Expr]:
    """Return a task's first token, and how many it has."""
    first = V.keep(task * size)
    return first, V.keep(T.min(tokens - first, size))


def reciprocal_rms(sqrsum: V.Expr, group_size: V.Expr, eps: V.Expr) -> V.Expr:
    """Return the factor of an RMSNorm."""
    return 1.0 / V.libm("sqrtf", sqrsum / T.cast(group_size, "float32") + eps)


@T.macro
def write_gates(
    target: V.Buffer, first: V.Expr, z: V.Buffer, count: V.Expr, column: int, factor: V.Expr, offset: V.Expr
) -> None:
    """Write `sigmoid * factor + offset` of one segment of `z`. Its rows are packed first, to fill the vectors."""
    streams = int(target.shape[1])
    packed = T.alloc_local((V.lanes() * streams,), "float32")
    for token, m in T.grid(count, streams):
        packed[token * streams + m] = z[token, column + m]
    for i, length in V.vectors(count * streams):
        V.store(target[first, i], V.fma(sigmoid(V.load(packed[i], length))[0], factor, offset), length)


@T.macro
def scales_of(mhc_scale: V.Buffer, streams: int) -> V.Buffer:
    """Lay out the scale of each logit."""
    scales = T.alloc_local((logit_count(streams),), "float32")
    for j in T.serial(logit_count(streams)):
        scales[j] = mhc_scale[T.min(V.div(j, streams), 2)]
    return scales
