"""Where in memory tensors lie."""

from collections.abc import Iterable

from torch import Tensor


def extent(tensor: Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def are_apart(addresses: Iterable[int], extents: Iterable[int]) -> bool:
    """Tell whether each stretch of memory ends before the next begins."""
    reach = 0
    for start, length in sorted(zip(addresses, extents, strict=False)):
        if start < reach:
            return False
        reach = start + length
    return True


def aligned_stretch(tensor: Tensor) -> tuple[Tensor, int]:
    """Return a flat view of the memory in which a tensor lies, from a multiple of 16 bytes, and its start there."""
    start = min(tensor.data_ptr() % 16 // tensor.itemsize, int(tensor.storage_offset()))
    length = start + extent(tensor) // tensor.itemsize
    return tensor.as_strided((length,), (1,), tensor.storage_offset() - start), start
