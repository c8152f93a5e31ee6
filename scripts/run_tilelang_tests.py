#!/usr/bin/env python
"""Runs TileLang's own device tests, unchanged, in a simulator, and reports the pass rate and each failure's cause.

The tests come from TileLang's source archive, which pip fetches into a folder outside the repository. Of each test
function, the first variant that is not skipped runs, or more with --variants, each in a process of its own. The
attention examples need einops.
"""

import argparse
import collections
import functools
import importlib.metadata
import inspect
import json
import operator
import os
import resource
import signal
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import platformdirs
import pytest
import torch
from _pytest.runner import runtestprotocol
from pretended_device import pretended

from cann_ops_tilelang import simulate
from cann_ops_tilelang.backends.simulator import driver, function
from cann_ops_tilelang.backends.simulator.fault import SimulatorFault

SUITES = {
    # The examples come last, because FlashMLA's module `testing` would hide the folder.
    "ascend": ["testing/ascend/language", "testing/ascend/layout", "examples/ascend"],
    "cuda": ["testing/python/language", "examples/gemm", "examples/flash_attention"],
}

# pytest's options for the tests of PTO, TileLang's other target for Ascend, which the simulator does not run.
WITHOUT_PTO = ["-m", "not pto", "--ignore", "testing/ascend/language/pto"]

# Arguments that replace those of a module's function, where a test's own would take two cores too long.
SHRUNK: dict[str, dict[str, Any]] = {
    "example_gqa_bwd.main": {"H": 4, "groups": 2},
    "example_gqa_bwd_tma_reduce_varlen.main": {"H": 4, "groups": 2},
    "example_gqa_fwd_bshd.main": {"heads": 4, "groups": 2, "seq_len": 256},
    "example_gqa_fwd_varlen.main": {"batch": 2, "heads": 16, "q_seqlen": 192, "k_seqlen": 192},
    "example_mha_bwd_bhsd.main": {"H": 2, "N_CTX": 256},
    "example_mha_bwd_bshd.main": {"H": 2, "N_CTX": 256},
    "example_mha_fwd_bshd.main": {"heads": 2},
    "example_mha_fwd_varlen.main": {"batch": 2, "heads": 2, "seq_len": 256},
    "example_gemm_intrinsics.main": {"M": 256, "N": 256, "K": 256},
    "test_tilelang_language_int64._select_int64_stress_n": {"target_n": 1 << 16},
}
# The same for a tuple of sizes in the body of a test.
SHRUNK_TUPLES = {"test_gqa": {(8192, 32, 8192, 128): (512, 8, 1024, 128)}}
# Modules whose `_same_device` refuses tensors that are not on an NPU, and does nothing else.
DEMAND_AN_NPU = {"deepgemm.api"}


def fetch(folder: Path) -> Path:
    """Return the root of the installed TileLang's tests and examples. Its package is left in the archive."""
    version = importlib.metadata.version("tilelang")
    root, archive = folder / f"tilelang-{version}", folder / f"tilelang-{version}.tar.gz"
    if not root.exists():
        if not archive.exists():
            download = ["download", "--no-deps", "--no-binary", "tilelang", f"tilelang=={version}", "-d", str(folder)]
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        wanted = f"{root.name}/testing/", f"{root.name}/examples/"
        with tarfile.open(archive) as files, tempfile.TemporaryDirectory(dir=folder) as partial:
            files.extractall(partial, (each for each in files if each.name.startswith(wanted)), filter="data")
            Path(partial, root.name).rename(root)
    return root


def shrunk(original: Callable[..., Any], sizes: dict[str, Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return original(**inspect.signature(original).bind_partial(*arguments, **keywords).arguments | sizes)

    return call


def warm_up(backend: str) -> None:
    """Do once what would cost each test's process seconds."""
    torch.testing.assert_close(0, 0)  # it imports much of PyTorch
    importlib.import_module(f"cann_ops_tilelang.backends.{backend}.launch").Program.model.library()


def function_of(test: str) -> str:
    return test.partition("[")[0]


def cause_of(error: BaseException) -> str:
    if isinstance(error, SimulatorFault):
        return f"{error.kind}: {error.detail}"
    return f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0][:160]}"


