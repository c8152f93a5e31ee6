"""`ops-tilelang warmup`."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

import torch
import typer

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cache
from cann_ops_tilelang.backends.definition import Definition
from cann_ops_tilelang.cli import common
from cann_ops_tilelang.evaluation import building, coverage, targets
from cann_ops_tilelang.evaluation.case import Case, Model
from cann_ops_tilelang.evaluation.cast_options import parse_cast

_MOST_DEFAULT_JOBS = 8  # each holds PyTorch, TileLang and a compiler in memory


def _repeatable(*names: str, about: str, default: str, **settings: Any) -> Any:
    return typer.Option(*names, help=f"{about} It may be repeated.", show_default=default or False, **settings)


def warmup(
    widths: Annotated[
        list[int], _repeatable("--width", about="A hidden size, or the columns of a cast.", default="", min=1)
    ],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OPERATOR|FAMILY]...", help="All, if none is named.", show_default=False),
    ] = None,
    streams: Annotated[list[int] | None, _repeatable(about="A stream count.", default="4", min=1)] = None,
    dtypes: Annotated[
        list[common.Dtype] | None, _repeatable("--dtype", about="That of the activations.", default="bf16")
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
        given: dict[str, Any] = {
            "streams": streams,
            "dtypes": [dtype.value for dtype in dtypes or ()],
            "casts": list(map(parse_cast, casts or coverage.DEFAULT_CASTS)),
            "sinkhorn_iters": sinkhorn_iters,
            "ngrams": list(map(_parse_ngram, ngrams or ())),
        }
        model = Model(widths, **{name: values for name, values in given.items() if values})
        operators = coverage.select(names or (), not forward_only, targets.backend_of(backend.value))
        calls = coverage.calls(operators, model)
        _require_calls(names or (), calls)
        with targets.running_on(backend.value) as device:
            kernels, refusals = coverage.needs(calls, device)
        for refusal in refusals:
            common.err.print(f"skipped {refusal}")
        if not kernels:
            raise ValueError("these operators and options need no kernel that the back end has")
    if dry_run:
        for definition, case in kernels.items():
            common.out.print(f"{definition} for {case.id}")
        return

    cached, failures = _fill_cache(
        list(kernels), backend.value, jobs or min(torch.get_num_threads(), _MOST_DEFAULT_JOBS)
    )
    for definition, fault in failures.items():
        common.out.print(f"FAILED {definition} for {kernels[definition].id}", style="bold red")
        common.out.print(f"  {fault}")
    built = len(kernels) - cached - len(failures)
    common.out.print(f"{built} built, {cached} already cached, {len(failures)} failed, in {cache.directory()}")
    if failures:
        raise typer.Exit(1)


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
