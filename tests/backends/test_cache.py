import dataclasses
import importlib
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import cann_ops_tilelang
from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cache, compiler, definition
from cann_ops_tilelang.backends.cpu import isa
from cann_ops_tilelang.evaluation import targets

CALL = """
import sys, torch, cann_ops_tilelang as ops
for tokens in map(int, sys.argv[1:]):
    output = torch.empty(tokens, 4, 256)
    ops.expand_to_mhc_forward(torch.ones(tokens, 256), output)
    assert output.all()
print("tilelang" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "caché with spaces"
    monkeypatch.setenv("OPS_TILELANG_CACHE_DIR", str(path))
    return path


def write_library(entry):
    (entry / "library").write_bytes(b"code")


def test_importing_builds_and_loads_nothing(folder, python):
    script = "import sys, cann_ops_tilelang; print({'tilelang', 'torch._dynamo', 'torch_npu'} & set(sys.modules))"
    assert python("-c", script, CXX="/no/such/compiler").stdout == "set()\n"
    assert not folder.exists()


@pytest.mark.level(1)
def test_processes_share_a_cold_cache_and_then_need_no_tilelang(folder, python):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: python("-c", CALL, 1), range(3)))
    assert sorted(result.stdout for result in results) == ["False\n", "False\n", "True\n"], results
    assert python("-c", CALL, 0, 2, 77, 9000).stdout == "False\n"  # no token count compiles anything
    (entry,) = cache.entries()

    library = entry / "kernel.so"
    library.write_bytes(library.read_bytes()[:5000])  # loading this would crash the process
    assert python("-c", CALL, 1).stdout == "True\n"


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "library").write_bytes(b"cod3"),
        lambda entry: (entry / "library").unlink(),
        lambda entry: (entry / "checksums.json").write_bytes(b"\xff{"),
        lambda entry: (entry / "checksums.json").unlink(),
    ],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    entry = cache.fetch("kernel", {}, write_library)
    assert cache.fetch("kernel", {}, pytest.fail) == entry
    damage(entry)
    assert (cache.fetch("kernel", {}, write_library) / "library").read_bytes() == b"code"


def test_a_failed_build_is_no_entry(folder):
    def fail_halfway(entry):
        write_library(entry)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.fetch("kernel", {}, fail_halfway)
    assert cache.entries() == []
    assert [cache.fetch("kernel", {}, write_library)] == cache.entries()


def test_an_unusable_folder_is_named(folder):
    folder.write_text("a file")
    with pytest.raises(RuntimeError, match="OPS_TILELANG_CACHE_DIR"):
        cache.fetch("kernel", {}, write_library)


def test_with_compilation_off_only_intact_entries_are_served(folder, monkeypatch):
    entry = cache.fetch("kernel", {}, write_library)
    monkeypatch.setenv("OPS_TILELANG_NO_COMPILE", "1")
    assert cache.fetch("kernel", {}, pytest.fail) == entry
    (entry / "library").write_bytes(b"cod3")
    with pytest.raises(RuntimeError, match="the kernel kernel is not in the cache"):
        cache.fetch("kernel", {}, pytest.fail)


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


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    with pytest.raises(RuntimeError, match=r"/no/such/compiler.*install g\+\+"):
        compiler.find()


def test_the_key_covers_the_toolchain_and_the_processor(monkeypatch):
    kernel = importlib.import_module("cann_ops_tilelang.backends.cpu.launch")
    monkeypatch.setattr(cache, "fetch", lambda name, key, build: repr(key))
    expand = definition.Definition("cann_ops_tilelang.mhc.cpu.expand", "expand_forward", (1,))
    keys = [kernel._fetch(expand, isa.PORTABLE), kernel._fetch(expand, isa.AVX2)]
    keys.append(kernel._fetch(dataclasses.replace(expand, parameters=(2,)), isa.PORTABLE))
    for module, name, value in [
        (definition, "tilelang_version", "9.9"),
        (compiler, "find", compiler.Compiler(("c++",), "another")),
        (kernel.platform, "machine", "riscv64"),
    ]:
        monkeypatch.setattr(module, name, lambda value=value: value)
        keys.append(kernel._fetch(expand, isa.PORTABLE))
    assert len(set(keys)) == len(keys)


def test_the_key_covers_the_files_that_define_a_kernel(tmp_path, monkeypatch):
    package = shutil.copytree(Path(cann_ops_tilelang.__file__).parent, tmp_path / "copied")
    for initialiser in package.rglob("__init__.py"):
        initialiser.write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    keys = []
    for file in [
        "quant/cpu/quantizing.py",
        "quant/cpu/elements.py",
        "quant/formats.py",
        "backends/cpu/include/vector.h",
    ]:
        definition.source_digest.cache_clear()
        keys.append(definition.Definition("copied.quant.cpu.quantizing", "quantize", ()).key(package / "backends/cpu"))
        (package / file).write_text("changed")
        definition.source_digest.cache_clear()
        assert (
            definition.Definition("copied.quant.cpu.quantizing", "quantize", ()).key(package / "backends/cpu")
            != keys[-1]
        )
    assert "copied.quant.cpu.quantizing" not in sys.modules