class Runner:
    """A pytest plugin that takes the place of its loop over the tests."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.results: list[dict[str, Any]] = []
        self.uncollected: list[str] = []
        self._error: BaseException | None = None
        earlier = (result for file in options.earlier for result in json.loads(file.read_text()))
        self._settled = {function_of(each["test"]): each for each in earlier if each["outcome"] != "failed"}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.uncollected.append(f"{report.nodeid}: {report.longreprtext.splitlines()[-1]}")

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        self._error = self._error or (call.excinfo and call.excinfo.value)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        for name, sizes in SHRUNK.items():
            module, attribute = name.split(".")
            if hasattr(sys.modules.get(module), attribute):  # both suites have an example_gqa_bwd
                setattr(sys.modules[module], attribute, shrunk(getattr(sys.modules[module], attribute), sizes))
        for module in DEMAND_AN_NPU & sys.modules.keys():
            sys.modules[module]._same_device = lambda *tensors: None
        functions = collections.defaultdict(list)
        for item in session.items:
            if sizes := SHRUNK_TUPLES.get(item.name):
                code = item.obj.__code__
                item.obj.__code__ = code.replace(co_consts=tuple(sizes.get(each, each) for each in code.co_consts))
            functions[function_of(item.nodeid)].append(item)
        for name, variants in list(functions.items())[self.options.first :: self.options.every]:
            self.results.append(self._settled.get(name) or self._function(variants))
            if self.options.json:
                self.options.json.write_text(json.dumps(self.results, indent=1))
        return True

    def _function(self, variants: list[pytest.Item]) -> dict[str, Any]:
        """Return the result of the first variant that fails, or else of the last that passes."""
        passed: list[dict[str, Any]] = []
        for item in variants:
            if (result := self._isolated(item))["outcome"] == "passed":
                passed.append(result)
            if result["outcome"] == "failed" or len(passed) == self.options.variants:
                break
        if passed and result["outcome"] != "failed":
            result = functools.reduce(operator.or_, passed)
        result["passed variants"] = len(passed)
        print(result["outcome"], result["test"], result.get("cause", ""), file=sys.__stdout__, flush=True)
        return result

    def _isolated(self, item: pytest.Item) -> dict[str, Any]:
        """Run a test in a child, which reports as it goes, since it may be killed."""
        result: dict[str, Any] = {"test": item.nodeid, "outcome": "failed"}
        with tempfile.TemporaryFile("w+") as notes, tempfile.TemporaryDirectory() as cache:
            if not (child := os.fork()):
                try:
                    os.environ["OPS_TILELANG_CACHE_DIR"] = cache  # hundreds of kernels would crowd the user's
                    self._run(item, notes)
                finally:
                    os._exit(0)
            _, status, usage = os.wait4(child, 0)
            notes.seek(0)
            for line in notes:
                result |= json.loads(line)
        if os.WIFSIGNALED(status):
            end = signal.Signals(os.WTERMSIG(status))
            is_slow = end in (signal.SIGXCPU, signal.SIGALRM)
            result["cause"] = f"too large: over {self.options.seconds} s" if is_slow else f"crash: {end.name}"
        return result | {"seconds": round(usage.ru_utime + usage.ru_stime, 1)}

    def _run(self, item: pytest.Item, notes: IO[str]) -> None:
        def note(**facts: Any) -> None:
            print(json.dumps(facts), file=notes, flush=True)

        def watch(owner: Any, name: str, **facts: Any) -> None:
            original = getattr(owner, name)
            setattr(owner, name, lambda *arguments, **keywords: (note(**facts), original(*arguments, **keywords))[1])

        resource.setrlimit(resource.RLIMIT_CPU, (self.options.seconds, self.options.seconds + 10))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.alarm(20 * self.options.seconds)
        watch(sys.modules["tilelang.jit"], "cached", compiles=True)
        watch(function.Function, "__init__", builds=True)
        watch(driver.Program, "__init__", launches=True)
        outcomes = {report.outcome for report in runtestprotocol(item, log=False)}
        if "failed" in outcomes:
            note(cause=cause_of(self._error) if self._error else "passed, but was expected to fail")
            note(message=str(self._error)[:2000], source=getattr(self._error, "source", None))
        else:
            note(outcome="skipped" if "skipped" in outcomes else "passed")


def report(runner: Runner, suites: list[str]) -> Iterator[str]:
    ran = [result for result in runner.results if result["outcome"] != "skipped"]
    # A test that expects TileLang to refuse its kernel builds none. One that fails while it tries to counts.
    counted = [each for each in ran if "builds" in each or ("compiles" in each and each["outcome"] == "failed")]

    def rate(results: list[dict[str, Any]]) -> str:
        passed = sum(result["outcome"] == "passed" for result in results)
        return f"{passed} of {len(results)} ({passed / max(len(results), 1):.0%})"

    yield f"\n{len(runner.results)} test functions: {len(runner.results) - len(ran)} skip themselves on this device."
    if runner.options.variants > 1:
        yield f"{sum(result['passed variants'] for result in ran)} variants pass."
    yield f"Of those that build a kernel, {rate(counted)} pass."
    yield f"Of those that also launch one, {rate([each for each in counted if 'launches' in each])} pass."
    for suite in suites:
        yield f"  {suite}: {rate([each for each in counted if each['test'].startswith(suite)])}"
    causes = collections.defaultdict(list)
    for result in ran:
        if result["outcome"] == "failed":
            causes[result["cause"] + ("" if result in counted else " (builds no kernel)")].append(result["test"])
    for cause, tests in sorted(causes.items()):
        yield "\n    ".join([cause, *tests])
    yield from (f"not collected: {line}" for line in runner.uncollected)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=SUITES)
    parser.add_argument("paths", nargs="*", help="folders, files or tests in the archive, in place of the usual ones")
    parser.add_argument("-k", default="", help="pytest's selection by name")
    parser.add_argument("--every", type=int, default=1, help="run only every n-th test function, in file order")
    parser.add_argument("--first", type=int, default=0, help="the number of the first test function to run")
    parser.add_argument("--variants", type=int, default=1, help="how many variants of a function run, and must pass")
    parser.add_argument("--seconds", type=int, default=60, help="the processor time that one test may take")
    parser.add_argument("--folder", type=Path, default=platformdirs.user_cache_path("ops-tilelang-tests"))
    parser.add_argument("--json", type=lambda name: Path(name).absolute(), help="a file for each test's result")
    earlier = "such files of earlier runs: what passed or skipped itself there counts, and does not run again"
    parser.add_argument("--earlier", type=Path, nargs="+", default=[], help=earlier)
    options = parser.parse_intermixed_args()
    if min(options.every, options.variants, options.seconds) < 1 or options.first < 0:
        parser.error("--every, --variants and --seconds must be positive, and --first not negative")
    if missing := [file for file in options.earlier if not file.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    options.folder.mkdir(parents=True, exist_ok=True)
    runner, paths = Runner(options), options.paths or SUITES[options.backend]
    os.chdir(fetch(options.folder.absolute()))
    sys.path.append(os.getcwd())  # FlashMLA's tests import from `examples`
    warm_up(options.backend)

    quiet = ["-p", "no:terminal", "-p", "no:cacheprovider", "--assert=plain", "-c", os.devnull, "--rootdir=."]
    with pretended(options.backend), simulate(options.backend):
        status = pytest.main(
            [*paths, "-k", options.k, "--continue-on-collection-errors", *WITHOUT_PTO, *quiet], [runner]
        )
    if not runner.results:
        return status or 1
    print(*report(runner, paths), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
