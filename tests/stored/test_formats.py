"""What users have stored still opens. Commit 801aafa wrote every file under `data/`; never write them again."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from cann_ops_tilelang import checkpoint, nn
from cann_ops_tilelang.cli import app
from cann_ops_tilelang.evaluation import reports
from cann_ops_tilelang.testing import baselines, memory_profiles

DATA = Path(__file__).parent / "data"
MODELS = DATA / "checkpoints"
BLOCKS = {"fp8-block": 32, "mxfp8": None, "mxfp4": None}
DEQUANTIZED = json.loads((MODELS / "dequantized-sha256.json").read_bytes())

# A receipt names its source files by path and time, neither of which git keeps.
RECEIPTS_FOLDER, RECEIPTS_TIME = "/tmp/stored/checkpoints", 10**9


def digests(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


@pytest.mark.parametrize("scheme", BLOCKS)
def test_a_checkpoint_dequantizes_to_the_same_bytes(scheme, tmp_path):
    checkpoint.dequantize(MODELS / scheme, tmp_path)
    assert digests(tmp_path) == DEQUANTIZED[scheme]


@pytest.mark.parametrize("scheme", BLOCKS)
def test_quantizing_gives_the_same_bytes(scheme, tmp_path):
    checkpoint.quantize(MODELS / "source", tmp_path, scheme, block=BLOCKS[scheme])
    assert digests(tmp_path) == digests(MODELS / scheme)


@pytest.fixture
def models(tmp_path):
    """A copy of the checkpoints, whose unfinished conversions recognise their sources."""
    models = shutil.copytree(MODELS, tmp_path / "models").resolve()
    for shard in models.glob("*/*.safetensors"):
        os.utime(shard, (RECEIPTS_TIME, RECEIPTS_TIME))
    for receipt in models.glob("*/.unfinished/0.json"):
        receipt.write_text(receipt.read_text().replace(RECEIPTS_FOLDER, json.dumps(str(models))[1:-1]))
    return models


def test_an_unfinished_quantization_resumes(models):
    written = set()
    target = models / "quantizing"
    report = checkpoint.quantize(models / "source", target, "mxfp8", progress=lambda shard, *_: written.add(shard))
    assert (written, digests(target)) == ({"model-2.safetensors"}, digests(MODELS / "mxfp8"))
    assert report.errors["layers.0.up.weight"] == 0.027709539434526694


def test_an_unfinished_dequantization_resumes(models):
    written = set()
    checkpoint.dequantize(models / "mxfp8", models / "dequantizing", progress=lambda shard, *_: written.add(shard))
    assert (written, digests(models / "dequantizing")) == ({"model-2.safetensors"}, DEQUANTIZED["mxfp8"])


@pytest.mark.parametrize(
    "name",
    [
        "EngramGate",
        "HyperConnection",
        "HyperConnection.learned_norm",
        "HyperHead",
        "HyperHead.learned_norm",
        "NgramEmbedding",
    ],
)
def test_a_state_dict_gives_the_same_outputs(name):
    stored = torch.load(DATA / "modules" / f"{name}.pt")
    module = getattr(nn, name.partition(".")[0])(*stored["arguments"], **stored["keywords"])
    module.load_state_dict(stored["state_dict"])
    outputs = module(*stored["inputs"])
    torch.testing.assert_close(outputs if isinstance(outputs, tuple) else (outputs,), stored["outputs"])


def test_golden_files_are_judged(tmp_path):
    def compare():
        result = CliRunner().invoke(app, ["golden", "compare", f"--directory={folder}"])
        return result.exit_code, result.stdout.splitlines()[-1]

    folder = shutil.copytree(DATA / "golden", tmp_path / "golden")
    assert compare() == (0, "3 passed, 0 failed")
    for result in folder.glob("*/*/*.result.bin"):
        result.write_bytes(result.read_bytes()[::-1])
    assert compare() == (1, "0 passed, 3 failed")


@pytest.mark.parametrize(
    ("cluster", "worse"),
    [
        ("a5", {"time_us": 20}),
        ("cpu-amd-epyc-avx2-2t", {"time_us": 200, "share_of_copy": 0.4}),
        ("cuda-sim", {"counts": {"global_read_bytes": 1024}}),
    ],
)
def test_a_baseline_judges_a_result(cluster, worse):
    stored = baselines.read(DATA / "baselines.jsonl")[f"{cluster}/cast/call[size=1,]"]
    verdicts = [baselines.judge(record, stored, baselines.Margins(0.05, 0.8)) for record in (stored, stored | worse)]
    assert [(verdict.mark, verdict.ratio) for verdict in verdicts] == [("=", 1), ("--", 2)]


def test_a_memory_profile_is_read():
    peaks = memory_profiles.read(DATA / "memory-profile.json", "cpu")
    assert peaks == {"quant/test_it.py::test_big": 199.8, "quant/test_it.py::test_small": 0}


def test_a_benchmark_report_is_read():
    shares = reports.shares_by_operator(reports.read([DATA / "bench.json"]))
    expected = {"ops-tilelang": 1.78007, "eager PyTorch": 1.78007 / 2.27582}
    assert shares == {"expand_to_mhc_forward": pytest.approx(expected, rel=1e-5)}
