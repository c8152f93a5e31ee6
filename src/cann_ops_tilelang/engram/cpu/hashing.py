"""The kernel of the n-gram hash. Its 64-bit divisions have no vector form."""

import tilelang.cpu.language as T

from cann_ops_tilelang.backends.cpu import dialect as V


def ngram_hash(size: int) -> V.PrimFunc:
    """A task is `size` tokens."""
    tokens, longest, layers, tables = V.sizes("tokens", "longest", "layers", "tables")

    @T.prim_func
    def ngram_hash(
        task: T.int64,
        ngram_token_ids: T.Tensor((tokens, longest), "int32"),
        multipliers: T.Tensor((layers, longest), "int64"),
        vocab_sizes: T.Tensor((layers, longest - 1, tables), "int32"),
        offsets: T.Tensor((layers, longest - 1, tables), "int32"),
        indices: T.Tensor((layers, tokens, longest - 1, tables), "int32"),
    ) -> None:
        with T.Kernel(1):
            running = T.alloc_local((1,), "int64")
            for layer in T.serial(layers):
                for t in T.serial(task * size, T.min((task + 1) * size, tokens)):
                    running[0] = T.cast(ngram_token_ids[t, 0], "int64") * multipliers[layer, 0]
                    for n in T.serial(longest - 1):
                        running[0] ^= T.cast(ngram_token_ids[t, n + 1], "int64") * multipliers[layer, n + 1]
                        for j in T.serial(tables):
                            rows = V.keep(vocab_sizes[layer, n, j])
                            rest = V.keep(T.cast(T.truncmod(running[0], T.cast(rows, "int64")), "int32"))
                            indices[layer, t, n, j] = rest + (rest >> 31 & rows) + offsets[layer, n, j]

    return ngram_hash
