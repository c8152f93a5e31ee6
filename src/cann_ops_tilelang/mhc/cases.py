"""The mHC operators' cases."""

from collections.abc import Callable
from functools import partial

import torch

from cann_ops_tilelang.evaluation.case import (
    FEW_TOKENS,
    MANY_TOKENS,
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
from cann_ops_tilelang.mhc import case_arguments as arguments
from cann_ops_tilelang.mhc import (
    expand,
    head_compute_mix,
    multilayer_recompute,
    norm_fn,
    post,
    pre_apply_mix,
    pre_big_fuse,
    pre_split_mixes,
    reference,
    sinkhorn,
)
from cann_ops_tilelang.mhc.ascend import sinkhorn as ascend_sinkhorn
from cann_ops_tilelang.mhc.ascend.norm_fn import MOST_NORM_ELEMENTS
from cann_ops_tilelang.mhc.cuda import sinkhorn as cuda_sinkhorn
from cann_ops_tilelang.mhc.logits import logit_count


def _wide_warmup(model: Model) -> list[Parameters]:
    return grid(tokens=FEW_TOKENS, hidden=model.widths, streams=model.streams, dtype=model.activations)


def _mix_warmup(model: Model) -> list[Parameters]:
    return grid(tokens=(*FEW_TOKENS, MANY_TOKENS), streams=model.streams) if model.activations else []


def _sinkhorn_warmup(model: Model) -> list[Parameters]:
    return grid(tokens=FEW_TOKENS, streams=model.streams, repeat=model.sinkhorn_iters) if model.activations else []


def _merge_warmup(model: Model) -> list[Parameters]:
    """Gives the shapes of `fn` in a connection and in the head."""
    return [
        {"width": streams * hidden, "logits": logits}
        for hidden in model.widths
        for streams in model.streams
        for logits in (logit_count(streams), streams)
        if model.activations
    ]


def _project_warmup(model: Model) -> list[Parameters]:
    return [{**fn, **x} for fn in _merge_warmup(model) for x in grid(tokens=FEW_TOKENS, dtype=model.activations)]


def _rmsnorm_warmup(model: Model, **others: list[int]) -> list[Parameters]:
    return grid(tokens=FEW_TOKENS, logits=[fn["logits"] for fn in _merge_warmup(model)], **others)


def _rounds(backend: str, most: Callable[[int, torch.device], int], condition: str = "") -> Bound:
    def simulated(streams: int) -> int:
        return most(streams, torch.device("cpu"))

    return Bound(
        backend,
        f"a round count of at most {simulated(4)} with 4 streams and {simulated(8)} with 8{condition}",
        lambda repeat=10, streams=4, **_: repeat > simulated(streams),
        (dict(tokens=2, repeat=simulated(4)), dict(tokens=2, repeat=simulated(4) + 1)),
    )


_BACKWARD_ROUNDS = [
    *(bound for bound in at_most("repeat", sinkhorn.ROUNDS, tokens=2) if bound.backend == "cpu"),
    _rounds("ascend", ascend_sinkhorn.most_backward_rounds),
    _rounds("cuda", cuda_sinkhorn.most_backward_rounds, " on an H100, and fewer with less shared memory"),
]
# On Ascend, more partials than cores are a `ValueError`.
_PARTIALS = [bound for bound in at_most("partials", head_compute_mix.PARTIALS, tokens=2) if bound.backend != "ascend"]
_NORM_LOGITS = [
    *at_most("logits", norm_fn.NORM_LOGITS, tokens=2),
    Bound(
        "ascend",
        f"at most {MOST_NORM_ELEMENTS} logits of all tokens together",
        lambda tokens, logits=24, **_: tokens * logits > MOST_NORM_ELEMENTS,
    ),
]

_EXPAND_CHECKS = [
    smoke(everywhere(tokens=0, hidden=128)),
    everywhere(tokens=1, hidden=128),
    smoke(everywhere(tokens=129, hidden=1280)),
    everywhere(tokens=19, hidden=7168, streams=8),
    everywhere("spaced", tokens=9, hidden=128),
    everywhere("transposed", tokens=9, hidden=128),
    within_limits(tokens=33, hidden=77, streams=1),
    within_limits(tokens=70, hidden=1001, streams=3, dtype="fp32"),
]
_EXPAND_BENCHMARKS = [everywhere(tokens=2048, hidden=4096), everywhere(tokens=4096, hidden=7168)]

_HEAD_CHECKS = [
    smoke(everywhere(tokens=0)),
    everywhere(tokens=1),
    everywhere(tokens=7),
    smoke(everywhere(tokens=20001)),
    everywhere(tokens=513, spread=60),  # the sigmoid saturates, and a naive exponential overflows
    everywhere("spaced", tokens=65),
    everywhere("transposed", tokens=65),
    within_limits(tokens=1001, streams=3),
]
_MERGE_CHECKS = [
    everywhere(width=256),
    everywhere(width=28672),
    smoke(everywhere("spaced", width=768)),
    everywhere("transposed", width=256),
    everywhere(width=512, logits=4),
    within_limits(width=2125, logits=15),
]
_PROJECT_CHECKS = [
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
_PROJECT_BENCHMARKS = [
    everywhere(tokens=2048, width=16384),
    everywhere(tokens=2048, width=28672),
    everywhere(tokens=1, width=16384),
]
_RMSNORM_CHECKS = [
    smoke(everywhere(tokens=0)),
    everywhere(tokens=1),
    smoke(everywhere(tokens=5001, rms_eps=0.5)),
    everywhere("spaced", tokens=65),
    everywhere("transposed", tokens=65),
    everywhere(tokens=65, logits=4),
]
_SPLIT_CHECKS = [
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
_SINKHORN_CHECKS = [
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
_MIX_BENCHMARKS = [everywhere(tokens=8192)]
_PORTABLE = [
    smoke(everywhere(tokens=0, hidden=1280)),
    everywhere(tokens=1, hidden=1280),
    smoke(everywhere(tokens=157, hidden=192)),
    everywhere("spaced", tokens=9, hidden=576),
    everywhere("transposed", tokens=9, hidden=576),
    everywhere(tokens=19, hidden=7168),
    everywhere(tokens=37, hidden=192, streams=2),
]
_RAGGED = [
    within_limits(tokens=33, hidden=77, streams=1),
    within_limits(tokens=70, hidden=1101, streams=3, dtype="fp32"),
]
_ANY_STREAMS = [*_PORTABLE, everywhere(tokens=11, hidden=2560, streams=8)]
_POST_CHECKS = [*_ANY_STREAMS, *(everywhere(batch=batch, tokens=5, hidden=192) for batch in (0, 3)), *_RAGGED]
_STREAM_BENCHMARKS = [
    everywhere(tokens=2048, hidden=4096),
    everywhere(tokens=2048, hidden=7168),
    everywhere(tokens=1, hidden=4096),
]

OPERATORS = [
    Operator(
        expand.expand_to_mhc_forward,
        reference.expand_to_mhc_forward,
        arguments.expand_forward,
        writes=["output"],
        streaming=True,
        checks=_EXPAND_CHECKS,
        benchmarks=_EXPAND_BENCHMARKS,
        warmup=_wide_warmup,
        limits=at_most("streams", expand.STREAMS, tokens=2, hidden=8),
        tile_kernels="expand_to_mhc_fwd",
    ),
    Operator(
        expand.expand_to_mhc_backward,
        reference.expand_to_mhc_backward,
        arguments.expand_backward,
        writes=["x_grad"],
        streaming=True,
        checks=_EXPAND_CHECKS,
        benchmarks=_EXPAND_BENCHMARKS,
        warmup=_wide_warmup,
        limits=at_most("streams", expand.BACKWARD_STREAMS, tokens=2, hidden=8),
        backward_of=expand.expand_to_mhc_forward,
        tile_kernels="expand_to_mhc_bwd",
    ),
    Operator(
        head_compute_mix.mhc_head_compute_mix_forward,
        reference.mhc_head_compute_mix_forward,
        arguments.head_forward,
        formula=partial(reference.mhc_head_compute_mix_forward, precision=torch.float32),
        writes=["output_mix"],
        tolerance=1e-8,
        dtype="fp32",
        checks=_HEAD_CHECKS,
        benchmarks=[everywhere(tokens=8192)],
        warmup=_mix_warmup,
        limits=at_most("streams", head_compute_mix.STREAMS, tokens=2),
    ),
    Operator(
        head_compute_mix.mhc_head_compute_mix_backward,
        reference.mhc_head_compute_mix_backward,
        arguments.head_backward,
        formula=partial(reference.mhc_head_compute_mix_backward, precision=torch.float32),
        writes=["input_mix_grad", "mhc_scale_grad_partial", "mhc_base_grad_partial"],
        partials=["mhc_scale_grad_partial", "mhc_base_grad_partial"],
        tolerance=1e-7,
        dtype="fp32",
        checks=[*_HEAD_CHECKS, *(everywhere(tokens=tokens, partials=16) for tokens in (0, 3, 20001))],
        benchmarks=[everywhere(tokens=8192, partials=4)],
        warmup=_mix_warmup,
        limits=[*at_most("streams", head_compute_mix.STREAMS, tokens=2), *_PARTIALS],
        backward_of=head_compute_mix.mhc_head_compute_mix_forward,
    ),
    Operator(
        norm_fn.mhc_fn_normw_merge_forward,
        reference.mhc_fn_normw_merge_forward,
        arguments.merge_forward,
        writes=["out_fn"],
        dtype="fp32",
        checks=_MERGE_CHECKS,
        benchmarks=[everywhere(width=16384)],
        warmup=_merge_warmup,
        limits=at_most("logits", norm_fn.LOGITS, width=8),
    ),
    Operator(
        norm_fn.mhc_fn_normw_merge_backward,
        reference.mhc_fn_normw_merge_backward,
        arguments.merge_backward,
        formula=partial(reference.mhc_fn_normw_merge_backward, precision=torch.float32),
        updates=["fn_grad", "normw_grad"],
        tolerance=1e-8,
        dtype="fp32",
        checks=_MERGE_CHECKS,
        benchmarks=[everywhere(width=16384)],
        warmup=_merge_warmup,
        limits=at_most("logits", norm_fn.LOGITS, width=8),
        backward_of=norm_fn.mhc_fn_normw_merge_forward,
    ),
    Operator(
        norm_fn.mhc_gemm_with_sqrsum_forward,
        reference.mhc_gemm_with_sqrsum_forward,
        arguments.project_forward,
        formula=partial(reference.mhc_gemm_with_sqrsum_forward, precision=torch.float32),
        writes=["out_mul_splitted", "sqrsum_splitted"],
        tolerance=1e-8,
        multiplies=True,
        checks=_PROJECT_CHECKS,
        benchmarks=_PROJECT_BENCHMARKS,
        warmup=_project_warmup,
        limits=at_most("logits", norm_fn.LOGITS, tokens=2, width=8),
    ),
    Operator(
        norm_fn.mhc_gemm_with_sqrsum_backward,
        reference.mhc_gemm_with_sqrsum_backward,
        arguments.project_backward,
        formula=partial(reference.mhc_gemm_with_sqrsum_backward, precision=torch.float32),
        writes=["fn_grad"],
        updates=["x_grad"],
        tolerance=1e-7,
        multiplies=True,
        checks=_PROJECT_CHECKS,
        benchmarks=_PROJECT_BENCHMARKS,
        warmup=_project_warmup,
        limits=at_most("logits", norm_fn.LOGITS, tokens=2, width=8),
        backward_of=norm_fn.mhc_gemm_with_sqrsum_forward,
    ),
    Operator(
        norm_fn.mhc_reduce_partials_and_rmsnorm_forward,
        reference.mhc_reduce_partials_and_rmsnorm_forward,
        arguments.rmsnorm_forward,
        formula=partial(reference.mhc_reduce_partials_and_rmsnorm_forward, precision=torch.float32),
        writes=["out_mul", "sqrsum", "out"],
        tolerance=1e-8,
        dtype="fp32",
        checks=[*_RMSNORM_CHECKS, everywhere(tokens=130, splits=3), within_limits(tokens=301, logits=35, splits=2)],
        benchmarks=[everywhere(tokens=8192)],
        warmup=partial(_rmsnorm_warmup, splits=[1, 2]),
        limits=[*_NORM_LOGITS, *at_most("splits", norm_fn.SPLITS, tokens=2)],
    ),
    Operator(
        norm_fn.mhc_reduce_partials_and_rmsnorm_backward,
        reference.mhc_reduce_partials_and_rmsnorm_backward,
        arguments.rmsnorm_backward,
        formula=partial(reference.mhc_reduce_partials_and_rmsnorm_backward, precision=torch.float32),
        writes=["out_mul_grad", "sqrsum_grad"],
        tolerance=1e-7,
        dtype="fp32",
        checks=[*_RMSNORM_CHECKS, within_limits(tokens=301, logits=35)],
        benchmarks=[everywhere(tokens=8192)],
        warmup=_rmsnorm_warmup,
        limits=_NORM_LOGITS,
        backward_of=norm_fn.mhc_reduce_partials_and_rmsnorm_forward,
    ),
    Operator(
        pre_split_mixes.mhc_pre_split_mixes_forward,
        reference.mhc_pre_split_mixes_forward,
        arguments.split_forward,
        formula=partial(reference.mhc_pre_split_mixes_forward, precision=torch.float32),
        writes=arguments.MIXES,
        tolerance=1e-8,
        dtype="fp32",
        checks=_SPLIT_CHECKS,
        benchmarks=_MIX_BENCHMARKS,
        warmup=_mix_warmup,
        limits=at_most("streams", pre_split_mixes.STREAMS, tokens=2),
    ),
    Operator(
        pre_split_mixes.mhc_pre_split_mixes_backward,
        reference.mhc_pre_split_mixes_backward,
        arguments.split_backward,
        formula=partial(reference.mhc_pre_split_mixes_backward, precision=torch.float32),
        writes=["input_mixes_grad", "mhc_scale_grad", "mhc_base_grad"],
        tolerance=1e-7,
        dtype="fp32",
        checks=_SPLIT_CHECKS,
        benchmarks=_MIX_BENCHMARKS,
        warmup=_mix_warmup,
        limits=at_most("streams", pre_split_mixes.BACKWARD_STREAMS, tokens=2),
        backward_of=pre_split_mixes.mhc_pre_split_mixes_forward,
    ),
    Operator(
        sinkhorn.mhc_sinkhorn_forward,
        reference.mhc_sinkhorn_forward,
        arguments.sinkhorn_forward,
        formula=partial(reference.mhc_sinkhorn_forward, precision=torch.float32),
        writes=["comb_res_mix_out"],
        tolerance=1e-8,
        dtype="fp32",
        checks=_SINKHORN_CHECKS,
        benchmarks=_MIX_BENCHMARKS,
        warmup=_sinkhorn_warmup,
        limits=[*at_most("streams", sinkhorn.STREAMS, tokens=2), *at_most("repeat", sinkhorn.ROUNDS, tokens=2)],
    ),
    Operator(
        sinkhorn.mhc_sinkhorn_backward,
        reference.mhc_sinkhorn_backward,
        arguments.sinkhorn_backward,
        formula=partial(reference.mhc_sinkhorn_backward, precision=torch.float32),
        writes=["grad_input"],
        tolerance=1e-7,
        dtype="fp32",
        checks=_SINKHORN_CHECKS,
        benchmarks=_MIX_BENCHMARKS,
        warmup=_sinkhorn_warmup,
        limits=[*at_most("streams", sinkhorn.STREAMS, tokens=2), *_BACKWARD_ROUNDS],
        backward_of=sinkhorn.mhc_sinkhorn_forward,
    ),
    Operator(
        pre_apply_mix.mhc_pre_apply_mix_forward,
        reference.mhc_pre_apply_mix_forward,
        arguments.apply_forward,
        formula=partial(reference.mhc_pre_apply_mix_forward, precision=torch.float32),
        writes=["o"],
        tolerance=1e-8,
        streaming=True,
        checks=[*_ANY_STREAMS, *_RAGGED],
        benchmarks=_STREAM_BENCHMARKS,
        warmup=_wide_warmup,
        limits=at_most("streams", pre_apply_mix.STREAMS, tokens=2, hidden=8),
        tile_kernels="mhc_pre_apply_mix_fwd",
    ),
    Operator(
        pre_apply_mix.mhc_pre_apply_mix_backward,
        reference.mhc_pre_apply_mix_backward,
        arguments.apply_backward,
        formula=partial(reference.mhc_pre_apply_mix_backward, precision=torch.float32),
        results=["mix_grad"],
        updates=["x_grad"],
        tolerance=1e-7,
        streaming=True,
        checks=[*_ANY_STREAMS, *_RAGGED],
        benchmarks=_STREAM_BENCHMARKS,
        warmup=_wide_warmup,
        limits=at_most("streams", pre_apply_mix.STREAMS, tokens=2, hidden=8),
        backward_of=pre_apply_mix.mhc_pre_apply_mix_forward,
        tile_kernels="mhc_pre_apply_mix_bwd",
    ),
    Operator(
        post.mhc_post_forward,
        reference.mhc_post_forward,
        arguments.post_forward,
        formula=partial(reference.mhc_post_forward, precision=torch.float32),
        results=["out"],
        tolerance=1e-8,
        streaming=True,
        checks=_POST_CHECKS,
        benchmarks=_STREAM_BENCHMARKS,
        warmup=_wide_warmup,
        limits=at_most("streams", post.STREAMS, tokens=2, hidden=8),
        differentiable=["x", "residual", "post_layer_mix", "comb_res_mix"],
        tile_kernels="mhc_post_fwd",
    ),
    Operator(
        post.mhc_post_backward,
        reference.mhc_post_backward,
        arguments.post_backward,
        formula=partial(reference.mhc_post_backward, precision=torch.float32),
        results=["grad_x", "grad_residual", "grad_post_layer_mix", "grad_comb_res_mix"],
        tolerance=1e-7,
        streaming=True,
        checks=_POST_CHECKS,
        benchmarks=_STREAM_BENCHMARKS,
        warmup=_wide_warmup,
        limits=at_most("streams", post.STREAMS, tokens=2, hidden=8),
        backward_of=post.mhc_post_forward,
        tile_kernels="mhc_post_bwd",
    ),
    Operator(
        pre_big_fuse.mhc_pre_big_fuse,
        reference.mhc_pre_big_fuse,
        arguments.big_fuse,
        formula=partial(reference.mhc_pre_big_fuse, precision=torch.float32),
        writes=["post_mix", "comb_mix", "layer_input"],
        tolerance=1e-8,
        streaming=True,
        checks=[*_PORTABLE, *(everywhere(tokens=70, hidden=192, repeat=repeat) for repeat in (1, 20)), *_RAGGED],
        benchmarks=_STREAM_BENCHMARKS,
        warmup=_wide_warmup,
        limits=[
            *at_most("streams", sinkhorn.STREAMS, tokens=2, hidden=8),
            *at_most("repeat", sinkhorn.ROUNDS, tokens=2, hidden=8),
        ],
        tile_kernels="mhc_pre_big_fuse_fwd",
    ),
    Operator(
        multilayer_recompute.mhc_multilayer_recompute,
        reference.mhc_multilayer_recompute,
        arguments.recompute,
        formula=partial(reference.mhc_multilayer_recompute, precision=torch.float32),
        writes=["layer_input_list", "residual_list"],
        tolerance=1e-8,
        streaming=True,
        checks=[
            *_ANY_STREAMS,
            everywhere(tokens=23, hidden=1280, layers=10, outputs=9),
            everywhere(tokens=23, hidden=192, layers=1, outputs=0),
            *_RAGGED,
        ],
        benchmarks=[
            everywhere(tokens=2048, hidden=4096, layers=2),
            everywhere(tokens=2048, hidden=4096, layers=10, outputs=9),
        ],
        warmup=_wide_warmup,
        limits=[
            *at_most("streams", post.STREAMS, tokens=2, hidden=8, dtype="fp32"),
            *at_most("layers", multilayer_recompute.LAYERS, tokens=2, hidden=8, dtype="fp32"),
        ],
        tile_kernels="mhc_multilayer_recompute",
    ),
]
