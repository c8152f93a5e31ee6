import json
import shutil
from pathlib import Path

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation import cases, golden
from cann_ops_tilelang.evaluation.case import Case, everywhere
from cann_ops_tilelang.testing.params import for_case, is_like_a_smoke_test

MX = cases.OPERATORS["dynamic_mx_quant"]
SMALL = Case(MX, everywhere(shape=(8, 32), fmt="e4m3", dtype="fp16"))


def drive(folder):
    """What a foreign driver does, from the manifest alone."""
    manifest = json.loads((folder / "manifest.json").read_text())

    def tensor(entry, data):
        dtype, shape = getattr(torch, entry["dtype"]), entry["shape"]
        flat = (
            torch.frombuffer(bytearray(data), dtype=dtype)
            if data
            else torch.zeros(torch.Size(shape).numel(), dtype=dtype)
        )
        return flat.view(shape) if entry["order"] == "row-major" else flat.view(shape[::-1]).T

    def argument(name, value):
        if isinstance(value, list):
            return (list if name.endswith("_list") else tuple)(argument(name, item) for item in value)
        if isinstance(value, dict) and (entry := manifest["inputs"].get(value["tensor"])):
            return tensor(entry, (folder / entry["file"]).read_bytes())
        if isinstance(value, dict):
            return tensor(manifest["outputs"][value["tensor"]], b"")
        return getattr(torch, value) if name.endswith("dtype") else value

    arguments = {name: argument(name, value) for name, value in manifest["arguments"].items()}
    outputs = cases.OPERATORS[manifest["operator"]].outputs(arguments, getattr(ops, manifest["operator"])(**arguments))
    for name, entry in manifest["outputs"].items():
        stored = outputs[name] if entry["order"] == "row-major" else outputs[name].T
        (folder / entry["result"]).write_bytes(
            stored.flatten().contiguous().view(torch.uint8).numpy().tobytes() if stored.numel() else b""
        )


@pytest.fixture
def folder(tmp_path):
    folder = golden.generate(SMALL, tmp_path, seed=0)
    drive(folder)
    assert golden.faults(folder) == []
    return folder


def driven():
    """Yield each operator's first and last dense case, one with column-major scales, and its last smoke test."""
    for name in cases.OPERATORS:
        dense = [case for case in cases.checks([name]) if case.variant.layout == "dense"]
        by_column = [case for case in dense if "-col" in case.label]
        smoke = [case for case in dense if case.variant.is_smoke_test]
        for case in {case.id: case for case in (dense[0], dense[-1], *by_column[:1], *smoke[-1:])}.values():
            yield for_case(case, level=0 if is_like_a_smoke_test(case) else 1)


@pytest.mark.parametrize(("case", "device"), list(driven()), indirect=["device"])
def test_the_files_hold_all_that_a_driver_needs(case, device, tmp_path):
    folder = golden.generate(case, tmp_path, seed=0)
    drive(folder)
    assert golden.faults(folder) == []


def test_no_two_cases_share_a_folder():
    dense = [case for case in cases.checks() if case.variant.layout == "dense"]
    assert len({(case.operator.name, golden._as_name(case.label)) for case in dense}) == len(dense)


def test_files_of_version_1_are_still_judged(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "data/golden_version_1", tmp_path / "case")
    drive(folder)
    assert golden.faults(folder) == []


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda data: bytes([data[0] + 1]) + data[1:], "1 of 16 elements differ"),
        (lambda data: data[:15], "has 15 bytes, expected 16"),
        (lambda data: data + b"\n", "has 17 bytes, expected 16"),
        (lambda data: b"", "has 0 bytes, expected 16"),
    ],
)
def test_a_wrong_result_fails(folder, change, fault):
    result = folder / "mxscale.result.bin"
    result.write_bytes(change(result.read_bytes()))
    (found,) = golden.faults(folder)
    assert fault in found


def test_generating_again_removes_the_old_results_and_nothing_else(folder, tmp_path):
    other = golden.generate(Case(MX, everywhere(shape=(8, 32), fmt="e4m3")), tmp_path, seed=0)
    drive(other)
    (folder / "driver.log").write_text("mine")
    with (folder / "x.input.bin").open("rb") as in_use:
        before = (folder / "x.input.bin").read_bytes()
        golden.generate(SMALL, tmp_path, seed=1)
        assert in_use.read() == before != (folder / "x.input.bin").read_bytes()
    assert ["cannot read the result" in fault for fault in golden.faults(folder)] == [True, True]
    assert (folder / "driver.log").read_text() == "mine"
    assert golden.faults(other) == []


@pytest.mark.parametrize("name", ["y.expected.bin", "x.input.bin"])
def test_an_overwritten_golden_file_cannot_pass(folder, name):
    for path in (folder / name, folder / "y.result.bin"):
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(ValueError, match=f"{name} is not as it was generated"):
        golden.faults(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_is_read(folder, encoding):
    path = folder / "manifest.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert golden.faults(folder) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest | {"version": 2}, "has version 2, and this release reads version 1"),
        (lambda manifest: [manifest], "has version None"),
        (lambda manifest: {"version": 1}, "malformed"),
    ],
)
def test_an_unusable_manifest_is_named(folder, change, message):
    path = folder / "manifest.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(ValueError, match=message):
        golden.faults(folder)


def test_partial_sums_may_come_in_any_number(tmp_path):
    folder = golden.generate(cases.checks(["engram_gate_bwd"], matching="tokens=1,")[0], tmp_path, seed=0)
    drive(folder)
    result = folder / "grad_w_partial.result.bin"
    whole = result.read_bytes()
    result.write_bytes(bytes(len(whole)) + whole)
    assert golden.faults(folder) == []
    result.write_bytes(whole + whole)
    assert len(golden.faults(folder)) == 1


def test_no_files_are_made_for_an_invalid_call(tmp_path):
    for invalid in (
        everywhere(shape=(2, 32), fmt="e2m1", scale_alg=1),
        everywhere(shape=(2, 32), fmt="e4m3", scale_alg=2),
    ):
        with pytest.raises(ValueError, match="scale_alg"):
            golden.generate(Case(MX, invalid), tmp_path, seed=0)
    assert list(tmp_path.iterdir()) == []
