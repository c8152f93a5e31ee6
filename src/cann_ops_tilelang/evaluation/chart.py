"""The chart of a benchmark report. It needs matplotlib, which is optional."""

import importlib
import io
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

from cann_ops_tilelang.evaluation import files, reports

_FORMATS = (".svg", ".png")

# The background is transparent, so each colour has to stand out from both white and near-black.
GREY = "#757d87"
BLUE = "#3d8bfd"
MARKERS = {
    "TileKernels": {"marker": "D", "color": "#1a9e5c", "markersize": 5},
    "compiled PyTorch": {"marker": "o", "color": "#e0701a", "markersize": 5.5},
    "eager PyTorch": {"marker": "x", "color": "#c850b0", "markersize": 5, "markeredgewidth": 1.5},
}
STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],  # laid out for the widest, so that any fits
    "text.color": GREY,
    "text.parse_math": False,
    "axes.labelcolor": GREY,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "ops-tilelang",  # the same report gives the same bytes
}


def check_can_draw(path: Path) -> None:
    """Raise now what `draw` would raise of the library or the path, since a benchmark takes long."""
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"a chart's name must end in {' or '.join(_FORMATS)}, got {path}")
    if path.is_dir():
        raise ValueError(f"cannot write the chart {path}: it is a folder")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"cannot write the chart {path}: {error.strerror}") from error
    try:
        importlib.import_module("matplotlib.figure")
    except ImportError as error:
        remedy = f"{sys.executable} -m pip install matplotlib"
        raise RuntimeError(f"a chart needs matplotlib, the extra `plot` ({error}); run {remedy}") from error


def draw(report: reports.Report, path: Path) -> None:
    """Write a bar for each streaming operator's share of copy bandwidth, with a mark for each rival's."""
    import matplotlib.style
    from matplotlib.figure import Figure

    rows = reports.shares_by_operator(report)
    if not rows:
        raise ValueError("there is nothing to draw: no streaming operator was timed at a model's size")
    if len(rows) > 1:
        rows["geometric mean"] = reports.mean_of(list(rows.values()))
    picture = io.BytesIO()
    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(8.4, 1.5 + 0.2 * len(rows)), layout="constrained")
        figure.suptitle(textwrap.fill(report["machine"], 85), fontsize=10.5, fontweight="bold")
        figure.supxlabel(_caption(report), fontsize=8)
        _draw_rows(figure.subplots(), rows)
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=150, transparent=True, metadata={"Date": None})
    files.replace(path, picture.getvalue())


def _draw_rows(axes: Any, rows: dict[str, reports.Shares]) -> None:
    ours = [shares[reports.OURS] for shares in rows.values()]
    handles = [axes.barh(list(rows), ours, height=0.7, color=BLUE, alpha=0.45, label=reports.OURS)]
    for rival, style in MARKERS.items():
        if measured := {name: shares[rival] for name, shares in rows.items() if rival in shares}:
            handles += axes.plot(list(measured.values()), list(measured), ls="", clip_on=False, label=rival, **style)
    axes.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, handlelength=1.2)
    axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--")
    axes.set(xlim=(0, None), ylim=(len(rows) - 0.5, -0.5), xlabel="Share of copy bandwidth (more is faster)")
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.grid(axis="x", color=GREY, alpha=0.2)
    # The figures stand in a column of their own, where no mark covers them.
    figures = axes.secondary_yaxis("right")
    figures.set_yticks(range(len(rows)), [f"{share:.0%}" for share in ours])
    for each in (axes, figures):
        each.spines[:].set_visible(False)
        each.tick_params(length=0)
        if len(rows) > 1:
            each.get_yticklabels()[-1].set_fontweight("bold")


def _caption(report: reports.Report) -> str:
    versions = ", ".join(f"{name} {report['versions'].get(name, '?')}" for name in ("torch", "tilelang"))
    failed = f" Failed cases, left out: {len(report['failures'])}." if report["failures"] else ""
    return f"Geometric means of each operator's cases at model sizes; {versions}.{failed}"
