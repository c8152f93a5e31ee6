"""The two conversions."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.distributed import is_torchelastic_launched

from cann_ops_tilelang.checkpoint.conversion import Progress, Report, convert
from cann_ops_tilelang.checkpoint.dequantizing import plan_dequantizing
from cann_ops_tilelang.checkpoint.quantizing import plan_quantizing
from cann_ops_tilelang.checkpoint.schemes import scheme_named
from cann_ops_tilelang.checkpoint.source import open_source
from cann_ops_tilelang.quant.cast_back import OUTPUT_DTYPES
from cann_ops_tilelang.runtime import check


def quantize(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    scheme: str = "fp8-block",
    *,
    block: int | None = None,
    skip: str | Sequence[str] = (),
    scale_fmt: str | None = None,
    expert_dtype: str | None = None,
    progress: Progress | None = None,
    distributed: bool | None = None,
) -> Report:
    """Write a copy of a model in which the weights of the linear layers are quantized.

    Embeddings, heads, norms, routers, vision towers and whatever a loader would misread stay as they are, and the
    other files are copied. A model that would not load in the scheme is refused before anything is written.
    The target loads as a model only once it is complete, and the same call resumes an interrupted one.

    Args:
        source: A folder with `config.json` and safetensors, or the name of a model on the Hugging Face hub. It may
            be quantized, in any format that `dequantize` reads.
        target: A new or empty folder.
        scheme: `"fp8-block"` or `"deepseek-v4"`, the formats of DeepSeek-V3 and V4; or one of compressed-tensors:
            `"mxfp8"`, `"mxfp4"`, `"nvfp4"`, or `"nvfp4-mixed"`, which has its most sensitive layers in FP8.
        block: The side of a square block in DeepSeek's formats. By default 128, 64 or 32, as the model's sizes allow.
        skip: Further tensors to keep, as globs over whole parts of their names: `"down_proj"`, `"layers.0.*_proj"`.
            What loaders fuse with them is kept too.
        scale_fmt: For `"fp8-block"`: `"float"`, the default, or `"ue8m0"` for scales that are powers of two.
        expert_dtype: For `"deepseek-v4"`: `"fp4"`, the default, or `"fp8"`.
        progress: Is called with the current shard, and the bytes that this rank has done and has to do in all.
        distributed: Whether all ranks of a job make this call, and divide the shards. By default, under `torchrun`.

    Raises:
        ValueError: The source is damaged or not finite, it would not load in this scheme, or an option is wrong.
        OSError: A file is missing, the target is taken, or the disk is full.
        RuntimeError: One of these has happened on another rank.
    """
    chosen = scheme_named(scheme, block, scale_fmt, expert_dtype)
    patterns = [skip] if isinstance(skip, str) else list(skip)
    folder, together = Path(target).expanduser(), _is_together(distributed)
    return convert(lambda: plan_quantizing(open_source(source), chosen, patterns), folder, progress, together)


def dequantize(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    dtype: str | torch.dtype = "bf16",
    *,
    progress: Progress | None = None,
    distributed: bool | None = None,
) -> Report:
    """Write a copy of a model in which each quantized weight is its codes times their scales.

    It reads FP8 with scales for blocks, rows or tensors, MXFP8, MXFP4 and NVFP4, also mixed in one model. The other
    arguments and the errors are those of `quantize`.

    Args:
        dtype: Of those weights: `"bf16"`, `"fp16"` or `"fp32"`, or the `torch.dtype`. Other tensors keep theirs.
    """
    check.one_of("dtype", dtype, [*OUTPUT_DTYPES, *OUTPUT_DTYPES.values()])
    chosen = OUTPUT_DTYPES[dtype] if isinstance(dtype, str) else dtype
    folder, together = Path(target).expanduser(), _is_together(distributed)
    return convert(lambda: plan_dequantizing(open_source(source), chosen), folder, progress, together)


def _is_together(distributed: bool | None) -> bool:
    return is_torchelastic_launched() if distributed is None else distributed
