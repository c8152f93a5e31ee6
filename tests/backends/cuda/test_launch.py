"""Launching: in the simulator, and on a GPU as far as mocks can show."""

import importlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import config
from cann_ops_tilelang.backends import accelerator, cuda
from cann_ops_tilelang.evaluation import timing
from cann_ops_tilelang.evaluation.compare import bits


def test_a_launch_is_recorded_with_its_counts(sample):
    x, y, sums = torch.randn(3, 256), torch.empty(3, 256), torch.empty(3, 2)
    with ops.simulate("cuda") as record:
        sample("reverse_packs")(x, y, sums)
    assert torch.equal(y, x.view(3, 64, 4).flip(1).flatten(1))
    torch.testing.assert_close(sums, x[:, ::4].reshape(3, 2, 32).sum(-1))
    (launch,) = record.launches
    assert (launch.name, "__syncthreads" in launch.source) == ("reverse_packs", True)
    moved = {"global_read_bytes": 3072, "global_written_bytes": 3072 + 24, "global_accesses": 3 * (2 * 64 + 2)}
    assert launch.counts == {"blocks": 3, "threads": 64, "shared_bytes": 1024, "matrix_instructions": 0, **moved}


def test_an_empty_grid_is_an_error_as_on_a_gpu(sample):
    with pytest.raises(ValueError, match=r"cannot run as a grid of \[0, 1, 1\] blocks"):
        sample("reverse_packs")(torch.empty(0, 256), torch.empty(0, 256), torch.empty(0, 2))


def test_an_empty_slice_at_an_odd_offset_can_be_viewed_in_words_once_aligned():
    assert cuda.aligned(torch.zeros(8, dtype=torch.bfloat16)[3:3]).view(torch.int32).shape == (0,)


def test_tensors_that_are_not_aligned_go_through_copies(sample):
    x, memory = torch.randn(256, 2, requires_grad=True).T, torch.zeros(514)
    sample("reverse_packs")(x, memory[1:-1].view(2, 256), torch.empty(2, 2))
    assert memory.tolist() == [0, *x.reshape(2, 64, 4).flip(1).flatten().tolist(), 0]


def test_shared_memory_has_the_limit_of_an_h100(sample):
    x = torch.ones(1)
    sample("staging", 227 * 256)(x)
    assert x.item() == 2
    with pytest.raises(
        NotImplementedError, match=r"needs 2324\d\d bytes of shared memory, but a block can have 232448"
    ):
        sample("staging", 227 * 256 + 4)(x)


def test_a_users_kernel_runs(sample):
    x, count = torch.randn(9, 256).bfloat16(), torch.zeros(1, dtype=torch.int32)
    flipped, codes, peaks = ops.simulate_kernel(sample("as_users_write").definition.trace(), "cuda", [2, 3, 4])(
        x, count
    )
    assert torch.equal(flipped, x.flip(1).half())
    assert torch.equal(bits(codes), bits((x * 16).to(torch.float8_e4m3fn)))
    assert torch.equal(peaks, x.abs().amax(1).float())
    assert count.item() == 3 * 256


def test_a_users_pipeline_and_copies_of_shared_tiles_run(sample):
    x = torch.randn(150, 128).bfloat16()
    with ops.simulate("cuda") as record:
        assert torch.equal(ops.simulate_kernel(sample("pipelined").definition.trace(), "cuda", -1)(x), 2 * x.float())
    assert "tma_load" in record.launches[0].source


TOOLKIT_CONVERSIONS = """
#include <cstdio>
#include <cuda_fp8.h>
int main() {
  for (float x; fread(&x, 4, 1, stdin);) {
    const unsigned short codes[] = {__nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3),
                                    __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E5M2),
                                    __half_raw(__float2half_rn(x)).x, __nv_bfloat16_raw(__float2bfloat16_rn(x)).x};
    fwrite(codes, 2, 4, stdout);
  }
}
"""


@pytest.mark.sweep
def test_the_model_converts_as_the_toolkits_own_host_code(sample, nvcc, tmp_path):
    """On every fp32 value with 12 bits of mantissa, which holds each format's ties, and on both of its neighbours."""
    (tmp_path / "convert.cc").write_text(TOOLKIT_CONVERSIONS)
    subprocess.run([nvcc, "-O1", "--cudart=none", "--cudadevrt=none", "convert.cc"], cwd=tmp_path, check=True)
    x = ((torch.arange(2**21) << 11)[:, None] + torch.arange(-1, 2)).int().view(torch.float32).view(-1, 4)
    output = subprocess.check_output(tmp_path / "a.out", input=x.numpy().tobytes())
    expected = torch.frombuffer(bytearray(output), dtype=torch.int16).view(-1, 4, 4).unbind(-1)
    dtypes = torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16
    results = [torch.empty_like(x, dtype=dtype) for dtype in dtypes]
    sample("conversions")(x, *results)
    for result, codes in zip(results, expected, strict=True):
        assert torch.equal(bits(result).short()[~x.isnan()], codes[~x.isnan()]), result.dtype
        assert result.float()[x.isnan()].isnan().all()


