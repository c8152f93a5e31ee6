"""`ops-tilelang warmup`."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

import torch
import typer

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cache, cuda
from cann_ops_tilelang.backends.definition import Definition
from cann_ops_tilelang.cli import common
from cann_ops_tilelang.evaluation import building, coverage, targets
from cann_ops_tilelang.evaluation.case import Case, Model
from cann_ops_tilelang.evaluation.cast_options import parse_cast

_MOST_DEFAULT_JOBS = 8  # each holds PyTorch, TileLang and a compiler in memory
_DTYPES = {common.Dtype.BF16: torch.bfloat16, common.Dtype.FP16: torch.float16, common.Dtype.FP32: torch.float32}


def _repeatable(*names: str, about: str, default: str, **settings: Any) -> Any:
    return typer.Option(*names, help=f"{about} It may be repeated.", show_default=default or False, **settings)


def warmup(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OPERATOR|FAMILY]...", help="All, if none is named.", show_default=False),
    ] = None,
    widths: Annotated[
        list[int] | None, _repeatable("--width", about="A hidden size, or the columns of a cast.", default="", min=1)
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="A transformers model, in place of --width: its folder, its config.json or its name on the hub.",
            show_default=False,
        ),
    ] = None,
    autocast: Annotated[bool, typer.Option("--autocast", help="With --model, also cover bf16 autocast.")] = False,
    streams: Annotated[list[int] | None, _repeatable(about="A stream count.", default="4", min=1)] = None,
    dtypes: Annotated[
        list[common.Dtype] | None,
        _repeatable("--dtype", about="That of the activations.", default="the model's, or bf16"),
    ] = None,
    casts: Annotated[
        list[str] | None,
        _repeatable(
            "--cast",
            about="A way to quantize, such as token:group=32.",
            default=" ".join(coverage.DEFAULT_CASTS),
            metavar="KIND:OPTIONS",
        ),
    ] = None,
    sinkhorn_iters: Annotated[
        list[int] | None, _repeatable(about="Sinkhorn's rounds, for its backward on CUDA.", default="20", min=1)
    ] = None,
    ngrams: Annotated[
        list[str] | None,
        _repeatable("--ngram", about="The shape of the hash, for CUDA.", default="3x8", metavar="LONGESTxHEADS"),
    ] = None,
    forward_only: Annotated[bool, typer.Option("--forward-only", help="Leave out the backward operators.")] = False,
    backend: common.BackendOption = common.Backend.CPU,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Builds at a time.", show_default="PyTorch's threads, at most 8")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the kernels, and build none.")] = False,
) -> None:
    """Build the kernels of a model, so that no call at any token count has to.

    With OPS_TILELANG_NO_COMPILE=1 it builds nothing, and fails unless the cache holds them all.
    """
    with common.clear_errors():
        if model is not None:
            others = {"An operator": names, "--width": widths, "--streams": streams, "--cast": casts}
            _refuse_beside_model(others | {"--sinkhorn-iters": sinkhorn_iters, "--ngram": ngrams})
            kernels = _kernels_of_model(model, dtypes or (), not forward_only, autocast, backend.value)
        elif autocast or not widths:
            raise ValueError("--autocast needs --model" if widths else "give --model or --width")
        else:
            given: dict[str, Any] = {
                "streams": streams,
                "dtypes": [dtype.value for dtype in dtypes or ()],
                "casts": list(map(parse_cast, casts or coverage.DEFAULT_CASTS)),
                "sinkhorn_iters": sinkhorn_iters,
                "ngrams": list(map(_parse_ngram, ngrams or ())),
            }
            described = Model(widths, **{name: values for name, values in given.items() if values})
            kernels = _kernels_of_operators(names or (), described, not forward_only, backend.value)
    if dry_run:
        for definition, purpose in kernels.items():
            common.out.print(f"{definition} for {purpose}")
        return

    cached, failures = _fill_cache(
        list(kernels), backend.value, jobs or min(torch.get_num_threads(), _MOST_DEFAULT_JOBS)
    )
    for definition, fault in failures.items():
        common.out.print(f"FAILED {definition} for {kernels[definition]}", style="bold red")
        common.out.print(f"  {fault}")
    built = len(kernels) - cached - len(failures)
    common.out.print(f"{built} built, {cached} already cached, {len(failures)} failed, in {cache.directory()}")
    if failures:
        raise typer.Exit(1)


def _kernels_of_operators(names: Sequence[str], model: Model, trains: bool, target: str) -> dict[Definition, str]:
    calls = coverage.calls(coverage.select(names, trains, targets.backend_of(target)), model)
    _require_calls(names, calls)
    with targets.running_on(target) as device:
        kernels, refusals = coverage.needs(calls, device)
    for refusal in refusals:
        common.err.print(f"skipped {refusal}")
    if not kernels:
        raise ValueError("these operators and options need no kernel that the back end has")
    return {definition: case.id for definition, case in kernels.items()}


def _kernels_of_model(
    model: str, dtypes: Sequence[common.Dtype], trains: bool, autocast: bool, target: str
) -> dict[Definition, str]:
    try:
        from cann_ops_tilelang.integrations.transformers.warming import skeleton
    except ImportError as error:
        raise RuntimeError(f"--model needs transformers 5.27 or later ({error})") from error
    with targets.running_on(target) as device:  # the target's own error comes before the work
        backend = targets.backend_of(target)
    # A stand-in is on the CPU, from where a simulation reaches a device's launchers.
    with targets.running_on("cpu" if backend == "cpu" else f"{backend}-sim"), cuda.sized_like(device):
        kernels = skeleton.kernels_of(model, [_DTYPES[each] for each in dtypes], trains=trains, autocast=autocast)
    if not kernels:
        raise ValueError(f"in this dtype, {model} needs no kernel that the back end has")
    return kernels


def _refuse_beside_model(options: dict[str, object]) -> None:
    for name, value in options.items():
        if value:
            raise ValueError(f"{name} cannot be given with --model, whose config says what is needed")


def _fill_cache(kernels: Sequence[Definition], target: str, jobs: int) -> tuple[int, dict[Definition, str]]:
    """Return how many kernels were there already, and why others are still not."""
    missing = {definition: fault for definition in kernels if (fault := building.why_not_cached(definition, target))}
    cached = len(kernels) - len(missing)
    if not (missing and config.is_compilation_allowed()):
        return cached, missing
    common.err.print(f"Building {len(missing)} of {len(kernels)} kernels, {min(jobs, len(missing))} at a time")
    faults = {}
    for done, (definition, fault) in enumerate(building.build(list(missing), target, jobs), 1):
        common.err.print(f"[{done}/{len(missing)}] {definition}")
        faults[definition] = fault
    # TileLang only logs a kernel that it could not store, so a build counts once it has been found again.
    return cached, {each: found for each in missing if (found := faults[each] or building.why_not_cached(each, target))}


def _require_calls(names: Sequence[str], calls: Sequence[Case]) -> None:
    reached = {name for case in calls for name in (case.operator.name, case.operator.family)}
    for name in names:
        if name not in reached:
            raise ValueError(f"--cast, --dtype and --forward-only leave no call of {name}")


def _parse_ngram(text: str) -> tuple[int, int]:
    sizes = re.fullmatch(r"(\d+)x(\d+)", text)
    if sizes is None or int(sizes[1]) < 2 or int(sizes[2]) < 1:
        raise ValueError(f"--ngram must be LONGESTxHEADS, at least 2x1, got {text!r}")
    return int(sizes[1]), int(sizes[2])
