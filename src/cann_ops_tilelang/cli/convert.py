"""`ops-tilelang quantize` and `dequantize`."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich import progress
from rich.filesize import decimal
from torch.distributed import is_torchelastic_launched

from cann_ops_tilelang import checkpoint
from cann_ops_tilelang.cli import common

_LARGEST_ERRORS = 5


class Scheme(str, Enum):
    FP8_BLOCK = "fp8-block"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"
    NVFP4_MIXED = "nvfp4-mixed"
    DEEPSEEK_V4 = "deepseek-v4"


class ScaleFormat(str, Enum):
    FLOAT = "float"
    UE8M0 = "ue8m0"


class ExpertDtype(str, Enum):
    FP4 = "fp4"
    FP8 = "fp8"


Source = Annotated[str, typer.Argument(help="A model folder, or the name of a model on the Hugging Face hub.")]
Target = Annotated[Path, typer.Argument(help="A new or empty folder, or that of an interrupted run.")]


def quantize(
    source: Source,
    target: Target,
    scheme: Annotated[
        Scheme, typer.Option(help="A format of DeepSeek, or one of compressed-tensors.")
    ] = Scheme.FP8_BLOCK,
    block: Annotated[
        int | None, typer.Option(help="The side of a block of FP8.", show_default="128, 64 or 32, to suit the model")
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Also keep these tensors, such as 'layers.0.*_proj'. May be repeated."),
    ] = None,
    scale_fmt: Annotated[
        ScaleFormat | None,
        typer.Option(help="For fp8-block: ue8m0 makes the scales powers of two.", show_default="float"),
    ] = None,
    expert_dtype: Annotated[ExpertDtype | None, typer.Option(help="For deepseek-v4.", show_default="fp4")] = None,
) -> None:
    """Quantize the linear layers of a checkpoint."""
    conversion = partial(checkpoint.quantize, source, target, scheme.value, block=block, skip=skip or ())
    scales, experts = (None if choice is None else choice.value for choice in (scale_fmt, expert_dtype))
    _run(partial(conversion, scale_fmt=scales, expert_dtype=experts), target)


def dequantize(
    source: Source,
    target: Target,
    dtype: Annotated[common.Dtype, typer.Option(help="Of the weights that were quantized.")] = common.Dtype.BF16,
) -> None:
    """Turn an FP8, MX or NVFP4 checkpoint into a plain one."""
    _run(partial(checkpoint.dequantize, source, target, dtype.value), target)


def _run(conversion: Callable[..., checkpoint.Report], target: Path) -> None:
    gc.freeze()  # or the collector would go through all that PyTorch has imported, also at exit
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not fail the command
        sys.stdout.reconfigure(errors="backslashreplace")
    is_first = not is_torchelastic_launched() or os.environ["RANK"] == "0"
    shows_bar = is_first and common.err.is_terminal
    columns = progress.BarColumn(20), progress.DownloadColumn(), progress.TimeRemainingColumn()
    name = progress.TextColumn("{task.description}", markup=False)
    bar = progress.Progress(*columns, name, console=common.err, transient=True, disable=not shows_bar)
    task, begun = bar.add_task("", total=None), set()

    def show(shard: str, done: int, total: int) -> None:
        bar.update(task, description=shard, completed=done, total=total)
        if shard not in begun:
            begun.add(shard)
            if shows_bar:
                bar.start()  # not before, since a download has bars of its own
            elif not common.err.is_terminal:
                common.err.print(f"[{done / total:4.0%}] {shard}")

    with common.clear_errors(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: common.err.print(f"warning: {message}")
        try:
            report = conversion(progress=show)
        finally:
            if shows_bar:
                bar.stop()
    if is_first:
        _print(report, target)


def _print(report: checkpoint.Report, target: Path) -> None:
    skipped = f", and {len(report.skipped)} modules skipped" if report.skipped else ""
    common.out.print(f"{target}: {report.converted} weights converted{skipped}")
    sizes = f"{decimal(report.source_bytes)} -> {decimal(report.target_bytes)}"
    resumed = f" (resumed with {decimal(report.read_bytes)} left)" if report.read_bytes < report.source_bytes else ""
    common.out.print(
        f"{sizes} in {report.seconds:.1f} s, {decimal(int(report.read_bytes / report.seconds))}/s{resumed}"
    )
    if report.bits is not None:
        common.out.print(f"A quantized weight takes {report.bits:.2f} bits.")
    for note in report.notes:
        common.out.print(f"note: {note}")
    if report.errors:
        common.out.print("The largest errors, as a share of the weight's norm:")
        for name, error in list(report.errors.items())[:_LARGEST_ERRORS]:
            common.out.print(f"{error:8.2%}  {name}")
