"""Making the storage of `torch.frombuffer` as resizable as any other.

Only a storage over a foreign buffer tells Python when it is freed, which the result pool needs. PyTorch marks it as
fixed in size, and a refused `resize_` leaves a tensor that reads out of bounds. In C++ the cure is `set_allocator` and
`set_resizable`, which are inline and have no binding. So their two fields are set here, once they have been found in an
ordinary storage. Resizing then copies to PyTorch's own memory and frees the buffer, as it does for every tensor.
"""

import ctypes
import functools
from typing import NamedTuple

import torch

_WORD = ctypes.sizeof(ctypes.c_void_p)
_SEARCHED_BYTES = 11 * _WORD  # no more than `c10::StorageImpl` has


class _Fields(NamedTuple):
    resizable_offset: int
    allocator_offset: int
    allocator: int


def can_make_resizable() -> bool:
    """Tell whether this PyTorch lays out a storage in a way that is understood here."""
    return _fields() is not None


def make_resizable(tensor: torch.Tensor) -> None:
    """Let PyTorch resize the storage of a tensor that has just come from `torch.frombuffer`."""
    if fields := _fields():
        # `untyped_storage()` would leave an object that shares the storage, and autograd adds in place only into a
        # gradient that is its storage's sole owner.
        address = vars(torch._C)["_storage_address"](tensor)
        ctypes.c_void_p.from_address(address + fields.allocator_offset).value = fields.allocator
        ctypes.c_bool.from_address(address + fields.resizable_offset).value = True


@functools.cache
def _fields() -> _Fields | None:
    get_allocator = getattr(ctypes.CDLL(torch._C.__file__), "_ZN3c1015GetCPUAllocatorEv", None)  # c10::GetCPUAllocator
    if get_allocator is None:
        return None
    get_allocator.restype = ctypes.c_void_p
    allocator = get_allocator()

    tensor = torch.empty(1, dtype=torch.uint8, device="cpu")
    storage = tensor.untyped_storage()
    before = ctypes.string_at(storage._cdata, _SEARCHED_BYTES)
    tensor.numpy()  # it clears the flag
    after = ctypes.string_at(storage._cdata, _SEARCHED_BYTES)

    flags = [offset for offset, change in enumerate(zip(before, after, strict=True)) if change == (1, 0)]
    pointers = [index * _WORD for index, word in enumerate(memoryview(before).cast("P")) if word == allocator]
    is_understood = len(flags) == len(pointers) == 1 and not storage.resizable()
    return _Fields(flags[0], pointers[0], allocator) if is_understood else None
