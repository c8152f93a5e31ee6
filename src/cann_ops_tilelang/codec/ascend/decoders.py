"""Reading a quantized pair tile by tile: codes and scales of any layout into UB, and from there into registers.

A launcher passes what `storage.operands` returns. The kernel declares its two tensors with `declare`, and then:

    reader = decoders.allocate(storage, (tile_rows, tile_columns))
    T.annotate_buffer_versions({**reader.versions(stages), ...})
    for index in T.Persistent(..., num_stages=stages):
        tile = decoders.locate(reader, index, rows, columns)  # or decoders.Tile(top, left, height, width)
        decoders.fetch(reader, data, sf, tile)
        with T.SimdVF():
            decoders.spread_scales(reader, tile)
            table = decoders.code_table(reader)
            for row, step in ...:
                scales = decoders.load_scales(reader, row // reader.run, step * decoders.STEP)
                even, odd = decoders.load_values(reader, table, row, step * decoders.STEP, scales)
                first, second = S.vintlv(even, odd)  # 64 consecutive columns each

Where a tile reaches past the matrix, the values are arbitrary and may be NaN.
"""

from dataclasses import dataclass

from cann_ops_tilelang.backends.ascend.dialect import computed_once
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.codec.ascend.storage import Storage
from cann_ops_tilelang.codec.ascend.windows import (
    COLUMNS,
    ROWS,
    Buffer,
    Expr,
    Register,
    Window,
    declare_rows,
    divide,
    from_e4m3,
    hold_tensor_scale,
    lane_numbers,
)
from cann_ops_tilelang.codec.formats import E1M2, E2M1, E4M3

STEP = 128
"""The columns that one load decodes."""
LANES = 64
EXPONENT = 0x7F800000

# A broadcasting load gives each of eight numbers an eighth of the register, which is this many columns of a step.
_BROADCAST_COLUMNS = STEP // 8
_NAN = 0x7FC00000
_TWO_TO_MINUS_127 = 0x00400000


@dataclass(frozen=True)
class Tile:
    """The part of a tile that is inside the matrix. `top` and `left` are multiples of the tile's full size."""

    top: Expr
    left: Expr
    height: Expr
    width: Expr
    rows_before: Expr = 0
    """In a stack of matrices, the rows of those before this one. `top` does not count them."""
    blocks_before: Expr = 0
    """Likewise their rows of blocks, with the padding."""


@dataclass(frozen=True)
class Reader:
    """The buffers of one tile.

    `codes_ub` and `words_ub` are copies of GM. `scales_ub` has the scales in one form for every layout: a row for
    each `run` rows of the tile, and in it a *slot* for each `span` columns.
    """

    window: Window
    span: int
    codes_ub: Buffer
    words_ub: Buffer
    scales_ub: Buffer
    tensor_scale_ub: Buffer = None

    @property
    def storage(self) -> Storage:
        return self.window.storage

    @property
    def run(self) -> int:
        """How many consecutive rows of a tile have the same scales."""
        return min(self.storage.block[ROWS], self.window.tile[ROWS])

    @property
    def slots(self) -> int:
        """The length of a row of `scales_ub`."""
        return _slots(self.window.tile[COLUMNS], self.span)

    def runs(self, tile: Tile) -> Expr:
        """Return how many runs of a tile reach into the matrix."""
        return T.ceildiv(tile.height, self.run)

    def versions(self, stages: int) -> dict[Buffer, int]:
        """Return the entries for `T.annotate_buffer_versions`. Only the vector unit touches `scales_ub`."""
        return {self.codes_ub: stages, self.words_ub: stages, self.scales_ub: 1}


def declare(storage: Storage, data: str = "data", sf: str = "sf") -> tuple[Buffer, Buffer]:
    """Return the annotations of the codes and the scales, given the names of these two parameters."""
    return declare_rows(data, "uint8"), Window(storage, (1, 1)).declare(sf)


