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
    scheme: str,
    *,
    block: int | None = None,
    skip: str | Sequence[str] = (),
    progress: Progress | None = None,
    distributed: bool | None = None,
) -> Report:
    """Write a copy of a model in which the weights of the linear layers are quantized.

    Embeddings, the output head, norms, routers and mHC's parameters stay as they are, and the other files are copied.
    The target loads as a model only once it is complete, and the same call resumes an interrupted one.

    Args:
        source: A folder with `config.json` and safetensors, or the name of a model on the Hugging Face hub.
        target: A new or empty folder.
        scheme: `"fp8-block"`, the format of DeepSeek-V3; or `"mxfp8"` or `"mxfp4"`, those of compressed-tensors.
        block: The side of a square block of `"fp8-block"`, by default 128.
        skip: Further tensors to keep, as globs over whole parts of their names: `"down_proj"`, `"layers.0.*_proj"`.
        progress: Is called with the current shard, and the bytes that this rank has done and has to do in all.
        distributed: Whether all ranks of a job make this call, and divide the shards. By default, under `torchrun`.

    Raises:
        ValueError: The source is damaged, already quantized or not finite, or an option is wrong.
        OSError: A file is missing, the target is taken, or the disk is full.
        RuntimeError: One of these has happened on another rank.
    """
    chosen, patterns = scheme_named(scheme, block), [skip] if isinstance(skip, str) else list(skip)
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

    It reads what `quantize` writes, whoever wrote it, and DeepSeek-V4. The other arguments and the errors are as there.

    Args:
        dtype: Of those weights: `"bf16"`, `"fp16"` or `"fp32"`, or the `torch.dtype`. Other tensors keep theirs.
    """
    check.one_of("dtype", dtype, [*OUTPUT_DTYPES, *OUTPUT_DTYPES.values()])
    chosen = OUTPUT_DTYPES[dtype] if isinstance(dtype, str) else dtype
    folder, together = Path(target).expanduser(), _is_together(distributed)
    return convert(lambda: plan_dequantizing(open_source(source), chosen), folder, progress, together)


def _is_together(distributed: bool | None) -> bool:
    return is_torchelastic_launched() if distributed is None else distributed
