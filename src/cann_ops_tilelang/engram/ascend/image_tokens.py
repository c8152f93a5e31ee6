"""What the gate's kernels do for an image token. A kernel that is built without a mask has none of it."""

from cann_ops_tilelang.backends.ascend import VECTOR_BYTES
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T


def is_text(image_token_mask: A.Buffer, token: A.Expr) -> A.Expr:
    """Return 1 or 0. As a factor of a copy's length, it skips the copy without a branch in the pipeline."""
    return A.computed_once(T.Select(T.cast(image_token_mask[token], "int32") == 0, 1, 0))


@T.macro
def pass_on(target: T.Ref, source_ub: A.Buffer | None, length: A.Expr) -> None:
    """Copy the bits of a row, or without one write zeros, inside `T.SimdVF`."""
    for d in T.serial(0, length, VECTOR_BYTES * 8 // target.dtype.bits):
        value = S.vdup(0.0, target.dtype) if source_ub is None else S.vld(source_ub[d])
        S.vsts(target.buffer[(*target.indices[:-1], d)], value, dist=f"NORM_B{target.dtype.bits}")
