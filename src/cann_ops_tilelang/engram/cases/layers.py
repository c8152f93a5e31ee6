"""The cases of the hash and the gate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.engram import reference
from cann_ops_tilelang.engram.ascend import gate_tiling
from cann_ops_tilelang.engram.ascend.engram_hash import MAX_TABLES
from cann_ops_tilelang.engram.engram_fused_weight import engram_fused_weight
from cann_ops_tilelang.engram.engram_gate import BACKWARD_STREAMS, STREAMS, engram_gate_bwd, engram_gate_fwd
from cann_ops_tilelang.engram.engram_grad_w_reduce import engram_grad_w_reduce
from cann_ops_tilelang.engram.engram_hash import LONGEST, TABLES, engram_hash
from cann_ops_tilelang.evaluation.case import (
    DTYPES,
    FEW_TOKENS,
    Arguments,
    Bound,
    Model,
    Operator,
    Parameters,
    at_most,
    everywhere,
    grid,
    smoke,
    within_limits,
)


def _weights(hidden: int, streams: int = 4, dtype: str = "bf16") -> Arguments:
    return {name: torch.randn(streams, hidden).to(DTYPES[dtype]) for name in ("weight_hidden", "weight_embed")}


def _reduce(partials: int, hidden: int, streams: int = 4, dtype: str = "bf16") -> Arguments:
    gradients = {name: torch.randn(streams, hidden) for name in ("grad_weight_hidden", "grad_weight_embed")}
    return {"grad_w_partial": torch.randn(partials, streams, hidden), **_weights(hidden, streams, dtype), **gradients}


def _forward(
    tokens: int,
    hidden: int,
    streams: int = 4,
    dtype: str = "bf16",
    kv_axes: int = 2,
    zero_rows: bool = False,
    clamp_value: float = 1e-6,
    images: bool = False,
    **options: Any,
) -> Arguments:
    """The `kv` of `images` is NaN."""
    hidden_states = torch.randn(tokens, streams, hidden, dtype=DTYPES[dtype])
    kv = torch.randn(tokens, streams + 1, hidden, dtype=DTYPES[dtype])
    if zero_rows:
        hidden_states[0::3, 0] = 0
        kv[1::3, streams - 1] = 0
    if images:
        options["image_token_mask"] = torch.rand(tokens) < 0.4
        kv[options["image_token_mask"]] = torch.nan
    return {
        "hidden_states": hidden_states,
        "kv": kv if kv_axes == 3 else kv.flatten(1),
        "weight_fused": reference.engram_fused_weight(**_weights(hidden, streams)),
        "eps": 1e-20,
        "clamp_value": clamp_value,
        **options,
    }


def _backward(**parameters: Any) -> Arguments:
    arguments = _forward(**parameters)
    output, *statistics = reference.engram_gate_fwd(**arguments, precision=torch.float32)
    del arguments["eps"]
    if (mask := arguments.get("image_token_mask")) is not None:
        statistics = [each.masked_fill(mask[:, None], torch.nan) for each in statistics if each is not None]
    named = dict(zip(("dot", "gate_score", "rstd_x", "rstd_k"), statistics, strict=True))
    return {"grad_out": torch.randn_like(output), **arguments, **named}


def _hash(
    tokens: int, longest: int = 3, layers: int = 2, tables: int = 8, extreme: bool = False, images: bool = False
) -> Arguments:
    """`extreme` values are negative too, and overflow the products."""
    id_range, multiplier_range = ((-(2**31), 2**31), (-(2**63), 2**63 - 1)) if extreme else ((0, 129280), (1, 2**45))
    vocab_sizes = torch.randint(10**5, 10**7, (layers, longest - 1, tables), dtype=torch.int32)
    if extreme:
        vocab_sizes[0, 0, 0], vocab_sizes[-1, -1, -1] = 1, 2**31 - 1
    sizes = vocab_sizes.flatten(1)
    return {
        "ngram_token_ids": torch.randint(*id_range, (tokens, longest), dtype=torch.int32),
        "multipliers": torch.randint(*multiplier_range, (layers, longest)),
        "vocab_sizes": vocab_sizes,
        "offsets": sizes.cumsum(1).int() - sizes,
        **({"image_token_mask": torch.rand(tokens) < 0.4} if images else {}),
    }


def _weights_warmup(model: Model, **others: list[int]) -> list[Parameters]:
    dtypes = [*model.activations, "fp32"] if model.activations else []  # the layers pass their weights in fp32
    return grid(**others, hidden=model.widths, streams=model.streams, dtype=dtypes)


def _gate_warmup(model: Model, **others: list[bool]) -> list[Parameters]:
    return grid(
        tokens=FEW_TOKENS,
        hidden=model.widths,
        streams=model.streams,
        dtype=model.activations,
        residual=[True, False],
        images=[False, True],
        **others,
    )


def _hash_warmup(model: Model) -> list[Parameters]:
    return [
        {"tokens": 3, "longest": longest, "tables": tables} for longest, tables in model.ngrams if model.activations
    ]


_CUDA_WIDTH = Bound(
    "cuda",
    f"a hidden size of at most {C.MOST_HELD_PACKS} packs. A pack is 16 bytes, or less if the size has no such divisor",
    lambda hidden, dtype="bf16", **_: C.row(DTYPES[dtype], hidden).packs > C.MOST_HELD_PACKS,
    (dict(tokens=1, hidden=C.MOST_HELD_PACKS - 1), dict(tokens=1, hidden=C.MOST_HELD_PACKS + 1)),
)


def _ascend_width(widest: Callable[[torch.dtype, int], int], condition: str = "") -> Bound:
    bf16, fp32 = widest(torch.bfloat16, 4), widest(torch.float32, 4)
    return Bound(
        "ascend",
        f"a hidden size of at most {bf16} in bf16 and {fp32} in fp32{condition}",
        lambda hidden, streams=4, dtype="bf16", **_: hidden > widest(DTYPES[dtype], streams),
        (dict(tokens=2, hidden=bf16), dict(tokens=2, hidden=bf16 + 1)),
    )


_GATE_CHECKS = [
    smoke(everywhere(tokens=0, hidden=128)),
    everywhere(tokens=1, hidden=128),
    everywhere(tokens=157, hidden=128, kv_axes=3),
    smoke(everywhere(tokens=157, hidden=200)),
    everywhere(tokens=41, hidden=576, zero_rows=True),
    everywhere(tokens=19, hidden=7168),
    everywhere(tokens=23, hidden=128, clamp_value=0.5),  # about half of the gates are clamped
    everywhere(tokens=23, hidden=128, residual=False),
    everywhere(tokens=157, hidden=200, images=True),
    everywhere("spaced", tokens=23, hidden=128, residual=False, images=True),
    everywhere("spaced", tokens=9, hidden=128),
    everywhere("transposed", tokens=9, hidden=128),
    within_limits(tokens=33, hidden=2 * 32 + 13, streams=3),  # whole vectors and a ragged one
    within_limits(tokens=5, hidden=3, streams=1),
    within_limits(tokens=70, hidden=1000, dtype="fp32", zero_rows=True),
]
_GATE_BENCHMARKS = [
    everywhere(tokens=2048, hidden=4096),
    everywhere(tokens=2048, hidden=7168),
    everywhere(tokens=1, hidden=4096),
]

OPERATORS = [
    Operator(
        engram_fused_weight,
        reference.engram_fused_weight,
        _weights,
        formula=partial(reference.engram_fused_weight, precision=torch.float32),
        results=["weight_fused"],
        checks=[
            smoke(everywhere(hidden=0)),
            everywhere(hidden=64),
            everywhere(hidden=7168),
            smoke(everywhere("spaced", hidden=576)),
            everywhere("transposed", hidden=576),
            within_limits(hidden=77, streams=3),
            within_limits(hidden=1000, dtype="fp32"),
        ],
        benchmarks=[everywhere(hidden=4096)],
        warmup=_weights_warmup,
        differentiable=["weight_hidden", "weight_embed"],
    ),
    Operator(
        engram_gate_fwd,
        reference.engram_gate_fwd,
        _forward,
        formula=partial(reference.engram_gate_fwd, precision=torch.float32),
        results=["output", "dot", "gate_score", "rstd_x", "rstd_k"],
        tolerance=1e-8,
        streaming=True,
        checks=[*_GATE_CHECKS, everywhere(tokens=23, hidden=128, save_for_backward=False)],
        benchmarks=_GATE_BENCHMARKS,
        warmup=lambda model: [
            *_gate_warmup(model, save_for_backward=[True, False]),
            *_gate_warmup(model, save_for_backward=[False], inplace=[True]),
        ],
        limits=[
            *at_most("streams", STREAMS, tokens=2, hidden=8),
            _ascend_width(lambda dtype, _: gate_tiling.forward_width(dtype)),
            _CUDA_WIDTH,
        ],
        differentiable=["hidden_states", "kv", "weight_fused"],
        tile_kernels="engram_gate_fwd",
    ),
    Operator(
        engram_gate_bwd,
        reference.engram_gate_bwd,
        _backward,
        formula=partial(reference.engram_gate_bwd, precision=torch.float32),
        results=["grad_hidden_states", "grad_kv", "grad_w_partial"],
        partials=["grad_w_partial"],
        tolerance=1e-7,
        streaming=True,
        checks=_GATE_CHECKS,
        benchmarks=_GATE_BENCHMARKS,
        warmup=_gate_warmup,
        limits=[
            *at_most("streams", BACKWARD_STREAMS, tokens=2, hidden=8),
            _ascend_width(
                partial(gate_tiling.backward_width, versions=2), " for 4 streams, and nearly as much for others"
            ),
            _CUDA_WIDTH,
        ],
        backward_of=engram_gate_fwd,
        tile_kernels="engram_gate_bwd",
    ),
    Operator(
        engram_grad_w_reduce,
        reference.engram_grad_w_reduce,
        _reduce,
        formula=partial(reference.engram_grad_w_reduce, precision=torch.float32),
        updates=["grad_weight_hidden", "grad_weight_embed"],
        tolerance=1e-10,
        checks=[
            everywhere(partials=1, hidden=256),
            everywhere(partials=30, hidden=7168),
            smoke(everywhere(partials=5, hidden=200)),
            everywhere("spaced", partials=3, hidden=256),
            everywhere("transposed", partials=3, hidden=256),
            within_limits(partials=5, hidden=77, streams=3),
            within_limits(partials=2, hidden=1000, dtype="fp32"),
        ],
        benchmarks=[everywhere(partials=30, hidden=4096)],
        warmup=partial(_weights_warmup, partials=[1]),
        backward_of=engram_fused_weight,
    ),
    Operator(
        engram_hash,
        reference.engram_hash,
        _hash,
        results=["indices"],
        dtype="int32",
        checks=[
            smoke(everywhere(tokens=0)),
            everywhere(tokens=1),
            everywhere(tokens=1001),
            smoke(everywhere(tokens=300, images=True)),
            smoke(everywhere(tokens=130, extreme=True)),
            everywhere("spaced", tokens=9),
            everywhere("transposed", tokens=9),
            everywhere(tokens=70, longest=2, layers=1, tables=1),
            everywhere(tokens=77, longest=4, layers=3, tables=5, extreme=True),
        ],
        benchmarks=[everywhere(tokens=8001)],
        warmup=_hash_warmup,
        limits=[
            *at_most("longest", LONGEST, tokens=2),
            *at_most("tables", TABLES, tokens=2, layers=1),
            Bound(
                "ascend",
                f"at most {MAX_TABLES} tables in all layers",
                lambda longest=3, layers=2, tables=8, **_: layers * (longest - 1) * tables > MAX_TABLES,
                (dict(tokens=1, layers=MAX_TABLES // 16), dict(tokens=1, layers=MAX_TABLES // 16 + 1)),
            ),
        ],
    ),
]
