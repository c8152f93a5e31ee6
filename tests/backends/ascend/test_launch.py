"""Binding arguments, the UB limit, the cache, and the path to a real device as far as mocks can follow it."""

import importlib
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import accelerator, ascend, simulation

WIDTH = 128


@pytest.mark.parametrize(("rows", "cores"), [(0, 3), (1, 1), (37, 1), (37, 16), (301, 72)])
def test_one_lowering_serves_every_size_and_core_count(sample, rows, cores):
    x, y = torch.randn(rows, WIDTH + 24)[:, 8 : 8 + WIDTH], torch.empty(rows, WIDTH)
    with simulation.simulate("ascend") as record:
        sample("affine")(x, None, y, 0.5, cores)
    assert torch.equal(y, 0.5 * x + 1)
    (launch,) = record.launches
    assert launch.name == "affine"
    assert "asc_copy_gm2ub_align" in launch.source
    assert launch.counts["cores"] == cores
    assert launch.counts["gm_read_bytes"] == launch.counts["gm_written_bytes"] == y.nbytes
    # Each of a tile's eight registers takes two loads, two operations and two stores.
    assert launch.counts["vector_instructions"] == -(-rows // 4) * 8 * 6


@pytest.mark.parametrize(
    ("position", "argument", "error", "message"),
    [
        (0, torch.zeros(5, WIDTH).half(), TypeError, "x must have dtype torch.float32, got torch.float16"),
        (0, torch.zeros(5 * WIDTH), ValueError, "x must have 2 dimensions"),
        (0, torch.zeros(5, 64), ValueError, r"x.shape\[1\] must be 128, got 64"),
        (0, torch.zeros(WIDTH, 5).T, ValueError, r"x.stride\(1\) must be 1, got 5"),
        (0, None, TypeError, "x must be a tensor, because the kernel uses it"),
        (0, 1.0, TypeError, "x must be a tensor or None, got float"),
        (1, torch.zeros(9, dtype=torch.int32), ValueError, r"unused.shape\[0\] must be 10, got 9"),
        (2, torch.zeros(6, WIDTH), ValueError, r"y.shape\[0\] must be 5, got 6"),
        (2, torch.zeros(5, 2 * WIDTH)[:, :WIDTH], ValueError, r"y.stride\(0\) must be 128, got 256"),
        (2, torch.zeros(5, WIDTH, device="meta"), ValueError, "y must be on the CPU"),
        (4, 2.0, TypeError, "cores must be a scalar of type int32, got float"),
        (4, 2**31, ValueError, "cores must fit in int32"),
        (4, -1, ValueError, "cannot run on -1 cores"),
    ],
)
def test_wrong_arguments_are_refused(sample, position, argument, error, message):
    y = torch.zeros(5, WIDTH)
    arguments = [torch.ones(5, WIDTH), None, y, 0.5, 2]
    arguments[position] = argument
    with pytest.raises(error, match=message):
        sample("affine")(*arguments)
    assert not y.any()


def test_a_missing_argument_is_refused(sample):
    with pytest.raises(TypeError, match=r"expected 5 arguments \(x, unused, y, scale, cores\), got 1"):
        sample("affine")(torch.ones(5, WIDTH))


def test_kernels_are_memoised(sample):
    assert sample("staged_copy", 64, False) is sample("staged_copy", 64, False)
    assert sample("staged_copy", 64, False) is not sample("staged_copy", 96, False)


def test_source_is_printed_on_request(sample, monkeypatch, capsys):
    monkeypatch.setenv("OPS_TILELANG_PRINT_KERNEL_SOURCE", "1")
    sample("affine")(torch.ones(1, WIDTH), None, torch.empty(1, WIDTH), 0.5, 1)
    assert sample("affine").lower().source in capsys.readouterr().out


def test_both_targets_lower_to_the_same_layout(sample):
    ascendc, pto = sample("affine").lower("ascend"), sample("affine").lower("pto")
    assert ascendc.source != pto.source
    assert ascendc.ub_bytes == pto.ub_bytes == 5 * 2048
    sizes = {buffer.name: (buffer.size, buffer.version_size) for buffer in ascendc.ub_buffers}
    assert sizes == {"x_ub": (4096, 2048), "y_ub": (4096, 2048), "scratch_ub": (2048, 2048)}
    with pytest.raises(ValueError, match="target must be one of"):
        sample("affine").lower("cuda")


def test_all_of_ub_can_be_used(sample):
    x = torch.randint(-128, 128, (ascend.UB_BYTES,), dtype=torch.int8)
    y = torch.empty_like(x)
    sample("staged_copy", ascend.UB_BYTES, False)(x, y)
    assert torch.equal(x, y)


@pytest.mark.parametrize(("limit", "with_simt"), [(ascend.UB_BYTES, False), (ascend.UB_BYTES_WITH_SIMT, True)])
def test_ub_overflow_is_refused(sample, limit, with_simt):
    x = torch.zeros(limit + 32, dtype=torch.int8)
    with pytest.raises(NotImplementedError, match=f"needs {limit + 32} bytes .* has {limit} "):
        sample("staged_copy", limit + 32, with_simt)(x, x.clone())


def test_a_cached_kernel_runs_without_tilelang(sample):
    sample("affine")(torch.ones(1, WIDTH), None, torch.empty(1, WIDTH), 0.5, 1)
    script = (
        "import sys, torch\n"
        "from cann_ops_tilelang.backends import ascend\n"
        "from ascend_samples import affine\n"
        "y = torch.empty(3, 128)\n"
        "ascend.kernel(affine)()(torch.ones(3, 128), None, y, 2.0, 2)\n"
        "print(y.unique().item(), 'tilelang' in sys.modules)"
    )
    folders = [str(Path(__file__).parent / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == [
        "3.0",
        "False",
    ]


def test_simulate_kernel_allocates_outputs(sample):
    prim_func = sample("narrow_casts", 101).definition.trace()
    x = torch.linspace(-7, 7, 101).half()
    e5m2, packed = ascend.simulate_kernel(prim_func, [1, -1])(x)
    assert torch.equal(e5m2, x.to(torch.float8_e5m2).view(torch.uint8))
    assert packed.dtype == torch.float4_e2m1fn_x2
    packed = packed.view(torch.uint8)
    codes = torch.stack([packed & 15, packed >> 4 & 15], 1).flatten().long()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    grid = torch.cat([-magnitudes.flip(0), magnitudes])
    rounded_down = grid[(torch.bucketize(x.float(), grid, right=True) - 1).clamp(min=0)]
    assert torch.cat([magnitudes, -magnitudes])[codes].tolist() == [*rounded_down.tolist(), 0]
    with pytest.raises(ValueError, match="out_idx must point to tensors"):
        ascend.simulate_kernel(prim_func, 3)


@pytest.mark.filterwarnings("ignore:Non-empty msg")
def test_threads_reduce_and_assertions_surface(sample):
    x, total = torch.arange(256.0), torch.empty(1)
    sample("positive_total")(x, total)
    assert total.item() == x.sum().item()
    with pytest.raises(ascend.SimulatorFault, match="the total is not positive") as caught:
        sample("positive_total")(-x, total)
    assert caught.value.kind == "assertion"


@pytest.mark.level(1)
@pytest.mark.backend("ascend-sim")
def test_buffers_may_have_symbolic_sizes_and_a_kernel_prints(sample, capfd):
    x, y = torch.randn(3, 256), torch.empty(3, 256)
    sample("doubled_by_threads")(x, y)
    assert torch.equal(y, 2 * x)
    assert capfd.readouterr().out.endswith("msg='rows' BlockIdx=0: dtype=int32 value=3\n")
    with pytest.raises(NotImplementedError, match=f"needs {2 * 109 * 1024} bytes of unified buffer"):
        sample("doubled_by_threads")(torch.ones(109, 256), torch.empty(109, 256))


@pytest.fixture
def npu(monkeypatch):
    """Stand-ins for a tensor on the second NPU, `torch.npu` and `tilelang.compile`, which log what they are asked."""
    events, scripts = [], []

    @contextmanager
    def device(chosen):
        events.append(("enter", chosen.index))
        yield
        events.append(("leave", chosen.index))

    def compile_kernel(prim_func, target):
        scripts.append(prim_func.script())
        events.append(("compile", str(prim_func.attrs["global_symbol"]), target))
        return lambda *arguments: events.append(("launch", arguments))

    monkeypatch.setattr(importlib.import_module("tilelang"), "compile", compile_kernel)
    monkeypatch.setattr(torch, "get_device_module", {"npu": SimpleNamespace(device=device)}.get)
    tensor = mock.NonCallableMock(torch.Tensor, device=SimpleNamespace(type="npu", index=1))
    return SimpleNamespace(events=events, scripts=scripts, tensor=tensor)


@pytest.mark.parametrize(("setting", "target"), [("auto", "ascend"), ("pto", "pto")])
def test_npu_tensors_go_to_the_jit_on_their_device(sample, npu, monkeypatch, setting, target):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", setting)
    kernel, arguments = ascend.Kernel(sample("affine").definition), (npu.tensor, None, npu.tensor, 0.5, 72)
    with simulation.simulate("ascend") as record:
        kernel(*arguments)
        kernel(*arguments)
    enter, launch, leave = ("enter", 1), ("launch", arguments), ("leave", 1)
    assert npu.events == [enter, ("compile", "affine", target), launch, leave, enter, launch, leave]
    assert npu.tensor.method_calls == []  # nothing that could wait for the device
    assert record.launches == []


def test_a_kernel_that_pto_cannot_lower_is_built_as_ascendc_all_the_same(sample, npu, monkeypatch):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", "pto")
    monkeypatch.setattr("cann_ops_tilelang.backends.ascend.launch._without_pto", set())
    definition = sample("affine").definition
    ascend.without_pto(definition.factory())
    ascend.Kernel(definition).prepare(npu.tensor.device)
    assert npu.events[1] == ("compile", "affine", "ascend")


@pytest.mark.filterwarnings("ignore:Non-empty msg")
def test_assertions_reach_the_jit_although_tilelang_saw_no_npu(sample, npu):
    ascend.Kernel(sample("positive_total").definition)(npu.tensor, npu.tensor)
    assert "the total is not positive" in npu.scripts[0]


def test_a_kernel_is_prepared_for_its_device_and_with_compilation_off_only_from_the_cache(sample, npu, monkeypatch):
    definition = sample("affine").definition
    ascend.Kernel(definition).prepare(npu.tensor.device)
    assert npu.events == [("enter", 1), ("compile", "affine", "ascend"), ("leave", 1)]
    config.set_compilation_allowed(False)
    monkeypatch.setattr(accelerator, "_cached_by_tilelang", lambda prim_func, target: None)
    with pytest.raises(RuntimeError, match=r"ascend_samples.affine\(\) for npu is not in TileLang's cache"):
        ascend.Kernel(definition)(npu.tensor, None, npu.tensor, 0.5, 72)
    assert len(npu.scripts) == 1


def test_ub_overflow_never_reaches_the_jit(sample, npu):
    with pytest.raises(NotImplementedError, match="unified buffer"):
        sample("staged_copy", ascend.UB_BYTES + 32, False)(npu.tensor, npu.tensor)
    assert npu.events == []
