"""Lists of tensors that reach an accelerator's kernel as addresses among its scalar arguments.

A captured graph keeps those by value. A table copied from the host would be read again at each replay, from memory that
may have been freed and reused since.
"""

import functools
from collections.abc import Sequence
from typing import Any

from cann_ops_tilelang.backends.deferred import Deferred, builder

T = Deferred("tilelang.language")


def parameters(lists: int, length: int) -> list[list[Any]]:
    """Append a parameter for each place of each list to the kernel that is being traced."""
    return [[builder.arg(f"address_{number}_{place}", T.int64()) for place in range(length)] for number in range(lists)]


def tensor(addresses: Sequence[Any], place: Any, shape: Sequence[Any], element: str) -> Any:
    """Return the tensor at a place of a list, which need not be known before the kernel runs."""

    def choose(otherwise: Any, index: int) -> Any:
        return T.Select(place == index, addresses[index], otherwise)

    # Without the variable, TileLang inlines the pointer into the copies, which it then cannot lower.
    address = T.alloc_var("int64", functools.reduce(choose, range(1, len(addresses)), addresses[0]))
    return T.make_tensor(address[0], shape, element)
