"""The scales under one tile of a quantized matrix: where they are in GM, and where a copy of them is in UB."""

from dataclasses import dataclass
from typing import Any

from cann_ops_tilelang.backends.ascend import BLOCK_BYTES
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.ascend.storage import Storage
from cann_ops_tilelang.codec.formats import E4M3_IN_FP32

Expr = Any
Buffer = Any
Register = Any
ROWS, COLUMNS = 0, 1


@dataclass(frozen=True)
class Window:
    """The words of scales under a tile of `tile` rows and columns, which starts at a multiple of that size.

    A copy keeps the tensor's layout. In it, the *offset* of a scale is the sum of one for its row of blocks and one
    for its column, each counted from the first block of the first word.
    """

    storage: Storage
    tile: tuple[int, int]

    @property
    def dtype(self) -> str:
        return "float32" if self.storage.is_fp32 else "uint8"

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of a buffer that holds the window."""
        outer, inner = self._as_stored(self._words(ROWS), self._words(COLUMNS))
        unit = BLOCK_BYTES // 4 if self.storage.is_fp32 else BLOCK_BYTES
        return outer, -(-inner // unit) * unit

    def declare(self, name: str) -> Buffer:
        """Declare the scale tensor that `storage.operands` returns."""
        return declare_rows(name, self.dtype)

    def whole(self, buffer: Buffer, access: str) -> Expr:
        """Return the base of a gather or scatter. TileLang would take it to reach no further than one register."""
        outer, inner = self.shape
        return T.access_ptr(buffer[0, 0], access, extent=outer * inner)

    def per_word(self, axis: int) -> int:
        """Return how many blocks along an axis share a word."""
        packed_axis = ROWS if self.storage.block[COLUMNS] == 1 else COLUMNS
        return self.storage.packing if axis == packed_axis else 1

    def region(self, first: tuple[Expr, Expr], last: tuple[Expr, Expr]) -> tuple[Expr, Expr, Expr, Expr]:
        """Return the top, left, height and width in the scale tensor of the words from block `first` to `last`."""
        starts = [first[axis] // self.per_word(axis) for axis in (ROWS, COLUMNS)]
        counts = [last[axis] // self.per_word(axis) - starts[axis] + 1 for axis in (ROWS, COLUMNS)]
        return (*self._as_stored(*starts), *self._as_stored(*counts))

    def offset(self, axis: int, block: Expr) -> Expr:
        """Return the offset of a row or column of blocks."""
        return block // self.per_word(axis) * self._step(axis) + block % self.per_word(axis)

    def offsets(self, axis: int, blocks: Register) -> Register:
        """Return `offset` for each uint32 lane."""
        per_word, step = self.per_word(axis), self._step(axis)
        if step == per_word:
            return blocks
        if per_word == 1:
            return S.vmuls(blocks, step)
        return S.vadd(S.vmuls(divide(blocks, per_word), step - per_word), blocks)

    def _words(self, axis: int) -> int:
        tile, word = self.tile[axis], self.storage.block[axis] * self.per_word(axis)
        return -(-tile // word) + (tile % word != 0 and word % tile != 0)

    def _step(self, axis: int) -> int:
        return self.storage.packing if (axis == ROWS) == self.storage.column_major else self.shape[1]

    def _as_stored(self, rows: Expr, columns: Expr) -> tuple[Expr, Expr]:
        outer, inner = (columns, rows) if self.storage.column_major else (rows, columns)
        return outer, inner * self.storage.packing


def declare_rows(name: str, dtype: str) -> Buffer:
    """Declare a matrix of any size whose rows may be spaced apart."""
    shape = T.dynamic(f"{name}_rows"), T.dynamic(f"{name}_columns")
    return T.StridedTensor(shape, (T.dynamic(f"{name}_pitch", "int64"), 1), dtype)


@T.macro
def scatter_scales(window: Window, sf_ub: Buffer, scales: Register, offsets: Register, mask: Register) -> None:
    """Store the bits of fp32 scales, or their bytes, at offsets in the copy of a window."""
    if window.storage.is_fp32:
        S.vscatter(T.reinterpret(scales, "float32x64"), window.whole(sf_ub, "w"), offsets, mask)
    else:
        # Bytes are scattered from 16-bit lanes, and the mask selects only the lower of two.
        entries = T.reinterpret(to_e4m3(scales) if window.storage.is_e4m3 else S.vshrs(scales, 23), "uint8x256")
        S.vscatter(entries, window.whole(sf_ub, "w"), T.reinterpret(offsets, "uint16x128"), mask)


def to_e4m3(scales: Register) -> Register:
    """Return the codes of positive e4m3 numbers or NaN, from their fp32 bits. Both are in int32 lanes."""
    shifted = S.vmuls(T.reinterpret(scales, "float32x64"), E4M3_IN_FP32)
    return S.vmins(S.vshrs(T.reinterpret(shifted, "int32x64"), 20), 0x7F)


def from_e4m3(codes: Register) -> Register:
    """Return the fp32 values of the first byte of each 32-bit lane."""
    return S.vcvt(T.reinterpret(codes, "float8_e4m3fnx256"), "float32", part=0)


def tensor_scale_parameter(storage: Storage) -> Buffer:
    """Append the tensor's scale to the kernel that is being traced, if the storage has one. Else return `None`."""
    return builder.arg("tensor_scale", T.Tensor((1,), "float32")) if storage.has_tensor_scale else None


def hold_tensor_scale(tensor_scale: Buffer) -> Buffer:
    """Copy that parameter into UB, before the loop over tiles. For `None` it returns `None`, which no macro can."""
    return None if tensor_scale is None else _copy_scalar(tensor_scale)


@T.macro
def _copy_scalar(tensor_scale: Buffer) -> Buffer:
    tensor_scale_ub = T.alloc_shared((BLOCK_BYTES // 4,), "float32")
    T.copy(tensor_scale, tensor_scale_ub[:1])
    return tensor_scale_ub


def divide(lanes: Register, divisor: int) -> Register:
    """Divide uint32 lanes by a constant, rounding down."""
    if divisor & (divisor - 1):
        return S.vdiv(lanes, S.vdup(divisor, "uint32"))
    return S.vshrs(lanes, divisor.bit_length() - 1) if divisor > 1 else lanes


def lane_numbers() -> Register:
    """Return 0 to 63 as uint32."""
    return T.reinterpret(S.vci(0, "int32"), "uint32x64")
