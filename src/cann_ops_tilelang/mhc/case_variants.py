"""The sizes at which the mHC operators are warmed up, checked and timed."""

from cann_ops_tilelang.evaluation.case import (
    FEW_TOKENS,
    MANY_TOKENS,
    Model,
    Parameters,
    everywhere,
    grid,
    smoke,
    within_limits,
)
from cann_ops_tilelang.mhc.logits import logit_count


def wide_warmup(model: Model) -> list[Parameters]:
    return grid(tokens=FEW_TOKENS, hidden=model.widths, streams=model.streams, dtype=model.activations)


def mix_warmup(model: Model) -> list[Parameters]:
    return grid(tokens=(*FEW_TOKENS, MANY_TOKENS), streams=model.streams) if model.activations else []


def sinkhorn_warmup(model: Model) -> list[Parameters]:
    return grid(tokens=FEW_TOKENS, streams=model.streams, repeat=model.sinkhorn_iters) if model.activations else []


def merge_warmup(model: Model) -> list[Parameters]:
    """Gives the shapes of `fn` in a connection and in the head."""
    return [
        {"width": streams * hidden, "logits": logits}
        for hidden in model.widths
        for streams in model.streams
        for logits in (logit_count(streams), streams)
        if model.activations
    ]


def project_warmup(model: Model) -> list[Parameters]:
    return [{**fn, **x} for fn in merge_warmup(model) for x in grid(tokens=FEW_TOKENS, dtype=model.activations)]


def rmsnorm_warmup(model: Model, **others: list[int]) -> list[Parameters]:
    return grid(tokens=FEW_TOKENS, logits=[fn["logits"] for fn in merge_warmup(model)], **others)


EXPAND_CHECKS = [
    smoke(everywhere(tokens=0, hidden=128)),
    everywhere(tokens=1, hidden=128),
    smoke(everywhere(tokens=129, hidden=1280)),
    everywhere(tokens=19, hidden=7168, streams=8),
    everywhere("spaced", tokens=9, hidden=128),
    everywhere("transposed", tokens=9, hidden=128),
    within_limits(tokens=33, hidden=77, streams=1),
    within_limits(tokens=70, hidden=1001, streams=3, dtype="fp32"),
]
EXPAND_BENCHMARKS = [everywhere(tokens=2048, hidden=4096), everywhere(tokens=4096, hidden=7168)]

HEAD_CHECKS = [
    smoke(everywhere(tokens=0)),
    everywhere(tokens=1),
    everywhere(tokens=7),
    smoke(everywhere(tokens=20001)),
    everywhere(tokens=513, spread=60),  # the sigmoid saturates, and a naive exponential overflows
    everywhere("spaced", tokens=65),
    everywhere("transposed", tokens=65),
    within_limits(tokens=1001, streams=3),
]
MERGE_CHECKS = [
    everywhere(width=256),
    everywhere(width=28672),
    smoke(everywhere("spaced", width=768)),
    everywhere("transposed", width=256),
    everywhere(width=512, logits=4),
    within_limits(width=2125, logits=15),
]
PROJECT_CHECKS = [
    smoke(everywhere(tokens=0, width=256)),
    everywhere(tokens=1, width=256),
    smoke(everywhere(tokens=157, width=2304)),
    everywhere("spaced", tokens=9, width=256),
    everywhere("transposed", tokens=9, width=256),
    everywhere(tokens=19, width=28672),
    everywhere(tokens=33, width=512, logits=4),  # the head's
    within_limits(tokens=5, width=3, logits=3),
    within_limits(tokens=70, width=1101, logits=35, dtype="fp32"),
]
PROJECT_BENCHMARKS = [
    everywhere(tokens=2048, width=16384),
    everywhere(tokens=2048, width=28672),
    everywhere(tokens=1, width=16384),
]
RMSNORM_CHECKS = [
    smoke(everywhere(tokens=0)),
    everywhere(tokens=1),
    smoke(everywhere(tokens=5001, rms_eps=0.5)),
    everywhere("spaced", tokens=65),
    everywhere("transposed", tokens=65),
    everywhere(tokens=65, logits=4),
]
SPLIT_CHECKS = [
    smoke(everywhere(tokens=0)),
    everywhere(tokens=1),
    smoke(everywhere(tokens=20001)),
    everywhere(tokens=513, spread=60, post_mult=-0.5),  # the sigmoids saturate
    everywhere("spaced", tokens=65),
    everywhere("transposed", tokens=65),
    everywhere(tokens=130, streams=2),
    within_limits(tokens=33, streams=1),
    within_limits(tokens=1001, streams=5),
]
SINKHORN_CHECKS = [
    smoke(everywhere(tokens=0)),
    everywhere(tokens=1),
    smoke(everywhere(tokens=1001, eps=1e-2)),
    everywhere(tokens=65, shift=100),  # a naive softmax overflows
    everywhere(tokens=65, shift=-100, eps=0),
    everywhere(tokens=130, spread=8, repeat=20),
    everywhere(tokens=65, repeat=1),
    everywhere("spaced", tokens=65),
    everywhere("transposed", tokens=65),
    everywhere(tokens=130, streams=2),
    within_limits(tokens=77, streams=5, repeat=3),
]
MIX_BENCHMARKS = [everywhere(tokens=8192)]
PORTABLE = [
    smoke(everywhere(tokens=0, hidden=1280)),
    everywhere(tokens=1, hidden=1280),
    smoke(everywhere(tokens=157, hidden=192)),
    everywhere("spaced", tokens=9, hidden=576),
    everywhere("transposed", tokens=9, hidden=576),
    everywhere(tokens=19, hidden=7168),
    everywhere(tokens=37, hidden=192, streams=2),
]
RAGGED = [
    within_limits(tokens=33, hidden=77, streams=1),
    within_limits(tokens=70, hidden=1101, streams=3, dtype="fp32"),
]
ANY_STREAMS = [*PORTABLE, everywhere(tokens=11, hidden=2560, streams=8)]
POST_CHECKS = [*ANY_STREAMS, *(everywhere(batch=batch, tokens=5, hidden=192) for batch in (0, 3)), *RAGGED]
STREAM_BENCHMARKS = [
    everywhere(tokens=2048, hidden=4096),
    everywhere(tokens=2048, hidden=7168),
    everywhere(tokens=1, hidden=4096),
]
