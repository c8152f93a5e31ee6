"""`ops-tilelang golden`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from cann_ops_tilelang.cli import common
from cann_ops_tilelang.evaluation import cases, golden

app = typer.Typer(help="Check a kernel that runs elsewhere, through raw files.", no_args_is_help=True)

Directory = Annotated[
    Path | None,
    typer.Option(
        parser=common.path,
        metavar="FOLDER",
        help="The folder of the golden files.",
        show_default="in the user's data folder",
    ),
]


@app.command()
def generate(
    operators: common.Operators = None,
    directory: Directory = None,
    seed: common.SeedOption = 0,
    dtype: common.DtypeOption = None,
    matching: common.CaseOption = "",
) -> None:
    """Write each case's inputs, expected outputs and manifest, and remove that case's earlier results."""
    with common.clear_errors():
        directory = directory or golden.default_directory()
        selected = cases.checks(operators or (), dtype and dtype.value, matching)
        # Files have no strides, so the other layouts would only repeat a case.
        selected = [case for case in selected if case.variant.layout == "dense"]
        if not selected:
            raise ValueError("no case matches")
        for case in common.in_progress(selected, lambda case: case.id):
            golden.generate(case, directory, seed)
    common.out.print(f"{len(selected)} cases in {directory}")


@app.command()
def compare(
    operators: common.Operators = None,
    directory: Directory = None,
    dtype: common.DtypeOption = None,
    matching: common.CaseOption = "",
) -> None:
    """Judge the result files that a kernel wrote beside the golden files."""
    with common.clear_errors():
        directory = directory or golden.default_directory()
        if not directory.is_dir():
            raise ValueError(f"{directory} is not a folder; run `golden generate` first")
        cases.operators(operators or ())
        found = golden.folders(directory, list(dict.fromkeys(operators or ())))
        folders = [folder for folder in found if golden.is_selected(folder, dtype and dtype.value, matching)]
    verdict = common.Verdict()
    for folder in common.in_progress(folders, lambda folder: folder.name):
        verdict.add(f"{folder.parent.name}[{folder.name}]", partial(golden.faults, folder))
    verdict.conclude()
