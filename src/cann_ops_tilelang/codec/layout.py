"""The shapes, dtypes and strides of quantized pairs: checking those that come in, allocating those that go out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.backends.cpu.replay import unwatched
from cann_ops_tilelang.codec.formats import E2M1, E4M3, Format
from cann_ops_tilelang.codec.quantized import Quantized, QuantTensor, Target
from cann_ops_tilelang.runtime import Call, check

VALUE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALE_DTYPES = (torch.float32, torch.float8_e4m3fn, torch.int16, torch.int32)

_FORMATS = {"e4m3": E4M3, "e2m1": E2M1}
_DATA_FORMATS = {torch.float8_e4m3fn: E4M3, torch.int8: E2M1}


class ScaleLayout(NamedTuple):
    """How a back end lays out the scales that it makes."""

    word: torch.dtype
    """The type in which scale bytes are packed."""
    rows: int
    """The stride of column-major scales is a multiple of this, if they have four bytes each."""

    def stored_rows(self, rows: int, dtype: torch.dtype) -> int:
        """Return the stride of column-major scales with this many rows."""
        if self.rows == 1:
            return rows
        multiple = self.rows * (4 if dtype == torch.float8_e4m3fn else 1)
        return (rows + multiple - 1) // multiple * multiple


def scale_layout(backend: str | None) -> ScaleLayout:
    """CUDA's packs four scales to a word, as DeepGEMM takes them on SM100 for blocks of one row."""
    return ScaleLayout(torch.int32, 4) if backend == "cuda" else ScaleLayout(torch.int16, 1)


def element_format(fmt: str) -> Format:
    """Return the format of a block, token or channel cast."""
    check.one_of("fmt", fmt, _FORMATS)
    return _FORMATS[fmt]


def split_pair(x: QuantTensor, name: str = "x") -> QuantTensor:
    """Require that `x` is a pair. Its two tensors are checked as `data` and `sf`."""
    if not isinstance(x, (tuple, list)) or len(x) != 2:
        raise TypeError(f"{name} must be a quantized pair (data, sf), got {type(x).__name__}")
    return x[0], x[1]


def block_size(name: str, block: Sequence[int]) -> tuple[int, int]:
    """Require two positive sizes."""
    if len(block) != 2 or block[0] < 1 or block[1] < 1:
        raise ValueError(f"{name} must be two positive sizes (rows, columns), got {tuple(block)}")
    return block[0], block[1]


def group_size(name: str, size: int) -> int:
    """Require a positive size."""
    if size < 1:
        raise ValueError(f"{name} must be positive, got {size}")
    return size


def values(x: Tensor) -> tuple[int, int]:
    """Require a matrix that is not quantized, and return its shape."""
    rows, columns = check.axes("x", x, VALUE_DTYPES, "tokens", "hidden")
    return rows, columns


def pair(data: Tensor, sf: Tensor, block: tuple[int, int]) -> Quantized:
    """Require a quantized pair with these blocks. Its dtypes give its format, and whether the scales are packed."""
    rows, width = check.axes("data", data, _DATA_FORMATS, "tokens", "hidden")
    element = _DATA_FORMATS[data.dtype]
    given_scales(sf, (rows, width * element.per_byte), block)
    return Quantized(data, sf, element, block, rows)


def given_scales(sf: Tensor, shape: tuple[int, int], block: tuple[int, int]) -> None:
    """Require scales, in any layout, for these blocks of a matrix of `shape`."""
    check.dtype("sf", sf, SCALE_DTYPES)
    expected = scale_shape(shape, block, sf.dtype)
    if sf.shape != expected:
        raise ValueError(
            f"sf must have shape {expected}, as {sf.dtype} scales for {block[0]}x{block[1]} blocks of a "
            f"{shape[0]}x{shape[1]} matrix, got {tuple(sf.shape)}"
        )


def scale_shape(shape: tuple[int, int], block: tuple[int, int], dtype: torch.dtype) -> tuple[int, int]:
    """Return the shape of a scale tensor. Packed bytes run along a row, but down a column if blocks are one wide."""
    packing = 1 if dtype == torch.float32 else dtype.itemsize
    rows, columns = (block[0] * packing, 1) if block[1] == 1 else (block[0], block[1] * packing)
    return (shape[0] + rows - 1) // rows, (shape[1] + columns - 1) // columns


def scale_dtype(call: Call, round_sf: bool, use_packed_ue8m0: bool, use_e4m3_sf: bool = False) -> torch.dtype:
    """Return the dtype of the scales that these flags ask for."""
    if use_packed_ue8m0 and not round_sf:
        raise ValueError("use_packed_ue8m0=True stores only exponents, so it needs round_sf=True")
    if use_e4m3_sf:
        return torch.float8_e4m3fn
    return scale_layout(call.backend).word if use_packed_ue8m0 else torch.float32


def data_layout(shape: tuple[int, int], element: Format) -> tuple[tuple[int, int], torch.dtype]:
    """Return the shape and dtype of the codes of a matrix."""
    if element.per_byte == 2 and shape[1] % 2:
        raise ValueError(f"x must have an even number of columns for fmt {element.name!r}, got {shape[1]}")
    return (shape[0], shape[1] // element.per_byte), element.float_dtype or torch.int8


def target(
    call: Call,
    shape: tuple[int, int],
    element: Format,
    block: tuple[int, int],
    data: Tensor | None,
    sf_dtype: torch.dtype,
    column_major: bool,
    out_sf: Tensor | None = None,
    name: str = "out_sf",
) -> tuple[Target, Tensor]:
    """Return the target of a cast that writes scales, and those: new ones, or the caller's argument `name`."""
    rows, columns = scale_shape(shape, block, sf_dtype)
    stored_rows = rows
    if out_sf is not None:
        if column_major:
            raise ValueError(f"{name} is written row by row, so use_tma_aligned_col_major_sf must be False")
        check.output(name, out_sf, (sf_dtype,), (rows, columns))
        sf = out_sf
    elif column_major:
        stored_rows = scale_layout(call.backend).stored_rows(rows, sf_dtype)
        sf = call.empty((columns, stored_rows), sf_dtype).T[:rows].detach()
    else:
        sf = call.empty((rows, columns), sf_dtype)
    return Target(shape, element, block, shape[0], data, sf, stored_rows), sf


def codes(call: Call, shape: tuple[int, int], element: Format, out: Tensor | None = None) -> Tensor:
    """Return a tensor for the codes of a matrix: a new one, or the caller's."""
    data_shape, dtype = data_layout(shape, element)
    if out is None:
        return call.empty(data_shape, dtype)
    check.output("out", out, (dtype,), data_shape)
    return out


def as_words(call: Call, scale_bytes: Tensor, word: torch.dtype) -> Tensor:
    """Return an input's bytes, whose last axis holds whole words, as those. It is a view where one is possible."""
    shape = (*scale_bytes.shape[:-1], scale_bytes.shape[-1] // word.itemsize)
    if not (call.is_real and scale_bytes.numel()):
        return call.empty(shape, word)
    flat = scale_bytes.contiguous().view(-1)
    with unwatched():  # a CPU kernel reads words at any address, so a repeated call need not ask
        is_aligned = flat.storage_offset() % word.itemsize == 0
    return (flat if is_aligned else flat.clone()).view(word).view(shape)
