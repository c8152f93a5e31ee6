"""Golden files: a case's inputs and expected outputs as raw bytes, for a kernel that runs elsewhere.

`docs/checking.md` describes the format.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor

from cann_ops_tilelang.evaluation import checking, compare, files
from cann_ops_tilelang.evaluation.case import Case, map_tensors, tensors
from cann_ops_tilelang.evaluation.cases import OPERATORS

VERSION = 1
MANIFEST = "manifest.json"


def default_directory() -> Path:
    """Return a folder that is the same from every working directory."""
    folder = platformdirs.user_data_path("ops-tilelang") / "golden"
    if not folder.is_absolute():
        raise ValueError("this user has no home folder, so name one for the golden files with --directory")
    return folder


def generate(case: Case, directory: Path, seed: int) -> Path:
    """Write one case's folder, and remove the results of an earlier run from it. No other file is touched."""
    operator, arguments = case.operator, case.arguments(seed)
    expected = checking.expected_outputs(operator, arguments)
    inputs = {name: tensor for name, tensor in tensors(arguments) if not operator.overwrites(name)}
    outputs = {name: tensor for name, tensor in expected.items() if tensor is not None}

    folder = directory / operator.name / _as_name(case.label)
    for name in outputs:
        (folder / _result_file(name)).unlink(missing_ok=True)
    manifest = {
        "version": VERSION,
        "operator": operator.name,
        "case": case.label,
        "dtype": case.dtype,
        "seed": seed,
        "tolerance": operator.on_matrix_unit(case.dtype == "bf16").tolerance,
        "arguments": map_tensors(lambda name, _: {"tensor": name}, arguments),
        "inputs": {name: _write(folder / f"{name}.input.bin", tensor) for name, tensor in inputs.items()},
        "outputs": {
            name: _write(folder / f"{name}.expected.bin", tensor)
            | {"result": _result_file(name), "partials": name in operator.partials}
            for name, tensor in outputs.items()
        },
    }
    # Last, and with the files' checksums, so that an interrupted run cannot leave a case that looks whole.
    files.replace(folder / MANIFEST, json.dumps(manifest, indent=2, default=_dtype_name).encode())
    return folder


def folders(directory: Path, operators: list[str]) -> list[Path]:
    """Return the case folders of these operators, or of all. An operator that is named must have some."""
    found = []
    for name in operators or OPERATORS:
        own = sorted(path for path in (directory / name).glob("*") if path.is_dir())
        if operators and not own:
            raise ValueError(f"{directory} has no golden files for {name}; run `golden generate` first")
        found += own
    return found


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a case's manifest, or raise `ValueError` with the reason that it cannot be used."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    version = manifest.get("version") if isinstance(manifest, dict) else None
    if version != VERSION:
        raise ValueError(f"{path} has version {version!r}, and this release reads version {VERSION}")
    return manifest


def is_selected(folder: Path, dtype: str | None, matching: str) -> bool:
    """Tell whether a case has this dtype, and a label that holds `matching`, by the rule of `cases.checks`."""
    try:
        manifest = read_manifest(folder)
        return dtype in (None, manifest["dtype"]) and matching in f"{manifest['case']},"
    except (ValueError, KeyError):  # it may be such a case, and must then fail the run
        return _as_name(matching) in f"{folder.name},"


def faults(folder: Path) -> list[str]:
    """Judge the results in a case's folder, and return all that is wrong."""
    manifest = read_manifest(folder)
    try:
        operator, outputs = OPERATORS[manifest["operator"]], manifest["outputs"]
        operator = operator.on_matrix_unit(manifest["dtype"] == "bf16")
        for entry in manifest["inputs"].values():
            _read_checked(folder, entry)
        found = [] if outputs else ["the manifest lists no output"]
        for name, entry in outputs.items():
            expected = _tensor(_read_checked(folder, entry), entry, entry["shape"])
            try:
                actual = _read_result(folder, entry, expected)
            except ValueError as error:
                found.append(f"{name}: {error}")
            else:
                found.append(compare.judge(operator, manifest["arguments"], name, actual, expected))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / MANIFEST} is malformed ({error!r}); generate it again") from error
    return [fault for fault in found if fault]


def _read_result(folder: Path, entry: dict[str, Any], expected: Tensor) -> Tensor:
    path = folder / entry["result"]
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the result {path}: {error.strerror}") from error
    shape = list(expected.shape)
    if entry["partials"] and data:  # the kernel chooses how many
        shape[0] = max(len(data) // expected[0].nbytes, 1)
    size = torch.Size(shape).numel() * expected.itemsize
    if len(data) != size:
        raise ValueError(f"{path.name} has {len(data)} bytes, expected {size}")
    return _tensor(data, entry, shape)


def _read_checked(folder: Path, entry: dict[str, Any]) -> bytes:
    path = folder / entry["file"]
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if hashlib.sha256(data).hexdigest() != entry["sha256"]:
        raise ValueError(f"{path} is not as it was generated; generate it again")
    return data


def _tensor(data: bytes, entry: dict[str, Any], shape: list[int]) -> Tensor:
    dtype = getattr(torch, entry["dtype"])
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.view(shape[::-1]).T if entry["order"] == "column-major" else flat.view(shape)


def _write(path: Path, tensor: Tensor) -> dict[str, Any]:
    is_column_major = tensor.ndim == 2 and not tensor.is_contiguous() and tensor.T.is_contiguous()
    data = compare.bits(tensor.T if is_column_major else tensor).numpy().tobytes()
    files.replace(path, data)
    return {
        "file": path.name,
        "dtype": _dtype_name(tensor.dtype),
        "shape": list(tensor.shape),
        "order": "column-major" if is_column_major else "row-major",
        "sha256": hashlib.sha256(data).hexdigest(),
    }


def _as_name(label: str) -> str:
    return re.sub(r"[^\w.=,-]", "_", label)


def _result_file(name: str) -> str:
    return f"{name}.result.bin"


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
