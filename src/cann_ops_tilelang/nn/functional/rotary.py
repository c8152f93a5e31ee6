"""The rotary position embedding."""

import math

from torch import Tensor

from cann_ops_tilelang.attention import rope as rotary
from cann_ops_tilelang.nn.functional.common import needs_gradient, shape_of
from cann_ops_tilelang.runtime import check


def rope(
    x: Tensor, cos_sin_cache: Tensor, positions: Tensor | None = None, *, interleaved: bool = False, offset: int = 0
) -> Tensor:
    """Return `x` with the first R columns of each head rotated. `rotary_embedding` has the formula.

    Args:
        x: `(..., length, heads, head_size)`, bf16 or fp32. The result is like it, and contiguous.
        cos_sin_cache: `(rows, R)` fp32: for each position R/2 cosines, then R/2 sines. It gets no gradient, and may not
            require one.
        positions: int32 or int64, which broadcast to `(..., length)`. Without it they count from 0.
        interleaved: Pair neighbouring columns, rather than the two halves.
        offset: Added to every position.
    """
    shape = shape_of("x", x, check.ACTIVATIONS)
    if len(shape) < 3:
        raise ValueError(f"x must have shape (..., length, heads, head_size), got {tuple(shape)}")
    shape_of("cos_sin_cache", cos_sin_cache, check.FP32)
    if needs_gradient(cos_sin_cache):
        raise NotImplementedError("rope has no derivative in cos_sin_cache; pass cos_sin_cache.detach()")
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved must be a bool, got {type(interleaved).__name__}")
    tokens = math.prod(shape[:-3]), shape[-3]
    if positions is None:
        cos_sin_cache, offset = rotary.rows_in_use(x, cos_sin_cache, offset)
    else:
        given = shape_of("positions", positions, check.INDICES)
        sizes = zip(given[::-1], shape[-3::-1], strict=False)
        if len(given) > len(shape) - 2 or any([size != 1 and size != wanted for size, wanted in sizes]):
            raise ValueError(f"positions must broadcast to shape {tuple(shape[:-2])}, got {tuple(given)}")
        positions = positions if given == tokens else positions.expand(shape[:-2]).reshape(tokens)
    flat = x if len(shape) == 4 else x.reshape(*tokens, *shape[-2:])
    rotated = rotary.rope(flat, cos_sin_cache, positions, offset, not interleaved, False)
    return rotated if len(shape) == 4 else rotated.view(shape)
