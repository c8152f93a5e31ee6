"""What the commands share: options, output, progress and the verdict."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_Item = TypeVar("_Item")


class Backend(str, Enum):
    CPU = "cpu"
    ASCEND = "ascend"
    ASCEND_SIM = "ascend-sim"
    CUDA = "cuda"
    CUDA_SIM = "cuda-sim"


class Dtype(str, Enum):
    BF16 = "bf16"
    FP16 = "fp16"
    FP32 = "fp32"


Operators = Annotated[
    list[str] | None, typer.Argument(metavar="OPERATOR", help="All, if none is named.", show_default=False)
]
BackendOption = Annotated[Backend, typer.Option(help="Where the operators run.")]
DtypeOption = Annotated[Dtype | None, typer.Option(help="Only the cases of this dtype.")]
CaseOption = Annotated[str, typer.Option("--case", metavar="TEXT", help="Only the cases whose label holds this text.")]
SeedOption = Annotated[int, typer.Option(help="Mixed into the seed of each case's random inputs.")]

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def prepare_process() -> None:
    """Undo two settings that a command may inherit, and under which it could not finish."""
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # it would never learn how its workers and compilers ended
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":  # a file's name need not be text
        sys.stdout.reconfigure(errors="backslashreplace")


def path(text: str) -> Path:
    """Parse an option's value. A shell does not expand the `~` in `--option=~/name`."""
    return Path(os.path.expanduser(text))


@contextmanager
def clear_errors() -> Iterator[None]:
    """End with a message and status 2, and no traceback, when the request or the machine is at fault."""
    try:
        yield
    except (ValueError, RuntimeError, OSError) as error:
        err.print(f"error: {error}")
        raise typer.Exit(2) from error


def in_progress(items: Sequence[_Item], describe: Callable[[_Item], str], log: bool = False) -> Iterator[_Item]:
    """Yield the items under a progress bar. Where there is no terminal, `log` prints a line for each instead."""
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # It is drawn only between items: a refreshing thread would disturb timings.
    progress = Progress(
        *columns, console=err, auto_refresh=False, transient=True, redirect_stdout=False, disable=not err.is_terminal
    )
    with progress:
        task = progress.add_task("", total=len(items))
        for done, item in enumerate(items):
            progress.update(task, completed=done, description=describe(item), refresh=True)
            if log and not err.is_terminal:
                err.print(f"[{done + 1}/{len(items)}] {describe(item)}")
            yield item


class Verdict:
    """The outcomes of a run of cases. A failure stops no later case, and no later success hides it."""

    def __init__(self) -> None:
        self.passed = 0
        self.skipped = 0
        self.failures: dict[str, list[str]] = {}

    def add(self, name: str, judge: Callable[[], list[str]], may_refuse: bool = False) -> None:
        """Run one case. `judge` returns its faults, and whatever it raises is one too."""
        try:
            faults = judge()
        except Exception as error:
            if may_refuse and isinstance(error, NotImplementedError):
                self.skipped += 1
                return
            faults = [f"{type(error).__name__}: {error}"]
        if faults:
            self.failures[name] = faults
        else:
            self.passed += 1

    def conclude(self, console: Console = out) -> None:
        """Print the failures and the counts, and exit non-zero unless something passed and nothing failed."""
        for name, faults in self.failures.items():
            console.print(f"FAILED {name}", style="bold red")
            for fault in faults:
                console.print(f"  {fault}")
        if self.failures:
            console.print(f"The first failure is {next(iter(self.failures))}")
        elif not self.passed:
            console.print("Nothing was compared.", style="bold red")
        skipped = f", {self.skipped} skipped" if self.skipped else ""
        console.print(f"{self.passed} passed, {len(self.failures)} failed{skipped}")
        if self.failures or not self.passed:
            raise typer.Exit(1)
