"""The kernel cache's entries: damage, failures, eviction and sharing."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import cann_ops_tilelang
from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cache
from cann_ops_tilelang.evaluation import targets

CALL = """
import sys, torch, cann_ops_tilelang as ops
for width in map(int, sys.argv[1:]):
    assert ops.engram_fused_weight(torch.ones(4, width), torch.ones(4, width)).all()
print("tilelang" in sys.modules)
"""
HASH = "0" * 24
KIB = 1024


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "caché with spaces"
    monkeypatch.setenv("OPS_TILELANG_CACHE_DIR", str(path))
    return path


def write_library(entry):
    (entry / "library").write_bytes(b"code")


def write_100_kib(entry):
    (entry / "library").write_bytes(bytes(100 * KIB))


def fetch(build=write_library, name="kernel"):
    with cache.fetch(f"cpu-{name}", {}, build) as entry:
        assert (entry / "library").read_bytes() in (b"code", bytes(100 * KIB))
        return entry


def names():
    return [entry.name.split("-")[1] for entry in cache.entries()]


def test_importing_builds_and_loads_nothing(folder, python):
    script = "import sys, cann_ops_tilelang; print({'tilelang', 'torch._dynamo', 'torch_npu'} & set(sys.modules))"
    assert python("-c", script, CXX="/no/such/compiler").stdout == "set()\n"
    assert not folder.exists()


@pytest.mark.level(1)
def test_processes_share_a_cold_cache_and_then_need_no_tilelang(folder, python):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: python("-c", CALL, 1), range(3)))
    assert sorted(result.stdout for result in results) == ["False\n", "False\n", "True\n"], results
    assert python("-c", CALL, 2, 77, 9000).stdout == "False\n"
    (entry,) = folder.iterdir()

    library = entry / "kernel.so"
    library.write_bytes(library.read_bytes()[:5000])  # loading this would crash the process
    assert python("-c", CALL, 1).stdout == "True\n"


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "library").write_bytes(b"cod3"),
        lambda entry: (entry / "library").unlink(),
        lambda entry: (entry / "checksums.json").write_bytes(b"\xff{"),
        lambda entry: (entry / "checksums.json").write_bytes(b"{}"),
        lambda entry: (entry / "checksums.json").unlink(),
    ],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    entry, builds = fetch(), []
    assert fetch(pytest.fail) == entry
    damage(entry)
    assert fetch(lambda new: builds.append(write_library(new))) == entry
    assert (len(builds), list(folder.iterdir())) == (1, [entry])


def test_a_failed_build_leaves_nothing(folder):
    def fail_halfway(entry):
        write_library(entry)
        assert cache.entries() == []  # as it would stay if the process were killed here
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch(fail_halfway)
    assert list(folder.iterdir()) == []
    assert [fetch()] == cache.entries()


def test_an_entry_of_the_first_format_is_not_trusted_but_is_evicted(folder, monkeypatch):
    old = folder / f"cpu-kernel-{hashlib.sha256(b'[]').hexdigest()[:24]}"
    old.mkdir(parents=True)
    (old / "library").write_bytes(b"cod3")
    (old / "checksums.json").write_text(json.dumps({"library": hashlib.sha256(b"cod3").hexdigest()}))
    Path(f"{old}.lock").touch()
    monkeypatch.setenv("OPS_TILELANG_CACHE_LIMIT_MIB", "0.00001")
    assert [fetch()] == list(folder.iterdir())


def test_only_a_build_is_announced_and_not_on_the_standard_output(folder, capfd, monkeypatch):
    for name in ("RANK", "OPS_TILELANG_QUIET"):
        monkeypatch.delenv(name, raising=False)
    fetch()
    fetch()
    line = "building the kernel cpu-{}, which is then cached for next time\n"
    assert capfd.readouterr() == ("", "ops-tilelang: " + line.format("kernel"))
    monkeypatch.setenv("RANK", "3")
    fetch(name="other")
    assert capfd.readouterr() == ("", "ops-tilelang (rank 3): " + line.format("other"))
    monkeypatch.setenv("OPS_TILELANG_QUIET", "1")
    fetch(name="third")
    assert capfd.readouterr() == ("", "")


def test_a_build_needs_no_standard_error(folder, capsys, monkeypatch):
    with open(os.devnull, "w") as closed:
        pass
    for name, stream in (("closed", closed), ("none", None)):
        with monkeypatch.context() as context:
            context.setattr("sys.stderr", stream)
            fetch(name=name)
    assert (names(), capsys.readouterr().out) == (["closed", "none"], "")


def test_an_unusable_folder_is_named(folder):
    folder.write_text("a file")
    with pytest.raises(RuntimeError, match="OPS_TILELANG_CACHE_DIR"):
        fetch()


def test_with_compilation_off_only_intact_entries_are_served(folder, monkeypatch):
    entry = fetch()
    monkeypatch.setenv("OPS_TILELANG_NO_COMPILE", "1")
    assert fetch(pytest.fail) == entry
    (entry / "library").write_bytes(b"cod3")
    with pytest.raises(RuntimeError, match="the kernel cpu-kernel is not in the cache"):
        fetch(pytest.fail)


@pytest.mark.parametrize("target", ["cpu", "ascend-sim", "cuda-sim"])
def test_with_compilation_off_a_call_names_its_kernel_and_writes_nothing(folder, target):
    config.set_compilation_allowed(False)
    x_grad, backend = torch.zeros(2, 128), target.removesuffix("-sim")
    message = rf"mhc.{backend}.expand.expand_backward\(float32, 13.*OPS_TILELANG_NO_COMPILE.*ops-tilelang warmup"
    with targets.running_on(target), pytest.raises(RuntimeError, match=message):
        cann_ops_tilelang.expand_to_mhc_backward(torch.ones(2, 13, 128), x_grad)
    assert not x_grad.any()
    assert not folder.exists()


def test_the_switch_takes_only_a_bool():
    with pytest.raises(TypeError, match="allowed must be a bool, got str"):
        config.set_compilation_allowed("no")


class TestEviction:
    @pytest.fixture(autouse=True)
    def _room_for_three(self, folder, monkeypatch):
        monkeypatch.setenv("OPS_TILELANG_CACHE_LIMIT_MIB", "0.3")

    def fill(self, *names):
        for time, name in enumerate(names):
            os.utime(fetch(write_100_kib, name) / "checksums.json", (time, time))

    def test_the_least_recently_used_go(self):
        self.fill("a", "b", "c")
        fetch(pytest.fail, "a")
        fetch(write_100_kib, "d")
        assert names() == ["a", "c", "d"]
        assert 300 * KIB < cache.size() <= cache.size_limit()

    def test_an_entry_that_is_being_loaded_stays(self):
        with cache.fetch("cpu-a", {}, write_100_kib):
            self.fill("a", "b", "c", "d")
        assert names() == ["a", "c", "d"]

    def test_what_killed_builds_left_goes_and_a_running_build_stays(self, folder):
        def slow_build(partial):
            write_library(partial)
            os.utime(partial, (0, 0))
            fetch(name="other")
            assert Path(partial.with_suffix("").with_suffix(".lock")).exists()

        for dead in (f"cpu-a-{HASH}.01234567.partial", f"cpu-b-{HASH}.01234567.partial"):
            (folder / dead).mkdir(parents=True)
            if dead.startswith("cpu-a"):
                write_library(folder / dead)
                (folder / dead / "checksums.json").touch()
            os.utime(folder / dead, (0, 0))
        (folder / f"cpu-a-{HASH}.lock").touch()
        fetch(slow_build)
        assert (names(), sorted(folder.iterdir())) == (["kernel", "other"], cache.entries())

    def test_no_other_file_is_touched(self, folder, tmp_path):
        self.fill("a")
        (entry,) = cache.entries()
        outside = shutil.copytree(entry, tmp_path / "outside")
        (folder / f"cpu-link-{HASH}").symlink_to(outside)
        shutil.copytree(entry, folder / "backup")
        others = [entry / "notes", folder / "poetry.lock", folder / f"cpu-x-{HASH}.lock", folder / "x.partial/data"]
        for file in (*others, folder / f"cpu-y-{HASH}/checksums.json"):
            file.parent.mkdir(exist_ok=True)
            file.write_text(json.dumps({"../poetry.lock": "0" * 64}))
        before = {path for path in tmp_path.rglob("*") if path.is_file()}
        for name in "bcde":
            fetch(write_100_kib, name)
        assert {path for path in before if not path.exists()} == {entry / "library", entry / "checksums.json"}

    def test_readers_and_builders_survive_each_others_evictions(self, monkeypatch):
        monkeypatch.setenv("OPS_TILELANG_CACHE_LIMIT_MIB", "0.0002")
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda step: fetch(name=str(step * step % 11)), range(300)))
        fetch(name="last")
        assert len(list(cache.directory().iterdir())) == 2

    @pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "1G"])
    def test_a_bad_limit_is_refused_before_the_build(self, monkeypatch, text):
        monkeypatch.setenv("OPS_TILELANG_CACHE_LIMIT_MIB", text)
        with pytest.raises(ValueError, match=f"OPS_TILELANG_CACHE_LIMIT_MIB must be a positive number.*{text}"):
            fetch(pytest.fail)


def test_a_file_system_without_locks_still_caches(folder, monkeypatch):
    def refuse(*arguments):
        raise OSError("no locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert fetch() == fetch(pytest.fail)


class TestWithoutAHome:
    @pytest.fixture
    def private(self, tmp_path, monkeypatch):
        for name in ("OPS_TILELANG_CACHE_DIR", "XDG_CACHE_HOME"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HOME", "/dev/null/home")
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        return tmp_path / f"ops-tilelang-{os.geteuid()}"

    def test_kernels_go_to_a_private_folder(self, private):
        assert (fetch().parent, private.stat().st_mode & 0o777) == (private, 0o700)

    def test_a_folder_that_others_can_write_is_not_used(self, private):
        fetch()
        private.chmod(0o777)
        with pytest.raises(RuntimeError, match="set OPS_TILELANG_CACHE_DIR"):
            fetch()


@contextmanager
def as_user(number, umask=0o022):
    outer = os.umask(umask)
    os.seteuid(number)
    try:
        yield
    finally:
        os.seteuid(0)
        os.umask(outer)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
class TestSeveralUsers:
    @pytest.fixture(params=[0o777, 0o1777], ids=["open", "sticky"], autouse=True)
    def shared(self, request, monkeypatch):
        with tempfile.TemporaryDirectory() as name:  # others cannot enter pytest's folders
            os.chmod(name, request.param)
            monkeypatch.setenv("OPS_TILELANG_CACHE_DIR", name)
            yield Path(name)

    def test_one_builds_for_both_and_the_cache_may_be_read_only(self, shared):
        with as_user(1001):
            entry = fetch()
        shared.chmod(0o555)
        with as_user(1002):
            assert fetch(pytest.fail) == entry

    @pytest.mark.parametrize("obstacle", ["private entry", "damaged entry", "private lock"])
    def test_what_another_user_left_is_in_no_ones_way(self, obstacle):
        with as_user(1001, umask=0o022 if obstacle == "damaged entry" else 0o077):
            entry = fetch()
            if obstacle == "damaged entry":
                (entry / "library").write_bytes(b"cod3")
            if obstacle == "private lock":
                shutil.rmtree(entry)
                Path(f"{entry}.lock").touch()
        with as_user(1002):
            assert fetch() == fetch(pytest.fail)

    def test_each_evicts_only_what_it_may(self, monkeypatch):
        monkeypatch.setenv("OPS_TILELANG_CACHE_LIMIT_MIB", "0.00001")
        for user, name in ((1001, "a"), (1002, "b"), (1002, "c")):
            with as_user(user):
                fetch(name=name)
        assert names() == ["a", "c"]
