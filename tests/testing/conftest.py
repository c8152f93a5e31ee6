import subprocess
import sys

import pytest

HARNESS = "-p", "cann_ops_tilelang.testing", "-p", "no:cacheprovider", "--import-mode=importlib", "--strict-markers"


@pytest.fixture
def project(pytester, monkeypatch):
    """A project that uses the harness. `write` adds a file, and `run` runs pytest on it."""
    for variable in ("OPS_TILELANG_TEST_LEVEL", "ASCEND_RT_VISIBLE_DEVICES", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(variable, raising=False)
    # A run in this process would take a module of our own tests for the project's file of the same path.
    for module in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        monkeypatch.delitem(sys.modules, module)
    pytester.makeini("[pytest]\nfilterwarnings = ignore::pytest.PytestAssertRewriteWarning")

    class Project:
        path = pytester.path

        def write(self, name, text):
            file = self.path / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            return file

        def run(self, *arguments):
            return pytester.runpytest_inprocess(*HARNESS, *arguments)

        def ran(self, *arguments):
            """Return the names of the tests that passed."""
            passed, _, failed = self.run(*arguments).reprec.listoutcomes()
            assert not failed
            return sorted(report.nodeid.partition("::test_")[2] for report in passed)

        def start(self, *arguments, **options):
            command = [sys.executable, "-m", "pytest", *HARNESS, *arguments]
            return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)

    return Project()


@pytest.fixture(autouse=True)
def _keep_the_kernel_cache(monkeypatch):
    """pytester moves the home folder, and the cache with it."""
    from cann_ops_tilelang.backends import cache

    monkeypatch.setenv("OPS_TILELANG_CACHE_DIR", str(cache.directory()))
