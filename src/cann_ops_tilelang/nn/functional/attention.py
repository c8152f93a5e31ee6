"""Sparse attention."""

import torch
from torch import Tensor

from cann_ops_tilelang.attention.sparse_attention import sparse_attention_forward
from cann_ops_tilelang.nn.functional.common import shape_of


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float | None = None,
    cos_sin: Tensor | None = None,
    norm_eps: float | None = None,
) -> Tensor:
    """Return each query's attention over the rows of `kv` that it names. `sparse_attention_forward` has the formula.

    Args:
        q: `(batch, tokens, heads, D)`, bf16 or fp32. The result is like it.
        kv: `(batch, rows, D)` in the same dtype: one head, which is both key and value.
        indices: `(batch, tokens, slots)`, int32 or int64. A negative one is an empty slot.
        sinks: `(heads,)`, which are used in fp32: a further score for each head, which has no value.
        scale: That of the scores, by default `1 / sqrt(D)`.
        cos_sin: With `norm_eps`, this takes in DeepSeek-V4's rotation and norm of the heads, and so saves their memory.
    """
    if sinks is not None:
        shape_of("sinks", sinks, (torch.bfloat16, torch.float16, torch.float32, torch.float64))
        sinks = sinks.float()
    return sparse_attention_forward(q, kv, indices, sinks, scale=scale, cos_sin=cos_sin, norm_eps=norm_eps)[0]
