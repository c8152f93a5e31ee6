"""`ops-tilelang bench`."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from cann_ops_tilelang.cli import common, info
from cann_ops_tilelang.evaluation import benchmark, cases, chart, reports, targets, timing
from cann_ops_tilelang.evaluation.case import Case

# The heading and the format of each figure that the table shows.
_FIGURES = {
    "microseconds": ("µs", "{:,.0f}"),
    "gigabytes_per_second": ("GB/s", "{:.1f}"),
    "share_of_copy": ("of copy", "{:.0%}"),
    "over_eager": ("× eager", "{:.1f}"),
    "over_compiled": ("× compiled", "{:.1f}"),
    "over_tile_kernels": ("× TileKernels", "{:.2f}"),
    "bytes": ("bytes", "{:,}"),
    "gm_read_bytes": ("GM read", "{:,}"),
    "gm_written_bytes": ("GM written", "{:,}"),
    "vector_instructions": ("vector instructions", "{:,}"),
    "global_read_bytes": ("read", "{:,}"),
    "global_written_bytes": ("written", "{:,}"),
    "global_accesses": ("accesses", "{:,}"),
}

# Fields of a case whose values speak for themselves.
_PLAIN = ("shape=", "fmt=", "fill=")


def bench(
    operators: common.Operators = None,
    quick: Annotated[bool, typer.Option("--quick", help="One case of each operator, and no compiled PyTorch.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    weights: Annotated[
        Path | None,
        typer.Option(
            "--input",
            parser=common.path,
            metavar="FILE.safetensors",
            help="Run the casts on a matrix of each shape in this file.",
        ),
    ] = None,
    backend: common.BackendOption = common.Backend.CPU,
    matching: common.CaseOption = "",
    tokens: Annotated[int | None, typer.Option(min=1, help="In place of the token counts of 2048 and more.")] = None,
    plot: Annotated[
        Path | None,
        typer.Option(parser=common.path, metavar="FILE.svg", help="Also draw the streaming operators, as SVG or PNG."),
    ] = None,
    saved: Annotated[
        list[Path] | None,
        typer.Option(
            "--from-json",
            parser=common.path,
            metavar="FILE.json",
            help="Measure nothing, and draw this report of --json. May be repeated.",
        ),
    ] = None,
) -> None:
    """Check each result, then time it in turns with a copy of the same bytes and with PyTorch.

    A simulator has no times, so it gives its counts of memory traffic and instructions, at up to 256 tokens.
    """
    if saved:
        if not plot or any((operators, quick, as_json, weights, backend != common.Backend.CPU, matching, tokens)):
            raise typer.BadParameter("it needs --plot, and takes no other argument", param_hint="--from-json")
        with common.clear_errors():
            chart.check_can_draw(plot)
            chart.draw(reports.read(saved), plot)
        return

    simulator = targets.simulator_of(backend.value)
    rows: list[dict[str, Any]] = []
    timings: list[benchmark.Timing] = []

    def measure(case: Case, device: torch.device) -> list[str]:
        if simulator:
            figures: dict[str, Any] = benchmark.count_case(case, simulator)
        else:
            timings.append(benchmark.time_case(case, device, rounds=3 if quick else timing.ROUNDS, compiled=not quick))
            figures = {"headline": benchmark.is_headline(case), **timings[-1].figures()}
        rows.append({"operator": case.operator.name, "case": case.label, **figures})
        return []

    verdict = common.Verdict()
    # TileLang logs its builds to the standard output.
    with common.clear_errors(), redirect_stdout(sys.stderr), targets.running_on(backend.value) as device:
        selected = benchmark.select(cases.operators(operators or ()), quick, matching, device.type != "cpu")
        if tokens is not None:
            selected = benchmark.at_model_size(selected, tokens)
        if weights is not None:
            selected = benchmark.on_weights(selected, weights)
        if simulator:
            selected = benchmark.for_simulator(selected, simulator)
        if plot:
            if simulator or not any(map(benchmark.is_headline, selected)):
                raise ValueError("--plot needs times: of a streaming operator at a model's size, and from no simulator")
            chart.check_can_draw(plot)
        machine = info.describe(backend.value)
        for case in common.in_progress(selected, lambda case: case.id, log=True):
            may_refuse = case.is_refused_on(targets.backend_of(backend.value))
            verdict.add(case.id, partial(measure, case, device), may_refuse)

    means = benchmark.geometric_means(timings)
    report = {
        "backend": backend.value,
        "machine": machine,
        "versions": info.versions(),
        "results": rows,
        "geometric_means": means,
        "failures": verdict.failures,
    }
    if as_json:
        print(json.dumps(report, indent=2))
    elif rows:
        _print_table(f"{backend.value}: {machine}", rows, means, hidden=() if simulator else ("bytes",))
    if plot and means:
        with common.clear_errors():
            chart.draw(report, plot)
    if verdict.failures or verdict.skipped or not rows:
        verdict.conclude(common.err)


def _print_table(title: str, rows: list[dict[str, Any]], means: dict[str, float], hidden: tuple[str, ...]) -> None:
    known = {name for row in rows for name, figure in row.items() if figure is not None}
    shown = {name: style for name, style in _FIGURES.items() if name in known and name not in hidden}
    figures = [Column(heading, justify="right", no_wrap=True) for heading, _ in shown.values()]
    names = Column("operator", no_wrap=True), Column("case", overflow="fold")
    table = Table(*names, *figures, title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)

    def cells(row: dict[str, Any]) -> list[str]:
        return ["" if row.get(name) is None else form.format(row[name]) for name, (_, form) in shown.items()]

    for row in rows:
        case = " ".join(
            field.partition("=")[2] if field.startswith(_PLAIN) else field for field in row["case"].split(",")
        )
        table.add_row(row["operator"], case, *cells(row))
    if means:
        table.add_section()
        table.add_row("geometric mean", "streaming operators", *cells(means), style="bold")
    Console(markup=False, highlight=False, width=None if common.out.is_terminal else 160).print(table)