@T.macro
def allocate(
    storage: Storage, tile: tuple[int, int], dtype: str = "float32", span: int = 0, tensor_scale: Buffer = None
) -> Reader:
    """Allocate the buffers for tiles of this size.

    Args:
        tile: Its rows divide a block's or are a multiple of them. Its columns are a multiple of `STEP`.
        dtype: That of `scales_ub`: `"float32"`, or `"bfloat16"` if the storage `is_exact_in_bf16`.
        span: A divisor of the block's width, for a kernel that reads `scales_ub` itself and not with `load_scales`.
        tensor_scale: From `windows.tensor_scale_parameter`.
    """
    window = Window(storage, tile)
    columns = span if span else 1 if storage.block[COLUMNS] % _BROADCAST_COLUMNS else _BROADCAST_COLUMNS
    slots = -(-tile[ROWS] // storage.block[ROWS]) * _slots(tile[COLUMNS], columns)
    codes_ub = T.alloc_shared((tile[ROWS], tile[COLUMNS] // storage.format.per_byte), "uint8")
    words_ub = T.alloc_shared(window.shape, window.dtype)
    scales_ub = T.alloc_shared((-(-slots // STEP) * STEP,), dtype)
    return Reader(window, columns, codes_ub, words_ub, scales_ub, hold_tensor_scale(tensor_scale))


@T.macro
def locate(reader: Reader, index: Expr, period: Expr, columns: Expr) -> Tile:
    """Return a tile by its number, in row-major order, in a stack of matrices of `period` rows."""
    tile_rows, tile_columns = reader.window.tile
    down, across = T.ceildiv(period, tile_rows), T.ceildiv(columns, tile_columns)
    band = computed_once(T.truncdiv(index, across))
    batch = computed_once(T.truncdiv(band, down))
    top = computed_once((band - batch * down) * tile_rows)
    left = computed_once(T.truncmod(index, across) * tile_columns)
    per_word = reader.window.per_word(ROWS)
    padded_blocks = ((period - 1) // reader.storage.block[ROWS] // per_word + 1) * per_word
    # The minima stay formulas: from their bounds TileLang knows that addresses in UB fit 32 bits.
    return Tile(
        top,
        left,
        T.min(tile_rows, period - top),
        T.min(tile_columns, columns - left),
        batch * period,
        batch * padded_blocks,
    )


@T.macro
def fetch(reader: Reader, data: Buffer, sf: Buffer, tile: Tile) -> None:
    """Copy a tile's codes and scales into UB."""
    per_byte = reader.storage.format.per_byte
    row, start, count = tile.rows_before + tile.top, tile.left // per_byte, tile.width // per_byte
    T.copy(data[row : row + tile.height, start : start + count], reader.codes_ub[: tile.height, :count])
    top, left, height, width = scale_region(reader.window, tile)
    T.copy(sf[top : top + height, left : left + width], reader.words_ub[:height, :width])


def scale_region(window: Window, tile: Tile) -> tuple[Expr, Expr, Expr, Expr]:
    """Return the top, left, height and width of a tile's words in the scale tensor."""
    rows, columns = window.storage.block
    first = tile.blocks_before + tile.top // rows, tile.left // columns
    last = tile.blocks_before + (tile.top + tile.height - 1) // rows, (tile.left + tile.width - 1) // columns
    return window.region(first, last)


@T.macro
def spread_scales(reader: Reader, tile: Tile) -> None:
    """Fill `scales_ub` from the fetched words. A slot past the matrix repeats the nearest one inside it."""
    window, slots = reader.window, reader.slots
    block_rows, block_columns = reader.storage.block
    first_row = tile.top // block_rows % window.per_word(ROWS)
    first_column = tile.left // block_columns % window.per_word(COLUMNS) * block_columns + tile.left % block_columns
    lanes = lane_numbers()
    if slots < LANES:
        # Several rows share a register. Their words are not packed down the rows, so their offsets are evenly spaced.
        across = _column_offsets(reader, S.vand(lanes, S.vdup(slots - 1, "uint32")), first_column, tile.width)
        first = S.vadd(across, window.offsets(ROWS, divide(lanes, slots)))
        last = S.vadds(across, T.uint32(window.offset(ROWS, reader.runs(tile) - 1)))
        for k in T.serial(T.ceildiv(reader.runs(tile), LANES // slots)):
            wanted = S.vadds(first, T.uint32(window.offset(ROWS, k * (LANES // slots))))
            _spread_register(reader, S.vmin(wanted, last), k * LANES)
    else:
        for k in T.serial(slots // LANES):
            across = _column_offsets(reader, S.vadds(lanes, T.uint32(k * LANES)), first_column, tile.width)
            for i in T.serial(reader.runs(tile)):
                offsets = S.vadds(across, T.uint32(window.offset(ROWS, first_row + i)))
                _spread_register(reader, offsets, i * slots + k * LANES)
    S.mem_bar("VST_VLD")


@T.macro
def code_table(reader: Reader) -> Register:
    """Return the `table` of `load_values`, which is `None` for the formats that the hardware converts."""
    if reader.storage.format == E1M2:
        codes = S.vci(0, "int32")
        magnitudes = S.vmuls(S.vcvt(S.vand(codes, S.vdup(7, "int32")), "float32"), 2.0**-E1M2.mantissa)
        signs = S.vshls(S.vshrs(codes, 3), 31)
        table = T.reinterpret(S.vor(T.reinterpret(magnitudes, "int32x64"), signs), "float32x64")
    else:
        table = None
    return table


@T.macro
def load_scales(reader: Reader, run: Expr, column: Expr) -> tuple[Register, Register]:
    """Return the fp32 scales of the even and the odd columns of the step at `column`, in the `run`-th run of rows."""
    slot = run * reader.slots + column // reader.span
    if reader.span == 1:
        even, odd = S.vld2(reader.scales_ub[slot], "DINTLV_B32")
        scales = even, odd
    else:
        both = S.vld(reader.scales_ub[slot], "E2B_B32")
        scales = both, both
    return scales


@T.macro
def load_values(
    reader: Reader, table: Register, row: Expr, column: Expr, scales: tuple[Register, Register]
) -> tuple[Register, Register]:
    """Return the fp32 values of the even and the odd columns of the step at `column`."""
    element = reader.storage.format
    if element == E2M1:
        halves = load_e2m1(reader, row, column)
        even, odd = S.vcvt(halves, "float32", part=0), S.vcvt(halves, "float32", part=1)
    elif element == E1M2:
        pairs = T.reinterpret(S.vld(reader.codes_ub[row, column // 2], "UNPK4_B8"), "uint32x64")
        even, odd = S.vselr(table, S.vand(pairs, S.vdup(15, "uint32"))), S.vselr(table, S.vshrs(pairs, 4))
    else:
        # The load leaves a zero after each code, so the codes are the first and third bytes of each lane.
        dtype = "float8_e4m3fnx256" if element == E4M3 else "float8_e5m2x256"
        codes = T.reinterpret(S.vld(reader.codes_ub[row, column], "UNPK_B8"), dtype)
        even, odd = S.vcvt(codes, "float32", part=0), S.vcvt(codes, "float32", part=2)
    return S.vmul(even, scales[0]), S.vmul(odd, scales[1])


def load_bf16_scales(reader: Reader, run: Expr, column: Expr) -> Register:
    """Return the scales of the step at `column`, in order, from a reader that was allocated for bf16."""
    slot = run * reader.slots + column // reader.span
    return S.vld(reader.scales_ub[slot], "NORM" if reader.span == 1 else "E2B_B16")


@T.macro
def load_e2m1(reader: Reader, row: Expr, column: Expr) -> Register:
    """Return the unscaled values of the step at `column` as bf16, in order."""
    pairs = S.vld(reader.codes_ub[row, column // 2], "UNPK4_B8")
    return S.vcvt(T.reinterpret(pairs, "float4_e2m1fnx512"), "bfloat16")


def _slots(columns: int, span: int) -> int:
    """Round a row's slots up to whole registers, or to a divisor of one."""
    needed = columns // span
    return 1 << (needed - 1).bit_length() if needed < LANES else -(-needed // LANES) * LANES


@T.macro
def _column_offsets(reader: Reader, slots: Register, first_column: Expr, width: Expr) -> Register:
    """`first_column` is the tile's, counted from the first column under the window's first word."""
    columns = S.vmins(slots if reader.span == 1 else S.vmuls(slots, reader.span), T.uint32(width - 1))
    blocks = divide(S.vadds(columns, T.uint32(first_column)), reader.storage.block[COLUMNS])
    return reader.window.offsets(COLUMNS, blocks)


@T.macro
def _spread_register(reader: Reader, offsets: Register, slot: Expr) -> None:
    if reader.storage.is_fp32:
        S.vsts(reader.scales_ub[slot], S.vgather2(reader.window.whole(reader.words_ub, "r"), offsets))
    elif reader.storage.is_e4m3:
        own = from_e4m3(S.vgather2(reader.window.whole(reader.words_ub, "r"), T.reinterpret(offsets, "uint16x128")))
        scales = own if reader.tensor_scale_ub is None else S.vmul(own, S.vld(reader.tensor_scale_ub[0], "BRC_B32"))
        S.vsts(reader.scales_ub[slot], scales)
    else:
        # Bytes are gathered into 16-bit lanes. The shift discards the upper of the two that make up a 32-bit lane.
        exponents = S.vgather2(reader.window.whole(reader.words_ub, "r"), T.reinterpret(offsets, "uint16x128"))
        powers = S.vshls(T.reinterpret(exponents, "uint32x64"), 23)
        finite = S.vmaxs(powers, _TWO_TO_MINUS_127) if reader.storage.mx else powers
        bits = S.vsel(S.vdup(_NAN, "uint32"), finite, S.vcmps(powers, EXPONENT, op="eq"))
        if reader.scales_ub.dtype == "bfloat16":
            S.vsts(reader.scales_ub[slot], T.reinterpret(S.vshrs(bits, 16), "bfloat16x128"), dist="PK_B32")
        else:
            S.vsts(reader.scales_ub[slot], T.reinterpret(bits, "float32x64"))
