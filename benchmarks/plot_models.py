"""Draw the gains that `whole_model.py --json` wrote. Each file's name is its model's label.

python benchmarks/plot_models.py docs/benchmark-models.svg DeepSeek-V4.json Llama.json Qwen3-MoE.json
"""

import argparse
import json
from pathlib import Path

import matplotlib.style
from matplotlib.figure import Figure

from cann_ops_tilelang.evaluation.chart import BLUE, GREY, MARKERS, STYLE

PHASES = {"training": "training step", "prefill": "prefill", "decoding": "decoding", "memory": "memory of a step"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chart", type=Path)
    parser.add_argument("reports", type=Path, nargs="+")
    options = parser.parse_args()
    rows = {
        f"{path.stem}, {label}": {variant: figures[phase]["plain"] / value for variant, value in figures[phase].items()}
        for path in options.reports
        for figures in [json.loads(path.read_bytes())]
        for phase, label in PHASES.items()
        if phase in figures
    }

    with matplotlib.style.context(["default", STYLE]):
        figure = Figure(figsize=(7.5, 1.1 + 0.28 * len(rows)), layout="constrained")
        axes, gains = figure.subplots(), [row["patched"] for row in rows.values()]
        bars = axes.barh(list(rows), gains, height=0.7, color=BLUE, alpha=0.45, label="patched")
        axes.bar_label(bars, [f"{gain:.2f}\N{MULTIPLICATION SIGN}" for gain in gains], padding=4, fontweight="bold")
        if compiled := {name: row["compiled"] for name, row in rows.items() if "compiled" in row}:
            marker = MARKERS["compiled PyTorch"]
            axes.plot(list(compiled.values()), list(compiled), ls="", label="plain, under torch.compile", **marker)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
        axes.axvline(1, color=GREY, linewidth=0.8, linestyle="--")
        axes.set(xlim=(0, max(gains) * 1.12), ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel("Times faster or smaller than the plain model in transformers")
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        figure.savefig(options.chart, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
