"""A user's functions under `tilelang.jit`, inside `simulate`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends import toolchain
from cann_ops_tilelang.backends.simulator.fault import SimulatorFault


@pytest.fixture
def tilelang():
    toolchain.load()
    return sys.modules["tilelang"]


def add_rounds(tilelang):
    import tilelang.language as T

    @tilelang.jit
    def add_rounds(x, rounds: T.int32):
        n = T.const("n")
        x: T.Tensor((n, 32), "float32")
        y, scratch = T.empty((n, 32), "float32"), T.alloc_global((n, 32), "float32")
        with T.Kernel(n, threads=32) as row:
            T.copy(x[row, :], scratch[row, :])
        for turn in T.serial(rounds):
            with T.Kernel(n, threads=32) as row:
                for i in T.Parallel(32):
                    scratch[row, i] += turn
        with T.Kernel(n, threads=32) as row:
            T.device_assert(scratch[row, 0] >= 0, "a row starts below zero")
            T.copy(scratch[n - 1 - row, :], y[row, :])
        return y

    return add_rounds


@pytest.mark.backend("cuda-sim")
def test_a_function_of_several_kernels_runs_and_leaves_nothing_behind(tilelang):
    function, x = add_rounds(tilelang), torch.rand(3, 32)
    jit = sys.modules["tilelang.jit"]
    owners = jit, jit.JITImpl, tilelang.backend.target, tilelang.cuda.target, tilelang.ascend.debug
    before = [dict(vars(owner)) for owner in owners]
    with ops.simulate("cuda") as record:
        torch.testing.assert_close(function(x, 3), x.flip(0) + 3)
        assert len(record.launches) == 5
        with pytest.raises(SimulatorFault, match="a row starts below zero") as caught:
            function(-1 - x, 0)
    assert caught.value.kind == "assertion"
    assert "T.device_assert(" in caught.value.origin
    assert "driver.py" not in [frame.path.name for frame in caught.traceback]
    assert [dict(vars(owner)) for owner in owners] == before
    assert (function._kernel_cache, function.func.p1_cache) == ({}, {})


def test_other_threads_and_other_targets_are_not_simulated(tilelang, monkeypatch):
    monkeypatch.setattr(sys.modules["tilelang.jit"], "cached", lambda *_, **__: "TileLang's own")
    prim_func = add_rounds(tilelang).get_tir(torch.rand(3, 32), 1)
    with ops.simulate("cuda"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(tilelang.compile, prim_func).result() == "TileLang's own"
        assert tilelang.compile(prim_func, target="c") == "TileLang's own"
        with pytest.raises(ValueError, match=r'target ascend cannot run inside simulate\("cuda"\)'):
            tilelang.compile(prim_func, target="ascend")


@pytest.mark.level(1)
@pytest.mark.backend("cuda-sim")
def test_a_race_names_both_lines_of_the_users_file(tilelang):
    import tilelang.language as T

    @T.prim_func
    def shift(x: T.Tensor((33,), "float32"), y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            i = T.get_thread_binding()
            y[i] = x[i + 1]
            x[i] = 0

    with ops.simulate("cuda"), pytest.raises(SimulatorFault) as caught:
        tilelang.compile(shift)(torch.ones(33), torch.empty(32))
    place, code = caught.value.origin.split(": ")
    assert code == "x[i] = 0"
    before = f"{__file__}:{int(place.removeprefix(f'{__file__}:')) - 1}"
    assert caught.value.detail == f"thread 1 writes x[1], which thread 0 reads at {before}, with no barrier between"


@pytest.mark.backend("cuda-sim")
def test_an_address_leads_to_its_tensor_and_its_bounds(tilelang):
    import tilelang.language as T

    @T.prim_func
    def follow(table: T.Tensor((2,), T.ptr), target: T.ptr, n: T.int32):
        y = T.make_tensor(target, (2, n), "float32")
        with T.Kernel(2, threads=32) as row:
            x = T.make_tensor(table[row], (n,), "float32")
            y[row, T.get_thread_binding()] = x[T.get_thread_binding()]

    first, second, short, y = torch.rand(32), torch.rand(40)[8:], torch.rand(31), torch.zeros(3, 32)
    with ops.simulate("cuda"):
        kernel = tilelang.compile(follow)
        table = torch.tensor([first.data_ptr(), second.data_ptr()])
        kernel(table, y[1].data_ptr(), 32)
        assert torch.equal(y, torch.stack([torch.zeros(32), first, second]))
        with pytest.raises(SimulatorFault, match=r"reads x\[31\] .* outside its 31 elements"):
            kernel(torch.tensor([short.data_ptr()] * 2), y[1:], 32)
        with pytest.raises(SimulatorFault, match="points into no tensor"):
            kernel(torch.tensor([64, 64]), y[1:], 32)
        with pytest.raises(ValueError, match=r"shape \(2, 32\), but .* only 128 bytes"):
            kernel(table, y[2].data_ptr(), 32)
        with pytest.raises(TypeError, match="must be a tensor or None, got int"):
            kernel(table, 64, 32)


@pytest.mark.level(1)
@pytest.mark.backend("cuda-sim")
def test_a_tuned_function_takes_its_first_configuration_or_the_callers(tilelang):
    import tilelang.language as T

    def build(threads=128):
        @T.prim_func
        def fill(y: T.Tensor((128,), "float32")):
            with T.Kernel(1, threads=threads):
                T.fill(y, 1)

        return fill

    configs = [{"threads": 32}, {"threads": 64}]
    fill = tilelang.autotune(configs=configs)(tilelang.jit(build))
    with ops.simulate("cuda") as record:
        result = tilelang.autotuner.AutoTuner.from_kernel(build, configs).set_compile_args(out_idx=[0]).run()
        assert torch.equal(result.kernel(), torch.ones(128))
        assert (result.config, result.latency, record.launches[0].counts["threads"]) == (configs[0], None, 32)
        assert "__launch_bounds__(32," in fill().get_kernel_source()
        assert "__launch_bounds__(64," in fill(threads=64).get_kernel_source()
    assert fill._tuner_cache == {}


@pytest.mark.level(1)
@pytest.mark.backend("cuda-sim")
def test_a_tuned_function_compiles_for_sizes_given_by_name(tilelang):
    import tilelang.language as T

    @tilelang.autotune(configs=[{"threads": 32}, {"threads": 64}])
    @tilelang.jit
    def fill(y, threads=128):
        n = T.const("n")
        y: T.Tensor((n,), "float32")
        with T.Kernel(1, threads=threads):
            T.fill(y, 1)

    with ops.simulate("cuda"):
        assert "__launch_bounds__(32," in fill.compile(n=128).get_kernel_source()


@pytest.mark.level(1)
@pytest.mark.backend("ascend-sim")
def test_two_ascend_kernels_run_in_order(tilelang):
    import tilelang.ascend.language as T

    @T.prim_func
    def relay(x: T.Tensor((2, 64), "float32"), z: T.Tensor((2, 64), "float32"), y: T.Tensor((2, 64), "float32")):
        with T.Kernel(2) as core:
            row = T.alloc_shared((64,), "float32")
            T.copy(x[core, :], row)
            T.copy(row, z[1 - core, :])
        with T.Kernel(1):
            both = T.alloc_shared((2, 64), "float32")
            T.copy(z, both)
            T.copy(both, y)

    x = torch.randn(2, 64)
    with ops.simulate("ascend") as record:
        assert torch.equal(tilelang.compile(relay, out_idx=[1, 2])(x)[1], x.flip(0))
    assert [(launch.counts["cores"], launch.counts["ub_bytes"]) for launch in record.launches] == [(2, 256), (1, 512)]


@pytest.mark.backend("ascend-sim")
def test_an_ascend_fault_shows_the_users_line(tilelang):
    import tilelang.ascend.language as T

    @tilelang.jit
    def square(x, mistake: T.int32):
        x: T.Tensor((64, 32), "float16")
        y = T.empty((120, 64), "float32")
        with T.Kernel(2) as core:
            tile, sums = T.alloc_l1((64, 32), "float16"), T.alloc_l0c((64, 64), "float32")
            rows = T.alloc_shared((32, 64), "float32")
            T.device_assert(mistake != 2)
            T.copy(x, tile)
            T.gemm(tile, tile, sums, transpose_B=True, clear_accum=mistake != 0)
            T.dual_copy(sums, rows)
            with T.SimdVF():
                for i, j in T.Parallel(32, 64):
                    rows[i, j] = rows[i, j] + 1
                if mistake != 3:
                    T.simd.mem_bar("VST_VLD")
                for row, column in T.Parallel(32, 64):
                    rows[row, column] = rows[row, column] * 2
            T.dual_copy(rows, y[core * (64 - mistake) : core * (64 - mistake) + 64, :])
        return y

    for mistake, code in enumerate(["T.gemm(", "T.dual_copy(rows, y", "T.device_assert(", "for row, column"]):
        with ops.simulate("ascend"), pytest.raises(SimulatorFault) as caught:
            square(torch.ones(64, 32).half(), mistake)
        assert caught.value.origin.startswith(__file__)
        assert caught.value.origin.partition(": ")[2].startswith(code)


@pytest.mark.level(2)
def test_tilelang_may_be_imported_inside_the_block(python):
    code = """
import sys, cann_ops_tilelang as ops
with ops.simulate("cuda"):
    assert "tilelang" not in sys.modules
    from tilelang.backend.target import determine_target
    assert determine_target().attrs["arch"] == "sm_90a"
assert not hasattr(sys.modules["tilelang.jit"].cached, "__wrapped__")
assert not [finder for finder in sys.meta_path if "_AfterImport" in repr(finder)]
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
