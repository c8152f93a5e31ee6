"""Finding the machine's NPUs, and making sure that a back end starts."""

import os
import re
import shutil
import subprocess
import sys

from cann_ops_tilelang.evaluation import targets

VISIBLE_NPUS = "ASCEND_RT_VISIBLE_DEVICES"

_START_SECONDS = 180
_START = """
import torch
from cann_ops_tilelang.evaluation.targets import running_on
with running_on("ascend") as device:
    assert torch.ones(64, device=device).sum().item() == 64, "it adds wrongly"
"""


def has_npu_driver() -> bool:
    """Tell whether this machine is meant to have an NPU, working or not."""
    return os.path.exists("/dev/davinci_manager")


def npus() -> list[str]:
    """Return the devices that `ASCEND_RT_VISIBLE_DEVICES` lists, else those of `npu-smi`, else device 0."""
    if listed := re.findall(r"\d+", os.environ.get(VISIBLE_NPUS, "")):
        return listed
    if shutil.which("npu-smi"):
        report = subprocess.run(["npu-smi", "info", "-l"], capture_output=True, text=True).stdout
        listed = re.findall(r"NPU ID\s*:\s*(\d+)", report)
    return listed or ["0"]


def faults(backend: str) -> list[str]:
    """Return why a back end cannot run on this machine, with a line for each device that does not start."""
    if backend == "ascend":
        return [f"NPU {npu} does not start: {reason}" for npu in npus() if (reason := _npu_fault(npu))]
    try:
        with targets.running_on(backend):
            return []
    except (RuntimeError, ValueError) as error:
        return [str(error)]


def _npu_fault(npu: str) -> str:
    """Try the device in a process of its own: a faulty one may hang or crash, and a sound one must not be held."""
    command, environment = [sys.executable, "-c", _START], os.environ | {VISIBLE_NPUS: npu}
    try:
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no answer in {_START_SECONDS} s"
    last_lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
    return last_lines[-1] if result.returncode else ""
