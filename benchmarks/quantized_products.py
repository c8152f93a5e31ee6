"""Time `quantized_linear` beside PyTorch's products, a plain read of the weights, and llama.cpp's products.

    python benchmarks/quantized_products.py [--shapes 7168x4096 ...] [--rows 1 16 ...] [--ggml FOLDER]

`x` is bf16. Each rival rotates through copies of its weight that exceed the caches, and all take turns in one run.
FOLDER holds `libggml-cpu.so` from a build of llama.cpp for this processor.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from ggml_product import TYPES, Ggml
from torch.nn.functional import linear

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.evaluation import compare, timing
from cann_ops_tilelang.evaluation.case import map_tensors, tensors
from cann_ops_tilelang.linear import reference
from cann_ops_tilelang.linear.cases import SCHEME_BLOCKS, random_weight

CHECKED = 256
"""Of a weight's rows, whose results are compared with the reference before they are timed."""
MOST_SLOW_BFLOAT_ROWS = 4
"""Without instructions for bf16, PyTorch's fp32 product is its faster one from here on."""


def report(height: int, width: int, options: argparse.Namespace, ggml: Ggml | None) -> None:
    def copies(size: float) -> range:
        return range(int(options.megabytes * 1e6 / size) + 2)

    matrix = torch.randn(height, width)
    plain = {"fp32": [matrix.clone() for _ in copies(matrix.nbytes)]}
    plain["bf16"] = [matrix.bfloat16() for _ in copies(matrix.nbytes / 2)]
    ours, sizes = {}, {}
    for scheme in SCHEME_BLOCKS:
        weight = random_weight(scheme, height, width, fits_bfloat=True)
        sizes[scheme] = sum(tensor.nbytes for _, tensor in tensors(weight))
        ours[scheme] = [map_tensors(lambda _, tensor: tensor.clone(), weight) for _ in copies(sizes[scheme])]
    theirs = {kind: ggml.weights(kind, matrix, len(copies(matrix.numel() / 2))) for kind in TYPES} if ggml else {}

    for rows in options.rows:
        x = torch.randn(rows, width).bfloat16()
        calls = {name: [partial(ops.quantized_linear, x, **each) for each in own] for name, own in ours.items()}
        for name, own in ours.items():
            first = {key: each[:CHECKED] if key == "codes" else each for key, each in own[0].items()}
            if compare.diff(calls[name][0]()[:, :CHECKED], reference.quantized_linear(x, **first)) > 1e-6:
                raise SystemExit(f"{name} gave a wrong result")
        for kind, own in theirs.items():
            calls[kind] = [ggml.product(each, x.float(), height) for each in own]
            if compare.diff(calls[kind][0]()[0], matrix @ x[0].float()) > 0.05:
                raise SystemExit(f"ggml's {kind} gave a wrong result")
        calls["fp32"] = [partial(linear, x.float(), each) for each in plain["fp32"]]
        if rows <= MOST_SLOW_BFLOAT_ROWS or isa.bfloat_unit() != "fp32":
            calls["bf16"] = [partial(linear, x, each) for each in plain["bf16"]]
        if rows == 1:
            calls["read"] = [each.sum for each in plain["fp32"]]
        seconds = timing.time_in_turns({name: timing.rotating(own) for name, own in calls.items()}, options.rounds)

        fastest = min(("fp32", "bf16"), key=lambda name: seconds.get(name, float("inf")))
        cells = [f"{height} × {width}", str(rows), f"{seconds[fastest] * 1e3:.2f} ms in {fastest}"]
        for name in (*ours, *theirs):
            cells.append(f"{seconds[fastest] / seconds[name]:.2f}")
            if rows == 1 and name in ours:
                cells[-1] += f" ({seconds['read'] * sizes[name] / matrix.nbytes / seconds[name]:.0%})"
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", default=["7168x4096"], help="N x K of each weight")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 8, 16, 64, 512])
    parser.add_argument("--megabytes", type=int, default=600, help="through which each rival rotates")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    parser.add_argument("--ggml", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    ggml = Ggml(options.ggml) if options.ggml else None
    print(f"{isa.current().name}, {torch.get_num_threads()} threads. Speed over PyTorch's (share of a plain read).\n")
    columns = ["Weight", "Rows", "PyTorch", *SCHEME_BLOCKS, *(f"ggml {kind}" for kind in TYPES if ggml)]
    print("|", " | ".join(columns), f"|\n|{'---|' * len(columns)}")
    for shape in options.shapes:
        height, width = map(int, shape.split("x"))
        report(height, width, options, ggml)


if __name__ == "__main__":
    main()
