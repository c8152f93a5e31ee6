"""The search for NVFP4's scales. Each lane takes a block, so that no sum crosses lanes."""

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.backends.deferred import builder
from cann_ops_tilelang.codec.cpu.elements import EXPONENT
from cann_ops_tilelang.codec.cpu.tiles import Element, Operands, Tile
from cann_ops_tilelang.codec.cpu.variants import TILE_BLOCKS, Cast
from cann_ops_tilelang.codec.formats import E2M1, E4M3_IN_FP32, LARGEST_E4M3_CODE, NEIGHBOURS, NVFP4_GROUP, neighbour


def importance_parameter(cast: Cast) -> V.Buffer:
    """Append the columns' importance to the kernel that is being traced, if it searches. Else return `None`."""
    declared = T.Tensor(V.sizes("importance_size"), "float32")
    return builder.arg("importance", declared) if cast.scaling == "searched" else None


def blocks(operands: Operands, tile: Tile, across: V.Expr) -> tuple[V.Buffer, V.Buffer]:
    """Return a tile's magnitudes, and the importance of each."""
    sizes = _magnitudes(operands.values.at, tile, across)
    return sizes, _magnitudes(lambda _, column: operands.importance[column], tile, across)


@T.macro
def _magnitudes(element: Element, tile: Tile, across: V.Expr) -> V.Buffer:
    """Return those of a tile, block after block. Zeros fill each row's last block, and the last vector of blocks."""
    sizes = T.alloc_local((TILE_BLOCKS * NVFP4_GROUP,), "float32")
    pitch = V.keep(across * NVFP4_GROUP)
    for i in T.serial(tile.rows):
        for offset, count in V.vectors(tile.columns):
            x = V.load(element(tile.top + i, tile.left + offset), count)
            V.store(sizes[i * pitch + offset], V.from_bits(V.magnitude_bits(x)), count)
        for offset in T.serial(tile.columns, pitch):
            sizes[i * pitch + offset] = 0.0
    whole = V.lanes() * NVFP4_GROUP
    for place in T.serial(tile.rows * pitch, V.keep(V.ceil_div(tile.rows * pitch, whole) * whole)):
        sizes[place] = 0.0
    return sizes


@T.macro
def _columns(numbers: V.Buffer, first: V.Expr) -> V.Buffer:
    """Return a vector for each place in a block, whose lanes are the blocks from the `first` on."""
    lanes = V.lanes()
    transposed, columns = T.alloc_local((NVFP4_GROUP * lanes,), "float32"), T.alloc_local((NVFP4_GROUP,), V.FLOATS)
    for k in T.serial(NVFP4_GROUP):
        for lane in T.unroll(lanes):
            transposed[k * lanes + lane] = numbers[(first + lane) * NVFP4_GROUP + k]
    for k in T.serial(NVFP4_GROUP):
        columns[k] = V.load(transposed[k * lanes], lanes)
    return columns


@T.macro
def least_error(nearest: V.Expr, searched: tuple[V.Buffer, V.Buffer], first: V.Expr, tensor_scale: V.Buffer) -> V.Expr:
    """Return the best of the scales around `nearest`, for a vector of a tile's `blocks` from the `first` on."""
    columns, importance = _columns(searched[0], first), _columns(searched[1], first)
    best, least, error = T.alloc_local((1,), V.FLOATS), T.alloc_local((1,), V.FLOATS), T.alloc_local((1,), V.FLOATS)
    best[0] = nearest
    least[0] = V.from_bits(V.splat(EXPONENT))
    own_code = V.keep(V.bits(nearest * V.splat(E4M3_IN_FP32)) >> 20)
    for trial in T.serial(len(NEIGHBOURS)):
        code = V.minimum(V.maximum(own_code + V.splat(neighbour(trial)), 1), LARGEST_E4M3_CODE)
        scale = V.keep(V.from_bits(code << 20) * V.splat(1 / E4M3_IN_FP32))
        multiplier = V.keep(V.splat(1.0) / (scale * V.splat(tensor_scale[0])))
        error[0] = V.splat(0.0)
        for k in T.serial(NVFP4_GROUP):
            distance = _distance(V.keep(columns[k] * multiplier))
            error[0] = error[0] + V.keep(distance * distance) * importance[k]
        total = V.keep(error[0] * V.keep(scale * scale))
        best[0] = V.if_less(total, least[0], scale, best[0])
        least[0] = V.minimum(total, least[0])
    return V.keep(best[0])


def _distance(size: V.Expr) -> V.Expr:
    """Return a magnitude less its nearest e2m1 value. In a sum with `large` the last bit is worth one step."""
    saturated = V.keep(V.minimum(size, E2M1.largest))
    large = V.keep(V.from_bits(V.maximum(V.bits(saturated) & EXPONENT, V.float_bits(1.0)) + (22 << 23)))
    return V.keep(size - V.keep(V.keep(saturated + large) - large))
