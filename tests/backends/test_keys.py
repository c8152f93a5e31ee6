"""What a kernel's cache key covers. Files are edited in a copy of the package."""

import dataclasses
import shutil
from pathlib import Path

import pytest

import cann_ops_tilelang
from cann_ops_tilelang.backends import cache, compiler, definition, sources
from cann_ops_tilelang.backends.cpu import headers, isa, launch

PACKAGE = Path(cann_ops_tilelang.__file__).parent
FUSED_WEIGHT = definition.Definition("cann_ops_tilelang.engram.cpu.engram_fused_weight", "fused_weight", (1,))
# Modules without launchers, whose imports reach no other back end.
KERNELS = {"ascend": "engram.ascend.gate_forward", "cuda": "backends.cuda.dialect"}


@pytest.fixture
def cpu_key(monkeypatch):
    monkeypatch.setattr(cache, "fetch", lambda name, key, build: repr(key))
    return lambda kernel=FUSED_WEIGHT, instructions=isa.PORTABLE: launch._fetch(kernel, instructions)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys") / PACKAGE.name
    return shutil.copytree(PACKAGE, folder, ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture
def start(copy, cpu_key, monkeypatch):
    """Does for the keys what a new process on the copy would, and gives a function that returns each back end's."""
    monkeypatch.setattr(headers, "FOLDER", copy / headers.FOLDER.relative_to(PACKAGE))
    own = sources.files_of

    def start():
        fresh = {"__file__": str(copy / "backends/sources.py"), "__name__": sources.__name__}
        exec(Path(sources.__file__).read_text(), fresh)
        fresh["files_of"] = lambda module: {copy / file.relative_to(PACKAGE) for file in own(module)}
        for name in ("module_digest", "folder_digest"):
            monkeypatch.setattr(sources, name, fresh[name])
        others = {name: definition.Definition(f"{PACKAGE.name}.{module}", "", ()) for name, module in KERNELS.items()}
        return lambda: {"cpu": cpu_key()} | {name: kernel.key() for name, kernel in others.items()}

    return start


def edit(file):
    with file.open("a") as text:
        text.write("// a comment\n" if file.suffix == ".h" else "# a comment\n")


@pytest.mark.parametrize(
    ("file", "rebuilt"),
    [
        ("engram/engram_fused_weight.py", []),
        ("engram/engram_gate.py", []),
        ("engram/reference.py", []),
        ("engram/cpu/engram_hash.py", []),
        ("engram/cpu/engram_fused_weight.py", ["cpu"]),
        ("engram/ascend/gate_tiling.py", ["ascend"]),
        ("backends/cpu/include/vector.h", ["cpu"]),
        ("backends/cpu/dialect.py", ["cpu"]),
        ("backends/cpu/lowering.py", ["cpu"]),
        ("backends/ascend/dialect.py", ["ascend"]),
        ("backends/cuda/dialect.py", ["cuda"]),
    ],
)
def test_an_edit_changes_the_keys_of_the_kernels_that_depend_on_it(copy, start, file, rebuilt):
    before = start()()
    edit(copy / file)
    assert [name for name, key in start()().items() if key != before[name]] == rebuilt


@pytest.mark.parametrize("file", ["engram/cpu/engram_fused_weight.py", "backends/cpu/include/vector.h"])
def test_after_an_edit_a_running_process_stores_under_neither_key(copy, start, file):
    running = start()
    old = running()["cpu"]
    edit(copy / file)
    assert len({old, running()["cpu"], start()()["cpu"]}) == 3


def test_the_place_of_the_installation_is_in_no_key(start, copy):
    shutil.copytree(PACKAGE, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    here = FUSED_WEIGHT.key()
    start()
    assert FUSED_WEIGHT.key() == here


def test_the_key_covers_the_parameters_the_toolchain_and_the_processor(cpu_key, monkeypatch):
    keys = [cpu_key(), cpu_key(instructions=isa.AVX2), cpu_key(dataclasses.replace(FUSED_WEIGHT, parameters=(2,)))]
    for module, name, value in [
        (definition, "tilelang_version", "9.9"),
        (compiler, "find", compiler.Compiler(("c++",), "another")),
        (launch.platform, "machine", "riscv64"),
    ]:
        monkeypatch.setattr(module, name, lambda value=value: value)
        keys.append(cpu_key())
    assert len(set(keys)) == len(keys)
