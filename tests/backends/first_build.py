"""A program that builds its first kernels under hard conditions, and prints what that changed in its process."""

import ctypes
import faulthandler
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import cann_ops_tilelang as ops

libc = ctypes.CDLL(None)


def native_handler(number):
    action = ctypes.create_string_buffer(256)
    libc.sigaction(number, None, action)
    return action.raw[:8]


def state():
    libc.getenv.restype = ctypes.c_char_p
    return {
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, warnings.showwarning),
        "handlers": [(signal.getsignal(number), native_handler(number)) for number in range(1, 32)],
        "environment": (dict(os.environ), libc.getenv(b"COLUMNS")),
        "path": list(sys.path),
        "warnings": list(warnings.filters),
        "logging": (list(logging.root.handlers), logging.root.level),
        "interpreter": (sys.getdlopenflags(), sys.getrecursionlimit(), ctypes.CDLL.__init__),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "threads": threading.enumerate(),
        "files": (os.listdir(), os.path.isdir(home := os.environ["HOME"]) and os.listdir(home)),
        "readline": sys.modules.get("readline", "not imported"),
    }


def call():
    weight = torch.full((4, 256), 3.0, dtype=torch.bfloat16)
    if not (ops.engram_fused_weight(weight, weight) == 9).all():
        sys.exit("the result is wrong")


def interrupted_call(function, file):
    """Press Ctrl-C when this function starts."""

    def press(frame, event, argument):
        if event == "call" and frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(press)
    try:
        call()
    except KeyboardInterrupt:
        return
    sys.exit(f"Ctrl-C in {function} of {file} was lost")


faulthandler.enable()
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
before = state()
if sys.argv[1] == "interrupted":
    interrupted_call("_open_lock", "cache_files.py")
    interrupted_call("<module>", "tilelang/autotuner/tuner.py")
    interrupted_call("load", "cpu/dialect.py")
    interrupted_call("lower", "tilelang/engine/lower.py")
    interrupted_call("_checksums", "cache_files.py")
    call()
else:
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()
    with ops.simulate("cuda"):
        call()
logging.getLogger("tilelang").info("as TileLang's JIT does at each build")
print([name for name, value in state().items() if value != before[name]])
