"""Finds the tensors behind the addresses that a user's kernel gets as integers, so that their bounds can be checked."""

import gc
from collections.abc import Sequence
from typing import Any

import torch

from cann_ops_tilelang.backends.simulator import signature, tir

_ADDRESS_DTYPES = torch.int64, torch.uint64


def makes_pointers(prim_func: Any) -> bool:
    """Tell whether a function turns an integer into a pointer, as `T.make_tensor` does with an entry of a table."""
    calls = tir.nodes(prim_func.body, "Call")
    return any(call.dtype == "handle" and tir.operation(call) == "tirx.reinterpret" for call in calls)


def pointed_to(arguments: Sequence[Any]) -> list[torch.Tensor]:
    """Return the bytes of each live allocation that an integer points into, alone or in a tensor of 64-bit ones."""
    tables = [each for each in arguments if isinstance(each, torch.Tensor) and each.dtype in _ADDRESS_DTYPES]
    addresses = {each for each in arguments if isinstance(each, int)}
    addresses = addresses.union(*(table.flatten().tolist() for table in tables))
    # PyTorch keeps no list of its allocations, but the garbage collector has one of the tensors.
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = (each.untyped_storage() for each in tensors if each.is_cpu and torch._C._has_storage(each))
    spans = {range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()): storage for storage in storages}
    found = (storage for span, storage in spans.items() if any(address in span for address in addresses))
    return [torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage) for storage in found]


def as_tensors(parameters: Sequence[signature.Parameter], arguments: Sequence[Any]) -> list[Any]:
    """Replace each address that is given for a tensor or a pointer. Any other integer is left to `signature.bind`."""
    values = {parameter.name: argument for parameter, argument in zip(parameters, arguments, strict=False)}
    replaced = list(arguments)
    for position, (parameter, address) in enumerate(zip(parameters, arguments, strict=False)):
        is_pointer = parameter.shape is not None or parameter.dtype == "handle"
        if is_pointer and isinstance(address, int) and (found := pointed_to([address])):
            memory = found[0][address - found[0].data_ptr() :]
            replaced[position] = memory if parameter.shape is None else _viewed(memory, parameter, values)
    return replaced


def _viewed(memory: torch.Tensor, parameter: signature.Parameter, values: dict[str, Any]) -> torch.Tensor:
    shape, strides = (
        [signature.evaluate(each, values) for each in sizes or ()] for sizes in (parameter.shape, parameter.strides)
    )
    dtype = parameter.torch_dtypes[0]
    strides = strides or list(torch.empty(shape, device="meta").stride())
    try:
        return memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype).as_strided(shape, strides)
    except RuntimeError:
        raise ValueError(
            f"the address for {parameter.name} must be that of a {dtype} tensor of shape {tuple(shape)}, but it is "
            f"misaligned or has only {len(memory)} bytes behind it"
        ) from None
