"""Checks of an argument's metadata or value. They run on real and on fake tensors alike."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

ACTIVATIONS = (torch.bfloat16, torch.float32)
FP32 = (torch.float32,)
INDICES = (torch.int32, torch.int64)


def dtype(name: str, value: Tensor, dtypes: Collection[torch.dtype]) -> None:
    """Require one of `dtypes`."""
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {_either(dtypes)}, got {value.dtype}")


def axes(name: str, value: Tensor, dtypes: Collection[torch.dtype], *meanings: str) -> torch.Size:
    """Require one of `dtypes` and an axis for each of `meanings`, and return the shape."""
    dtype(name, value, dtypes)
    shape = value.shape
    if len(shape) != len(meanings):
        raise ValueError(f"{name} must have shape ({', '.join(meanings)}), got {tuple(shape)}")
    return shape


def tensor(name: str, value: Tensor, dtypes: Collection[torch.dtype], shape: Sequence[int]) -> None:
    """Require one of `dtypes`, and `shape`."""
    dtype(name, value, dtypes)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")


def output(name: str, value: Tensor, dtypes: Collection[torch.dtype], shape: Sequence[int]) -> None:
    """Require of a buffer that is written one of `dtypes`, `shape` and contiguity."""
    tensor(name, value, dtypes, shape)
    if not value.is_contiguous():
        raise ValueError(f"{name} is written, so it must be contiguous, got strides {value.stride()}")


def not_empty(name: str, shape: Sequence[int], first_axis: int = 0) -> None:
    """Require that no axis from `first_axis` on has size zero."""
    for axis in range(first_axis, len(shape)):
        if shape[axis] == 0:
            raise ValueError(f"{name} must not be empty along axis {axis}, got shape {tuple(shape)}")


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    """Require one of `choices`."""
    if not any(value == choice for choice in choices):  # a symbolic value cannot be hashed
        raise ValueError(f"{name} must be {_either(choices)}, got {value!r}")


def count(name: str, value: int) -> None:
    """Require an int of one or more, within the 32 bits that every back end counts in."""
    if isinstance(value, (bool, float)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not 0 < value < 2**31:
        raise ValueError(f"{name} must be positive and below 2**31, got {value}")


def finite(name: str, value: float) -> None:
    """Require a value that is neither infinite nor NaN."""
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")


def positive(name: str, value: float) -> None:
    """Require a finite value above zero."""
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be finite and positive, got {value}")


def not_negative(name: str, value: float) -> None:
    """Require a finite value that is zero or more."""
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")


def _either(choices: Collection[Any]) -> str:
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last
