"""The kernel of the n-gram hash. Its 64-bit divisions have no vector form."""

from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.runtime import Call

_TOKENS_PER_TASK = 64
_BYTES_PER_DIVISION = 64  # what memory moves in the time of one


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
    cpu.check_values(_require_positive, vocab_sizes)
    tasks, traffic = -(-len(ngram_token_ids) // _TOKENS_PER_TASK), _BYTES_PER_DIVISION * indices.numel()
    tensors = ngram_token_ids, multipliers, vocab_sizes, offsets, image_token_mask, indices
    ngram_hash(_TOKENS_PER_TASK)(tasks, traffic, *tensors, image_token_mask is not None)


def _require_positive(vocab_sizes: Tensor) -> None:
    if (smallest := int(vocab_sizes.min())) < 1:
        raise ValueError(f"vocab_sizes must be positive, got {smallest}")


@cpu.kernel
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
        image_token_mask: T.Tensor((tokens,), "uint8"),
        indices: T.Tensor((layers, tokens, longest - 1, tables), "int32"),
        has_mask: T.int64,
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
                    if T.if_then_else(has_mask != 0, image_token_mask[t], 0) != 0:
                        for n, j in T.grid(longest - 1, tables):
                            indices[layer, t, n, j] = -1

    return ngram_hash
