"""The cases of sparse attention and of its indexer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.attention import reference
from cann_ops_tilelang.attention.lightning_indexer import INDEXER_HEAD_SIZE, lightning_indexer
from cann_ops_tilelang.attention.sparse_attention import HEAD_SIZE, sparse_attention_backward, sparse_attention_forward
from cann_ops_tilelang.evaluation.case import DTYPES, Arguments, Operator, at_most, everywhere, grid, smoke


def _slots(batch: int, tokens: int, rows: int, window: int, chosen: int) -> Tensor:
    """A sliding window over the last rows, which may be cut short, and slots anywhere: some empty, some repeated."""
    recent = torch.arange(rows - tokens, rows)[:, None] - torch.arange(window)
    anywhere = torch.randint(-rows // 16, rows, (batch, tokens, chosen))
    return torch.cat([recent.expand(batch, -1, -1), anywhere], -1)


def _forward(
    tokens: int,
    batch: int = 1,
    heads: int = 7,
    size: int = 78,
    history: int = 50,
    window: int = 60,
    chosen: int = 41,
    rotated: int = 0,
    has_sinks: bool = True,
    index: str = "int32",
    dtype: str = "fp32",
) -> Arguments:
    """With `rotated` columns, the queries are normalized too."""
    rows = tokens + history
    fused = {"cos_sin": torch.randn(batch, tokens, rotated) * 0.7, "norm_eps": 0.1, "scale": 0.2} if rotated else {}
    return {
        "q": torch.randn(batch, tokens, heads, size, dtype=DTYPES[dtype]),
        "kv": torch.randn(batch, rows, size, dtype=DTYPES[dtype]),
        "indices": _slots(batch, tokens, rows, window, chosen).to(getattr(torch, index)),
        "sinks": torch.randn(heads) + 2 if has_sinks else None,
        **fused,
    }


def _backward(**parameters: Any) -> Arguments:
    arguments = _forward(**parameters)
    out, lse = reference.sparse_attention_forward(**arguments, precision=torch.float32)
    return {"grad_out": torch.randn_like(out), "out": out, "lse": lse, **arguments}


def _indexer(
    tokens: int,
    batch: int = 1,
    heads: int = 7,
    size: int = 37,
    rows: int = 300,
    k: int = 21,
    index: str = "int64",
    dtype: str = "bf16",
) -> Arguments:
    """Small whole numbers make every score exact in fp32, and some equal, so that there is one right choice."""
    return {
        "q": torch.randint(-3, 4, (batch, tokens, heads, size)).to(DTYPES[dtype]),
        "weights": torch.randint(-2, 4, (batch, tokens, heads)).float(),
        "keys": torch.randint(-3, 4, (batch, rows, size)).to(DTYPES[dtype]),
        "counts": torch.linspace(rows, 0, batch * tokens).view(batch, tokens).to(getattr(torch, index)),
        "k": k,
    }


def _backward_scratch(arguments: Arguments) -> int:
    """A slab, the gradient of `kv` in fp32, and a float for each head."""
    return (5 << 20) + 4 * arguments["kv"].numel() + arguments["lse"].nbytes


_CHECKS = [
    everywhere(tokens=0),
    smoke(everywhere(tokens=9, batch=2)),
    smoke(everywhere(tokens=9, batch=2, rotated=22, index="int64")),
    everywhere(tokens=1, heads=64, size=512, history=700, window=128, chosen=512, rotated=64),
    everywhere(tokens=70, heads=101, size=130, history=0, window=5, chosen=200),  # groups of heads, and several slabs
    everywhere(tokens=3, heads=1, size=1, has_sinks=False),
    everywhere(tokens=3, window=0, chosen=0, has_sinks=False),
    everywhere("spaced", tokens=9, batch=2, size=64, rotated=64),
    everywhere("transposed", tokens=9, batch=2, size=33, dtype="bf16"),
    everywhere(tokens=9, batch=3, heads=16, size=144, rotated=18, has_sinks=False, dtype="bf16"),
    everywhere(tokens=2, heads=64, size=512, history=700, window=128, chosen=512, dtype="bf16"),
]
_V4: dict[str, Any] = {"heads": 64, "size": 512, "history": 640, "window": 128, "chosen": 512}

_operator = partial(Operator, simulated_tokens=4)
_attention = partial(
    _operator,
    checks=_CHECKS,
    benchmarks=[
        everywhere(tokens=256, heads=12, size=128, history=128, window=128, chosen=16),
        everywhere(tokens=64, **_V4),
        everywhere(tokens=64, **_V4, dtype="bf16"),
    ],
    device_benchmarks=[
        *(
            everywhere("dense", tokens=528, **_V4 | {"heads": heads, "history": 4096}, dtype="bf16")
            for heads in (16, 64)
        ),
        everywhere(tokens=1, batch=64, **_V4, dtype="bf16"),
    ],
    # DeepSeek-V4's heads: all of them, and their shares under tensor parallelism.
    warmup=lambda model: grid(tokens=[3], heads=[16, 32, 64], size=[512], dtype=model.activations),
    limits=at_most("size", HEAD_SIZE, tokens=3),
    tolerance=1e-8,
    rounds_operands=True,
    dtype="fp32",
)

OPERATORS = [
    _attention(
        sparse_attention_forward,
        reference.sparse_attention_forward,
        _forward,
        formula=partial(reference.sparse_attention_forward, precision=torch.float32),
        results=["out", "lse"],
        differentiable=["q", "kv", "sinks"],
        free={"sinks": ["none"], "indices": ["last size"]},
    ),
    _attention(
        sparse_attention_backward,
        reference.sparse_attention_backward,
        _backward,
        formula=partial(reference.sparse_attention_backward, precision=torch.float32),
        results=["grad_q", "grad_kv", "grad_sinks"],
        backward_of=sparse_attention_forward,
        free={"sinks": ["none"], "indices": ["last size"]},
        scratch=_backward_scratch,
    ),
    _operator(
        lightning_indexer,
        reference.lightning_indexer,
        _indexer,
        checks=[
            everywhere(tokens=0),
            smoke(everywhere(tokens=33, batch=2)),
            everywhere(tokens=5, rows=0),
            everywhere(tokens=5, heads=1, size=1, k=1, index="int32"),
            everywhere(tokens=150, heads=2, size=3, rows=2100, k=512),  # several slabs
            everywhere("spaced", tokens=9, batch=2, heads=64, size=128),
            everywhere("transposed", tokens=9, batch=2, dtype="fp32"),
        ],
        benchmarks=[
            everywhere(tokens=256, heads=12, size=128, rows=256, k=32),
            everywhere(tokens=256, heads=64, size=128, rows=4096, k=512),
        ],
        device_benchmarks=[everywhere(tokens=256, heads=64, size=128, rows=16384, k=512)],
        warmup=lambda model: grid(tokens=[3], size=[128], dtype=model.activations),
        limits=at_most("size", INDEXER_HEAD_SIZE, tokens=3),
        formula=partial(reference.lightning_indexer, precision=torch.float32),
        results=["indices"],
        scratch=lambda arguments: (1 << 20) + 4 * arguments["keys"].numel(),
    ),
]
