"""The types that a contract's parameters may have, and where its tensors are among its arguments."""

import numbers
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CPU = torch.device("cpu")


def _is_int(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def _is_real(value: object) -> bool:
    return isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool)


def _is_int_list(value: object) -> bool:
    return isinstance(value, (tuple, list)) and all([type(item) is int or _is_int(item) for item in value])


def _is_tensor_list(value: object) -> bool:
    return isinstance(value, list) and all([isinstance(item, Tensor) for item in value])


class Rule(NamedTuple):
    """What a parameter accepts. The dispatcher would convert between bool, int and float without a word."""

    description: str
    usual: type | None
    """A type that is accepted without a call of `accepts`."""
    accepts: Callable[[object], bool]


RULES: dict[object, Rule] = {
    Tensor: Rule("a tensor", Tensor, lambda value: isinstance(value, Tensor)),
    Tensor | None: Rule("a tensor or None", NoneType, lambda value: isinstance(value, Tensor)),
    list[Tensor]: Rule("a list of tensors", None, _is_tensor_list),
    bool: Rule("a bool", bool, lambda value: isinstance(value, bool)),
    int: Rule("an int", int, _is_int),
    int | None: Rule("an int or None", NoneType, _is_int),
    float: Rule("a real number", float, _is_real),
    float | None: Rule("a real number or None", NoneType, _is_real),
    str: Rule("a string", str, lambda value: isinstance(value, str)),
    tuple[int, int]: Rule("a pair of ints", None, _is_int_list),
    tuple[int, int] | None: Rule("a pair of ints or None", NoneType, _is_int_list),
    torch.dtype: Rule("a torch.dtype", None, lambda value: isinstance(value, torch.dtype)),
}

TENSORS = (Tensor, Tensor | None, list[Tensor])

PAIRS: dict[object, object] = {tuple[int, int]: Sequence[int], tuple[int, int] | None: Sequence[int] | None}
"""With the types that stand for them in a schema, which has no tuples."""


def listed(positions: dict[str, int], arguments: Sequence[Any]) -> list[Tensor]:
    """Return the tensors at these positions, those in lists too."""
    tensors = []
    for position in positions.values():
        value = arguments[position]
        if type(value) is list:
            tensors += value
        elif value is not None:
            tensors.append(value)
    return tensors


def named(positions: dict[str, int], arguments: Sequence[Any]) -> dict[str, Tensor]:
    """Return the same under their names, which only a message needs."""
    tensors = {}
    for name, position in positions.items():
        value = arguments[position]
        if type(value) is list:
            tensors.update({f"{name}[{index}]": tensor for index, tensor in enumerate(value)})
        elif value is not None:
            tensors[name] = value
    return tensors


def common_device(positions: dict[str, int], arguments: Sequence[Any]) -> torch.device:
    """Return the device of these tensors, and require that it is one."""
    tensors = listed(positions, arguments)
    if all([tensor.is_cpu for tensor in tensors]):  # which is quicker to tell
        return _CPU
    devices = [tensor.device for tensor in tensors]
    for index, device in enumerate(devices):
        if device != devices[0]:
            names = list(named(positions, arguments))
            raise ValueError(f"{names[index]} must be on the device of {names[0]}, {devices[0]}, got {device}")
    return devices[0]
