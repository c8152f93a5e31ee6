"""Running a user's own TileLang kernel in a simulator."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from cann_ops_tilelang.backends.simulation import SIMULATED
from cann_ops_tilelang.runtime import check


def simulate_kernel(prim_func: Any, backend: str, out_idx: int | Sequence[int] | None = None) -> Callable[..., Any]:
    """Return a callable that runs `prim_func` on CPU tensors in the simulator of `backend`, `"ascend"` or `"cuda"`.

    As with `tilelang.compile`, the parameters that `out_idx` lists are allocated and returned instead of passed.
    Inside a `simulate` block, each run adds to the record's `launches`.
    """
    check.one_of("backend", backend, SIMULATED)
    return importlib.import_module(f"cann_ops_tilelang.backends.{backend}").simulate_kernel(prim_func, out_idx)
