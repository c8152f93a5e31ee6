"""Checks of the indices that a kernel follows. Only the CPU reads them; an accelerator's kernel guards itself."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.runtime.call import Call

_MOST_LISTED = 64  # up to here, a list is quicker to search than a reduction is to start


def require_values(call: Call, check: Callable[..., None], *arguments: Tensor) -> None:
    """Have `check` read some of the operator's arguments. A contract does so before its first launch."""
    if call.is_real and call.backend == "cpu":
        cpu.check_values(check, *arguments)


def require_report(call: Call, check: Callable[[Tensor], None], result: Tensor) -> None:
    """Have `check` read a new tensor that kernels have filled. A contract does so after its last launch."""
    if call.is_real and call.backend == "cpu":
        cpu.check_report(check, result)


def require_between(call: Call, name: str, indices: Tensor, least: int, most: int) -> None:
    """Require that every entry of an argument, a vector or a matrix, is from `least` to `most`."""
    require_values(call, partial(_require_between, name, least, most), indices)


def outlier(indices: Tensor, least: int, most: int) -> int | None:
    """Return an entry of a vector or a matrix that is not from `least` to `most`, if there is one."""
    if (count := indices.numel()) > _MOST_LISTED:
        low, high = map(int, torch.aminmax(indices))
    elif count:
        rows = indices.tolist() if indices.ndim == 2 else [indices.tolist()]
        low, high = min(map(min, rows)), max(map(max, rows))
    else:
        return None
    return low if low < least else high if high > most else None


def _require_between(name: str, least: int, most: int, indices: Tensor) -> None:
    if (found := outlier(indices, least, most)) is not None:
        raise ValueError(f"{name} must have entries from {least} to {most}, got {found}")
