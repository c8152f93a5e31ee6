"""The n-gram hash. It needs 64-bit products and remainders, so a SIMT thread computes each index.

Tensors are flat and every size is a run-time argument, so one kernel serves all models.
"""

from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.engram.masks import mask_bytes
from cann_ops_tilelang.runtime import Call

MAX_TABLES = 4096
"""The most tables of all layers together. Every core holds their sizes, offsets and multipliers."""

TILE_INDICES = 4096
"""The most indices of one layer in a task. Those of one token always fit."""

THREADS = 512

MAX_ELEMENTS = 2**31 - 1 - 2 * TILE_INDICES
"""The most ids, and the most indices of one layer, whose places fit 32 bits."""

_STAGES = 2


def forward(
    call: Call,
    *,
    ngram_token_ids: Tensor,
    multipliers: Tensor,
    vocab_sizes: Tensor,
    offsets: Tensor,
    image_token_mask: Tensor | None,
    indices: Tensor,
) -> None:
    (tokens, longest), columns = ngram_token_ids.shape, offsets.shape[1]
    call.require_at_most("table count", offsets.numel(), MAX_TABLES, "all layers together")
    call.require_at_most("token count", tokens, MAX_ELEMENTS // max(longest, columns), f"{columns} tables in a layer")
    tile = _tile_tokens(tokens, columns, call.cores)
    inputs = map(ascend.flat, (ngram_token_ids, multipliers, vocab_sizes, offsets))
    sizes = tokens, longest, vocab_sizes.shape[2], tile
    ngram_hash()(
        *inputs, mask_bytes(call, image_token_mask), indices.flatten(1), *sizes, min(call.cores, -(-tokens // tile))
    )


def _tile_tokens(tokens: int, columns: int, cores: int) -> int:
    """Return the tokens of a task: an even share for each core, but enough to give each thread an index."""
    most = TILE_INDICES // columns
    waves = -(-tokens // (cores * most))
    return max(-(-tokens // (cores * waves)), THREADS // columns)


@T.macro
def _bucket(hashed: A.Expr, vocab_size: A.Expr) -> A.Expr:
    """Return the floored remainder. A size that is not positive counts as 1, so that no division faults."""
    size = T.max(vocab_size, 1)
    remainder = T.alloc_var("int32", T.cast(T.truncmod(T.cast(hashed, "int64"), T.cast(size, "int64")), "int32"))
    return remainder + T.Select(remainder < 0, size, 0)


@ascend.kernel
def ngram_hash() -> A.PrimFunc:
    """A task is `tile` tokens in every layer, so their ids are read once."""
    layers, ids, elements = T.dynamic("layers"), T.dynamic("ids"), T.dynamic("elements")
    factors, all_tables, marked = T.dynamic("factors"), T.dynamic("all_tables"), T.dynamic("marked")

    @T.prim_func
    def ngram_hash(
        ngram_token_ids: T.Tensor((ids,), "int32"),
        multipliers: T.Tensor((factors,), "int64"),
        vocab_sizes: T.Tensor((all_tables,), "int32"),
        offsets: T.Tensor((all_tables,), "int32"),
        image_token_mask: T.Tensor((marked,), "uint8"),
        indices: T.Tensor((layers, elements), "int32"),
        tokens: T.int32,
        longest: T.int32,
        tables: T.int32,
        tile: T.int32,
        cores: T.int32,
    ) -> None:
        # Threads share no index. TileLang cannot prove it, and would put a barrier where only some of them arrive.
        T.annotate_pass_configs({"tl.disable_thread_storage_sync": True})
        with T.Kernel(cores) as core:
            # There are at most two ids for each index of a token, and two multipliers for each table of a layer.
            T.assume(all_tables <= MAX_TABLES)
            T.assume(factors <= 2 * MAX_TABLES)
            multipliers_ub = T.alloc_shared((2 * MAX_TABLES,), "int64")
            vocab_sizes_ub = T.alloc_shared((MAX_TABLES,), "int32")
            offsets_ub = T.alloc_shared((MAX_TABLES,), "int32")
            ids_ub = T.alloc_shared((2 * TILE_INDICES,), "int32")
            indices_ub = T.alloc_shared((TILE_INDICES,), "int32")
            mask_ub = T.alloc_shared((TILE_INDICES,), "uint8")
            T.annotate_buffer_versions({ids_ub: _STAGES, mask_ub: _STAGES, indices_ub: _STAGES})
            T.copy(multipliers, multipliers_ub[:factors])
            T.copy(vocab_sizes, vocab_sizes_ub[:all_tables])
            T.copy(offsets, offsets_ub[:all_tables])

            columns = (longest - 1) * tables
            for task in T.Persistent([T.ceildiv(tokens, tile)], cores, core, group_size=1, num_stages=_STAGES):
                t = task * tile
                count = T.min(tile, tokens - t)
                T.copy(ngram_token_ids[t * longest : (t + count) * longest], ids_ub[: count * longest])
                flags = A.computed_once(T.min(count, marked))
                T.copy(image_token_mask[t : t + flags], mask_ub[:flags])
                for layer in T.Pipelined(layers, num_stages=_STAGES):
                    T.assume_no_conflict(indices, cross=True)
                    with T.SimtVF(threads=THREADS):
                        for index in T.serial(T.get_thread_binding(), count * columns, THREADS):
                            # Inside an address, TileLang would widen these divisions to 64 bits.
                            token = A.computed_once(T.truncdiv(index, columns))
                            column = A.computed_once(index - token * columns)
                            length = A.computed_once(T.truncdiv(column, tables) + 2)
                            # Unsigned products and sums wrap, where signed ones are undefined.
                            hashed = T.alloc_var("uint64", 0)
                            for i in T.serial(length):
                                token_id = T.cast(T.cast(ids_ub[token * longest + i], "int64"), "uint64")
                                hashed = hashed ^ (token_id * T.cast(multipliers_ub[layer * longest + i], "uint64"))
                            table = layer * columns + column
                            bucket = T.cast(_bucket(hashed, vocab_sizes_ub[table]), "uint32")
                            indices_ub[index] = T.cast(bucket + T.cast(offsets_ub[table], "uint32"), "int32")
                            if marked > 0 and mask_ub[token] != 0:
                                indices_ub[index] = -1
                    T.copy(indices_ub[: count * columns], indices[layer, t * columns : (t + count) * columns])

    return ngram_hash
