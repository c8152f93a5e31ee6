"""Time the checkpoint converter beside a copy of the files and beside a plain PyTorch converter.

    python benchmarks/convert_checkpoint.py FOLDER [--shards 20]

It generates a bf16 model of 440 MB a shard inside FOLDER, which needs room for four times its size. Each run
is a new process, starts with its source out of the page cache, and ends with its target on the disk.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

BLOCK = 128
SHAPES = [(2048, 7168), (2048, 7168), (7168, 2048)] * 5  # five of DeepSeek-V3's experts
COMMAND = sys.executable, "-m", "cann_ops_tilelang"


def generate(folder: Path, shards: int) -> None:
    folder.mkdir()
    places = {}
    for shard in range(shards):
        tensors = {
            f"layers.{shard}.experts.{number // 3}.w{number % 3}.weight": torch.randn(shape, dtype=torch.bfloat16) / 50
            for number, shape in enumerate(SHAPES)
        }
        name = f"model-{shard:05}.safetensors"
        save_file(tensors, folder / name)
        places |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text("{}")


def convert_plainly(source: Path, target: Path) -> None:
    """Quantize to fp8-block, or back, a whole shard at a time. It measures no error and checks nothing."""
    target.mkdir()
    for path in sorted(source.glob("*.safetensors")):
        tensors, results = load_file(path), {}
        for name in (name for name in tensors if name.endswith("weight")):
            rows, columns = shape = tensors[name].shape
            blocks = tensors[name].float().view(rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
            if f"{name}_scale_inv" in tensors:
                results[name] = (blocks * tensors[f"{name}_scale_inv"][:, None, :, None]).bfloat16().view(shape)
            else:
                scales = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-4) / 448
                results[name] = (blocks / scales).to(torch.float8_e4m3fn).view(shape)
                results[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
        save_file(results, target / path.name)


def measure(source: Path, *command: object) -> tuple[float, float]:
    """Return a command's seconds, and its peak resident memory in MB."""
    os.sync()
    for path in source.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(messages.decode())
    os.sync()
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def compare(work: Path, shards: int, rounds: int) -> None:
    model, tenth, output = work / "bf16", work / "tenth", work / "output"
    for folder, count in ((model, shards), (tenth, max(shards // 10, 1))):
        # Apart, since a child starts with its parent's peak memory.
        subprocess.run([sys.executable, __file__, folder, "--shards", str(count), "--generate"], check=True)
    runs = {"copy": (model, "cp", "-r", "--reflink=never", model, output)}
    for scheme in ("fp8-block", "mxfp8", "mxfp4", "nvfp4"):
        measure(model, *COMMAND, "quantize", model, work / scheme, "--scheme", scheme)  # it also builds the kernels
        runs[f"quantize {scheme}"] = model, *COMMAND, "quantize", model, output, "--scheme", scheme
        runs[f"dequantize {scheme}"] = work / scheme, *COMMAND, "dequantize", work / scheme, output
    for name, source in (("quantize", model), ("dequantize", work / "fp8-block")):
        runs[f"plain {name}"] = source, sys.executable, __file__, source, "--plainly-to", output
    runs["quantize a tenth"] = tenth, *COMMAND, "quantize", tenth, output, "--scheme", "fp8-block"
    runs["idle"] = tenth, *COMMAND, "--help"

    figures = defaultdict(list)
    for _ in range(rounds):
        for name, run in runs.items():
            figures[name].append(measure(*run))
            shutil.rmtree(output, ignore_errors=True)
    medians = {name: list(map(statistics.median, zip(*each, strict=True))) for name, each in figures.items()}
    print(f"{sum(path.stat().st_size for path in model.iterdir()) / 1e9:.1f} GB in {shards} shards")
    for name, (seconds, peak) in medians.items():
        every = " ".join(f"{each:.1f}" for each, _ in figures[name])
        print(f"{name:22}{seconds:7.1f} s{seconds / medians['copy'][0]:7.2f} x copy{peak:7.0f} MB   ({every})")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the checkpoint converter.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shards", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--generate", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--plainly-to", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.generate:
        generate(options.folder, options.shards)
    elif options.plainly_to:
        convert_plainly(options.folder, options.plainly_to)
    else:
        with tempfile.TemporaryDirectory(dir=options.folder) as work:
            compare(Path(work), options.shards, options.rounds)


if __name__ == "__main__":
    main()
