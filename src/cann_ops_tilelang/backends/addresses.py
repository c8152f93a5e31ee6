"""Lists of tensors that reach an accelerator's kernel as addresses among its scalar arguments.

A captured graph keeps those by value. A table copied from the host would be read again at each replay, from memory that
may have been freed and reused since.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cann_ops_tilelang.backends.deferred import Deferred, builder

T = Deferred("tilelang.language")


def parameters(lists: int, length: int) -> list[list[Any]]:
    """Append a parameter for each place of each list to the kernel that is being traced."""
    return [[builder.arg(f"address_{number}_{place}", T.int64()) for place in range(length)] for number in range(lists)]


def of(tensors: Sequence[Tensor], length: int) -> list[int]:
    """Return the arguments for one such list."""
    return [each.data_ptr() for each in tensors] + [0] * (length - len(tensors))


def chosen(values: Sequence[Any], place: Any) -> Any:
    """Return the entry at a place of a list, which need not be known before the kernel runs."""

    def choose(otherwise: Any, index: int) -> Any:
        return T.Select(place == index, values[index], otherwise)

    # Without the variable, TileLang inlines a pointer into the copies, which it then cannot lower.
    return T.alloc_var("int64", functools.reduce(choose, range(1, len(values)), values[0]))[0]


def tensor(addresses: Sequence[Any], place: Any, shape: Sequence[Any], element: str) -> Any:
    """Return the tensor at a place of a list."""
    return T.make_tensor(chosen(addresses, place), shape, element)
