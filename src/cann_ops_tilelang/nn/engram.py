"""The layers of Engram: the look-up of n-grams, and the gate."""

import hashlib
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from cann_ops_tilelang.engram.engram_hash import LONGEST, TABLES, engram_hash
from cann_ops_tilelang.nn import functional
from cann_ops_tilelang.nn.functional.common import shape_of
from cann_ops_tilelang.runtime import check

_ID_DTYPES = (torch.int64, torch.int32)


class EngramGate(nn.Module):
    """The gate with its two RMSNorm weights, which start at one. `functional.engram_gate` has the arguments."""

    def __init__(
        self,
        hidden_size: int,
        streams: int = 4,
        *,
        eps: float = 1e-20,
        clamp_value: float = 1e-6,
        residual: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check.count("hidden_size", hidden_size)
        check.count("streams", streams)
        check.not_negative("eps", eps)
        check.positive("clamp_value", clamp_value)
        self.hidden_size, self.streams = hidden_size, streams
        self.eps, self.clamp_value, self.residual = eps, clamp_value, residual
        self.weight_hidden = nn.Parameter(torch.empty(streams, hidden_size, device=device, dtype=dtype))
        self.weight_embed = nn.Parameter(torch.empty(streams, hidden_size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight_hidden)
        nn.init.ones_(self.weight_embed)

    def forward(self, hidden_states: Tensor, kv: Tensor, image_token_mask: Tensor | None = None) -> Tensor:
        """Gate `(..., streams, hidden_size)` with `kv`, which is `(..., (streams + 1) * hidden_size)`."""
        if shape_of("hidden_states", hidden_states)[-2:] != (self.streams, self.hidden_size):
            expected = f"(..., {self.streams}, {self.hidden_size})"
            raise ValueError(f"hidden_states must have shape {expected}, got {tuple(hidden_states.shape)}")
        tensors = hidden_states, kv, self.weight_hidden, self.weight_embed
        return functional.engram_gate(
            *tensors,
            eps=self.eps,
            clamp_value=self.clamp_value,
            residual=self.residual,
            image_token_mask=image_token_mask,
        )

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, streams={self.streams}"


class NgramEmbedding(nn.Module):
    """From token ids to the embeddings of the n-grams that end at each token.

    Each length from 2 to `max_ngram` has `heads` hash tables, and a token's embedding is its row of every table, side
    by side. The tables lie one after another in the parameter `weight`. Their sizes are the first primes from
    `table_size` on, so that n-grams that collide in one seldom do in another. The buffers `multipliers`, `vocab_sizes`
    and `offsets` are those of `engram_hash`, and are part of the state dict.

    Args:
        embedding_dim: A multiple of the number of tables, `(max_ngram - 1) * heads`.
        table_size: The least number of rows in a table.
        pad_id: Stands for the tokens before the start of a sequence.
        seed: Fixes the multipliers, the same on every machine. Give each layer its own.
        sparse: Whether the gradient of `weight` is sparse, as for `torch.nn.Embedding`.
    """

    multipliers: Tensor
    vocab_sizes: Tensor
    offsets: Tensor

    def __init__(
        self,
        embedding_dim: int,
        table_size: int,
        *,
        max_ngram: int = 3,
        heads: int = 8,
        pad_id: int = 0,
        seed: int = 0,
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, value in {"embedding_dim": embedding_dim, "table_size": table_size, "heads": heads}.items():
            check.count(name, value)
        check.count("max_ngram", max_ngram)
        if max_ngram < 2:
            raise ValueError(f"max_ngram must be 2 or more, got {max_ngram}")
        tables = (max_ngram - 1) * heads
        # Before the search for primes, which would take hours for sizes far beyond these.
        for name, value, most in ("max_ngram", max_ngram, LONGEST.cpu), ("heads", heads, TABLES.cpu):
            if value > most:
                raise NotImplementedError(f"NgramEmbedding takes {name} of at most {most}, got {value}")
        _require_31_bits(table_size, tables * table_size)
        if embedding_dim % tables:
            raise ValueError(f"embedding_dim must be a multiple of the {tables} tables, got {embedding_dim}")
        self.embedding_dim, self.table_size, self.max_ngram, self.heads = embedding_dim, table_size, max_ngram, heads
        self.pad_id, self.seed, self.sparse = pad_id, seed, sparse
        rows = sum(self._sizes())
        _require_31_bits(table_size, rows)
        self.weight = nn.Parameter(torch.empty(rows, embedding_dim // tables, device=device, dtype=dtype))
        self.register_buffer("multipliers", torch.empty(1, max_ngram, dtype=torch.int64, device=device))
        self.register_buffer("vocab_sizes", torch.empty(1, max_ngram - 1, heads, dtype=torch.int32, device=device))
        self.register_buffer("offsets", torch.empty(1, tables, dtype=torch.int32, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw `weight` from the standard normal, and fill the buffers."""
        nn.init.normal_(self.weight)
        sizes = torch.tensor(self._sizes(), device="cpu")
        multipliers = [_multiplier(self.seed, position) for position in range(self.max_ngram)]
        self.multipliers.copy_(torch.tensor(multipliers, device="cpu"))
        self.vocab_sizes.copy_(sizes.view_as(self.vocab_sizes))
        self.offsets.copy_(sizes.cumsum(0) - sizes)

    def indices(self, input_ids: Tensor, context: Tensor | None = None) -> Tensor:
        """Return the rows of `weight` that `forward` reads, as `(..., length, tables)` int32."""
        if not shape_of("input_ids", input_ids, _ID_DTYPES):
            raise ValueError("input_ids must have shape (..., length), got ()")
        *leading, length = input_ids.shape
        reach = self.max_ngram - 1
        earlier = input_ids.new_full((*leading, reach), self.pad_id)
        if context is not None:
            shape = shape_of("context", context, _ID_DTYPES)
            if not shape or shape[:-1] != input_ids.shape[:-1]:
                raise ValueError(f"context must have the leading sizes {tuple(leading)}, got {tuple(context.shape)}")
            earlier = torch.cat([earlier, context[..., -reach:]], -1)[..., -reach:]
        ids = torch.cat([earlier, input_ids], -1).int()
        ngrams = torch.stack([ids.narrow(-1, reach - back, length) for back in range(self.max_ngram)], -1)
        rows = engram_hash(ngrams.flatten(0, -2), self.multipliers, self.vocab_sizes, self.offsets)
        return rows.view(*leading, length, reach * self.heads)

    def forward(self, input_ids: Tensor, context: Tensor | None = None) -> Tensor:
        """Return `(..., length, embedding_dim)` for `(..., length)` ids.

        `context` has the ids that came before, as in decoding. Its last `max_ngram - 1` are enough.
        """
        return nn.functional.embedding(self.indices(input_ids, context), self.weight, sparse=self.sparse).flatten(-2)

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, {self.table_size}, max_ngram={self.max_ngram}, heads={self.heads}"

    def _sizes(self) -> list[int]:
        return list(itertools.islice(_primes(self.table_size), (self.max_ngram - 1) * self.heads))


def _require_31_bits(table_size: int, rows: int) -> None:
    if rows >= 2**31:
        raise ValueError(f"table_size {table_size} gives {rows} or more rows in all, and indices have only 31 bits")


def _primes(start: int) -> Iterator[int]:
    for number in itertools.count(max(start, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def _multiplier(seed: int, position: int) -> int:
    """It is odd, so that different ids have different products."""
    digest = hashlib.sha256(f"{seed},{position}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True) | 1
