"""Local arrays whose size grows with the streams or the logits."""

import math

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T

_MOST_UNROLLED = 256


@T.macro
def clear(array: V.Buffer) -> None:
    """Zero an array of one or two axes. `T.clear` is always unrolled: fast for a short array, but slow to build."""
    if math.prod(map(int, array.shape)) <= _MOST_UNROLLED:
        T.clear(array)
    elif len(array.shape) == 1:
        for i in T.serial(array.shape[0]):
            array[i] = 0.0
    else:
        for i, j in T.grid(*array.shape):
            array[i, j] = 0.0
