"""The kernel of the n-gram hash. A thread makes one index of each layer."""

from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.engram.masks import mask_bytes
from cann_ops_tilelang.runtime import Call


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
    kernel = ngram_hash(ngram_token_ids.shape[1], vocab_sizes.shape[2])
    kernel(ngram_token_ids, multipliers, vocab_sizes, offsets, mask_bytes(call, image_token_mask), indices)


@cuda.kernel
def ngram_hash(longest: int, tables: int) -> C.PrimFunc:
    tokens, layers, marked = C.sizes("tokens", "layers", "marked")
    columns = (longest - 1) * tables

    @T.prim_func
    def ngram_hash(
        ngram_token_ids: T.Tensor((tokens, longest), "int32"),
        multipliers: T.Tensor((layers, longest), "int64"),
        vocab_sizes: T.Tensor((layers, longest - 1, tables), "int32"),
        offsets: T.Tensor((layers, columns), "int32"),
        image_token_mask: T.Tensor((marked,), "uint8"),
        indices: T.Tensor((layers, tokens, columns), "int32"),
    ) -> None:
        with T.Kernel(C.blocks(tokens * columns), threads=C.THREADS) as block:
            token, column = C.item(block) // columns, C.item(block) % columns
            mixed = T.alloc_local((1,), "uint64")  # unsigned, so that the products may wrap
            if token < tokens:
                is_image = C.keep(T.if_then_else(marked > 0, T.cast(image_token_mask[token], "int32"), 0))
                for layer in T.serial(layers):
                    mixed[0] = T.uint64(0)
                    for i in T.serial(column // tables + 2):
                        token_id = T.cast(C.wide(ngram_token_ids[token, i]), "uint64")
                        mixed[0] = mixed[0] ^ (token_id * T.cast(multipliers[layer, i], "uint64"))
                    size = C.wide(T.max(vocab_sizes[layer, column // tables, column % tables], 1))
                    rest = T.truncmod(T.reinterpret(mixed[0], "int64"), size)
                    index = T.Select(rest < 0, rest + size, rest) + offsets[layer, column]
                    indices[layer, token, column] = T.Select(is_image != 0, -1, T.cast(index, "int32"))

    return ngram_hash
