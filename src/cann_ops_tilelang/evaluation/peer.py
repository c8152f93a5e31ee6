"""TileKernels 2.1 as a rival on a device. It is used if it is installed, and is no dependency."""

import importlib
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

from cann_ops_tilelang.evaluation.case import Operator

_PACKAGE = "tile_kernels"


def twin_of(operator: Operator) -> Callable[..., Any] | None:
    """Return TileKernels' version of a streaming operator, as a function of our keywords, if there is one."""
    if operator.tile_kernels is None or importlib.util.find_spec(_PACKAGE) is None:
        return None
    package, _, name = operator.tile_kernels.rpartition(".")
    function = getattr(importlib.import_module(f"{_PACKAGE}.{package or operator.family}"), name)
    if operator.family in ("quant", "normalization"):  # these have our keywords, and others between them
        return function
    ours = inspect.signature(operator.function)
    return lambda **arguments: function(*ours.bind(**arguments).args)
