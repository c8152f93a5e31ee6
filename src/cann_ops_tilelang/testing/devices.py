"""Finding the machine's devices, and making sure that a back end starts."""

import os
import re
import shutil
import subprocess
import sys

import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends.cuda.launch import LEAST_CAPABILITY
from cann_ops_tilelang.evaluation import targets

VISIBLE = {"ascend": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}
"""The variables that choose the devices of a process."""

_START_SECONDS = 180
_START = """
import sys, torch
from cann_ops_tilelang.evaluation.targets import running_on
with running_on(sys.argv[1]) as device:
    if torch.ones(64, device=device).sum().item() != 64:
        sys.exit("it adds wrongly")
print("it works")
"""


def has_npu_driver() -> bool:
    """Tell whether this machine is meant to have an NPU, working or not."""
    return os.path.exists("/dev/davinci_manager")


def lack(backend: str) -> str:
    """Return why this machine is not meant to run a back end, or nothing if it is."""
    if backend == "ascend" and not has_npu_driver():
        return "needs an Ascend device, and this machine has no driver for one"
    if backend == "cuda" and not (
        config.is_cuda_available() and torch.cuda.get_device_capability() >= LEAST_CAPABILITY
    ):
        return "needs an NVIDIA GPU of sm_80 or later, and PyTorch sees none"
    return ""


def of(backend: str) -> list[str]:
    """Return a back end's devices, as its variable in `VISIBLE` names them."""
    if backend == "ascend":
        return npus()
    listed = re.findall(r"[^,\s]+", os.environ.get(VISIBLE["cuda"], ""))
    return listed or [str(index) for index in range(max(torch.cuda.device_count(), 1))]


def npus() -> list[str]:
    """Return the devices that `ASCEND_RT_VISIBLE_DEVICES` lists, else those of `npu-smi`, else device 0."""
    if listed := re.findall(r"\d+", os.environ.get(VISIBLE["ascend"], "")):
        return listed
    if shutil.which("npu-smi"):
        report = subprocess.run(["npu-smi", "info", "-l"], capture_output=True, text=True).stdout
        listed = re.findall(r"NPU ID\s*:\s*(\d+)", report)
    return listed or ["0"]


def faults(backend: str) -> list[str]:
    """Return why a back end cannot run on this machine, with a line for each device that does not start."""
    if backend in VISIBLE:
        kind = "NPU" if backend == "ascend" else "GPU"
        return [f"{kind} {each} does not start: {reason}" for each in of(backend) if (reason := _fault(backend, each))]
    try:
        with targets.running_on(backend):
            return []
    except (RuntimeError, ValueError) as error:
        return [str(error)]


def _fault(backend: str, device: str) -> str:
    """Try the device in a process of its own: a faulty one may hang or crash, and a sound one must not be held."""
    command, environment = [sys.executable, "-c", _START, backend], os.environ | {VISIBLE[backend]: device}
    try:
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no answer in {_START_SECONDS} s"
    last_lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
    # Where SIGCHLD is ignored every status reads as 0.
    return last_lines[-1] if result.returncode or "it works" not in result.stdout else ""