@pytest.fixture
def gpu(monkeypatch):
    """Stand-ins for a tensor on the second GPU, its properties and `tilelang.compile`, which logs its calls."""
    state = SimpleNamespace(events=[], capability=(10, 0), shared_bytes=99 << 10)

    def compile_kernel(prim_func, target, **options):
        state.events.append(("compile", target.attrs["arch"], options["pass_configs"]["tl.device_compile_flags"]))
        return lambda *arguments: state.events.append(("launch", arguments))

    def properties(device):
        return SimpleNamespace(shared_memory_per_block_optin=state.shared_bytes)

    monkeypatch.setattr(importlib.import_module("tilelang"), "compile", compile_kernel)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: state.capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    state.tensor = mock.NonCallableMock(torch.Tensor, device=torch.device("cuda", 1), requires_grad=False)
    state.tensor.data_ptr.return_value = 512
    state.tensor.storage_offset.return_value, state.tensor.itemsize = 0, 4
    return state


def test_cuda_tensors_go_to_the_jit_for_their_architecture(sample, gpu):
    kernel, arguments = cuda.Kernel(sample("reverse_packs").definition), (gpu.tensor,) * 3
    with ops.simulate("cuda") as record:
        kernel(*arguments)
        kernel(*arguments)
    assert gpu.events == [("compile", "sm_100a", ["--fmad=false"]), ("launch", arguments), ("launch", arguments)]
    assert {name for name, *_ in gpu.tensor.method_calls} == {
        "is_contiguous",
        "data_ptr",
        "storage_offset",
    }  # neither waits
    assert record.launches == []


def test_threads_that_race_to_the_first_call_compile_once(sample, gpu):
    kernel = cuda.Kernel(sample("reverse_packs").definition)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: kernel(*(gpu.tensor,) * 3), range(4)))
    assert [event[0] for event in gpu.events] == ["compile", *["launch"] * 4]


def test_with_compilation_off_a_kernel_comes_only_from_tilelangs_cache(sample, gpu, monkeypatch):
    definition, cached = sample("reverse_packs").definition, mock.Mock()
    cuda.Kernel(definition).prepare(gpu.tensor.device)
    config.set_compilation_allowed(False)
    monkeypatch.setattr(accelerator, "_cached_by_tilelang", mock.Mock(side_effect=[None, cached]))
    kernel = cuda.Kernel(definition)
    with pytest.raises(RuntimeError, match=r"cuda_samples.reverse_packs\(\) for cuda is not in TileLang's cache"):
        kernel(*(gpu.tensor,) * 3)
    kernel(*(gpu.tensor,) * 3)
    assert ([event[0] for event in gpu.events], cached.call_count) == (["compile"], 1)


def test_during_a_capture_a_kernel_is_loaded_but_never_built(sample, gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    cached, kernel = mock.Mock(), cuda.Kernel(sample("reverse_packs").definition)
    monkeypatch.setattr(accelerator, "_cached_by_tilelang", mock.Mock(side_effect=[None, cached]))
    with pytest.raises(RuntimeError, match=r"reverse_packs\(\) cannot be built while a graph is being captured"):
        kernel(*(gpu.tensor,) * 3)
    kernel(*(gpu.tensor,) * 3)
    assert (gpu.events, cached.call_count) == ([], 1)


def test_a_gpu_that_is_too_old_or_too_small_is_named(sample, gpu):
    with pytest.raises(NotImplementedError, match="a block can have 101376"):
        cuda.Kernel(sample("staging", 227 * 256).definition)(gpu.tensor)
    gpu.capability = 7, 5
    with pytest.raises(RuntimeError, match=r"capability 8\.0 or later, got 7\.5"):
        cuda.Kernel(sample("staging", 227 * 256).definition)(gpu.tensor)
    assert gpu.events == []


def test_a_gpu_is_timed_by_its_events_on_tensors_that_rotate_past_its_cache(monkeypatch):
    log = []
    event = SimpleNamespace(record=lambda: log.append("|"), synchronize=lambda: None, elapsed_time=lambda _: 20.0)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: log.append(" "))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(L2_cache_size=50))
    assert [timing.sets_to_rotate(size, torch.device("cuda")) for size in (0, 30, 1000)] == [16, 5, 2]
    call = timing.rotating([lambda name=name: log.append(name) for name in "abc"])
    assert timing.time_in_turns({"call": call}, 1, "cuda") == {"call": 0.01}
    assert "".join(log) == "a |b|c |ab|"
