"""The simulator's units under users' kernels: each gives the right result, and its typical fault is caught."""

import dataclasses
import functools
import importlib
import re
from pathlib import Path

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends.cuda import SimulatorFault, launch, lowering
from cann_ops_tilelang.backends.cuda.simulator.program import Program
from cann_ops_tilelang.backends.simulator.function import Function

pytestmark = pytest.mark.backend("cuda-sim")
HOPPER, AMPERE = "sm_90a", "sm_80"


@functools.cache
def lowered(name, architecture, **options):
    lowering.target()  # which imports TileLang
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent / "kernels")
        prim_func = getattr(importlib.import_module("hopper_samples"), name)(**options)
    return prim_func, launch.simulated_function(prim_func, None, lowering.target(architecture)).lowering


def kernel(name, architecture=HOPPER, edit=None, out_idx=-1, **options):
    """Return a sample as a callable, after replacing a pattern in its generated source."""
    prim_func, result = lowered(name, architecture, **options)
    source = result.only_kernel().source
    if edit:
        source, count = re.subn(*edit, source)
        assert count, source
    edited = dataclasses.replace(result.only_kernel(), source=source)
    return Function(prim_func, out_idx, dataclasses.replace(result, kernels=[edited]), Program)


def integers(*shape, dtype=torch.float16):
    """Their products are exact in every type."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize(
    ("architecture", "instructions", "count"),
    [
        (HOPPER, ["tma_load", "tma_store", "wgmma_ss", "__sync_thread_partial"], 2 * 16),
        pytest.param(AMPERE, ["cp_async_gs", "ldmatrix", "mma_sync"], 2 * 16 * 32, marks=pytest.mark.level(1)),
    ],
)
def test_a_pipelined_product_runs_on_the_tensor_cores(architecture, instructions, count):
    a, b = integers(100, 256), integers(256, 64)
    with ops.simulate("cuda") as record:
        assert torch.equal(kernel("product", architecture)(a, b), a.float() @ b.float())
    (run,) = record.launches
    assert [name for name in instructions if name not in run.source] == []
    assert (run.counts["matrix_instructions"], run.counts["global_written_bytes"]) == (count, 100 * 64 * 4)
    assert run.counts["global_read_bytes"] == a.nbytes + 2 * b.nbytes


@pytest.mark.level(2)
@pytest.mark.parametrize("architecture", [HOPPER, "sm_89"])
@pytest.mark.parametrize(
    ("dtype", "sums"), [("float16", "float16"), ("int8", "int32"), ("float8_e4m3fn", "float32"), ("float32", "float32")]
)
def test_products_of_other_types(dtype, sums, architecture):
    a, b = (integers(rows, 256, dtype=getattr(torch, dtype)) for rows in (100, 64))
    result = kernel("product", architecture, dtype=dtype, sums=sums, transposed=True)(a, b)
    assert torch.equal(result.float(), a.float() @ b.float().T)


@pytest.mark.level(2)
def test_a_product_of_4_bit_integers():
    a, b = (torch.randint(-8, 8, (rows, 256), dtype=torch.int8) for rows in (100, 64))
    packed = (each[:, ::2] & 15 | each[:, 1::2] << 4 for each in (a, b))
    result = kernel("product", AMPERE, dtype="int4", sums="int32", transposed=True)(*packed)
    assert torch.equal(result, a.int() @ b.int().T)
    with pytest.raises(SimulatorFault, match=r"is T\.clear missing"):
        kernel("product", AMPERE, dtype="int4", sums="int32", transposed=True, clears=False)(
            a[:, :128].contiguous(), b[:, :128].contiguous()
        )


@pytest.mark.level(2)
def test_a_product_takes_its_left_operand_from_registers():
    a, b = integers(64, 64, dtype=torch.bfloat16), integers(64, 64, 1, dtype=torch.bfloat16)[..., 0]
    assert "wgmma_rs" in lowered("chained_products", HOPPER)[1].only_kernel().source
    assert torch.equal(kernel("chained_products")(a, b), a.float() @ b.float().T @ b.float())


FULL, EMPTY = r"mbarrier\[\(k_1 & 1\)\]", r"mbarrier\[\(\(k(_1)? & 1\) \+ 2\)\]"
FAULTS = {
    "no wait for a load": (HOPPER, (FULL + r"\.wait.*", ""), "race", r"_tile\[\d+\]"),
    "the wrong phase": (HOPPER, (rf"({FULL})\.wait.*", r"\1.wait(0);"), "deadlock", "phase 2 of mbarrier 0"),
    "a stage is refilled early": (HOPPER, (EMPTY + r"\.wait.*", ""), "race", r"writes \w_tile\[\d+\] before the wait"),
    "a stage is never released": (HOPPER, (EMPTY + r"\.arrive.*", ""), "deadlock", "lacks 128 of 128 arrivals"),
    "too many bytes expected": (
        HOPPER,
        (r"expect_tx\(", "expect_tx(16 + "),
        "deadlock",
        "0 of 1 arrivals and 16 bytes",
    ),
    "no barrier after init": (HOPPER, (r"__syncthreads\(\);", ""), "race", "no barrier after its initialisation"),
    "sums read early": (
        HOPPER,
        (r"tl::warpgroup_wait<0>\(\);", r"((float*)c_tile)[0] = total[3]; \g<0>"),
        "race",
        r"reads total\[3\] before the wait for the asynchronous product",
    ),
    "a stage is released early": (
        HOPPER,
        (r"tl::warpgroup_wait<0>", "tl::warpgroup_wait<1>"),
        "race",
        "before the wait for the asynchronous product",
    ),
    "no barrier before a store": (HOPPER, (r"tl::__sync_thread_partial.*", ""), "race", r"c_tile\[\d+\]"),
    "a tile is reused during its store": (
        HOPPER,
        (r"tl::tma_store_wait.*", "((float*)c_tile)[5] = 0.5f;"),
        "race",
        r"writes c_tile\[5\] before the wait for the asynchronous TMA store",
    ),
    "a misaligned box": (
        HOPPER,
        (r"(tma_load\(a_desc.*a_tile\)\[)", r"\g<1>8 + "),
        "alignment",
        "multiple of 128 bytes",
    ),
    "an operand runs into the next buffer": (
        HOPPER,
        (r"(increase_descriptor_offset<int>\(desc_a, )", r"\g<1>16384 + "),
        "bounds",
        r"reads a_tile\[\d+\] .* outside its 8192 elements",
    ),
    "one group too few": (
        AMPERE,
        (r"cp_async_wait<(\d)>", r"cp_async_wait<\1 + 1>"),
        "race",
        r"reads \w_tile\[\d+\] before the wait for the asynchronous copy",
    ),
    "a wait without a barrier": (AMPERE, (r"(cp_async_wait.*\s+)__syncthreads\(\);", r"\1"), "race", r"reads \w_tile"),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.level(1)) for name in FAULTS])
def test_a_fault_of_a_pipeline_is_caught(name):
    architecture, edit, kind, detail = FAULTS[name]
    with pytest.raises(SimulatorFault, match=detail) as caught:
        kernel("product", architecture, edit)(integers(100, 256), integers(256, 64))
    assert caught.value.kind == kind


@pytest.mark.level(2)
@pytest.mark.parametrize("architecture", [HOPPER, AMPERE])
def test_a_product_without_a_clear_is_caught(architecture):
    with pytest.raises(SimulatorFault, match=r"adds to total\[0\] of thread (0|128), .* is T\.clear missing"):
        kernel("product", architecture, clears=False)(integers(100, 256), integers(256, 64))


@pytest.mark.level(1)
def test_fp16_mathematics_a_scan_vector_atomics_and_printing(capfd):
    x, y = torch.randn(3, 128).half(), torch.zeros(128)
    kernel("running_sums", out_idx=[])(x, y)
    torch.testing.assert_close(y, x.float().exp().half().float().cumsum(1).sum(0), rtol=1e-4, atol=0)
    line = "msg='row' BlockIdx=({0}, 0, 0), ThreadIdx=(2, 0, 0): dtype=int value={1}"
    assert capfd.readouterr().out.splitlines() == [line.format(row, 10 * row) for row in range(3)]


@pytest.mark.level(1)
@pytest.mark.parametrize(
    ("edit", "kind", "buffer"),
    [
        ((r"__syncthreads\(\);(\s+tl::CumSum)", r"\1"), "race", "line"),
        ((r"(AtomicAddx4\(\(&\(y\[)", r"\g<1>2 + "), "alignment", "y"),
        ((r"AtomicAddx4.*", "y[threadIdx.x] = y[threadIdx.x] + 1;"), "conflict", "y"),
        ((r"AtomicAddx4.*", "while (!AtomicLoad((&(y[0])), 2));"), "unmodelled", "y"),
    ],
    ids=["no barrier before a scan", "a misaligned vector atomic", "a plain sum for an atomic one", "a spin"],
)
def test_a_fault_of_a_scan_or_an_atomic_is_caught(edit, kind, buffer):
    with pytest.raises(SimulatorFault) as caught:
        kernel("running_sums", edit=edit, out_idx=[])(torch.zeros(3, 128).half(), torch.zeros(128))
    assert (caught.value.kind, caught.value.buffer) == (kind, buffer)


@pytest.mark.level(1)
def test_tma_adds_the_tiles_of_several_blocks():
    x, y = integers(3, 16, 32, dtype=torch.float32), torch.ones(16, 32)
    kernel("added_tiles", out_idx=[])(x, y[:13])
    assert torch.equal(y, torch.cat([1 + x.sum(0)[:13], torch.ones(3, 32)]))
    for edit, kind in (((r"tma_store_add", "tma_store"), "conflict"), ((r"__syncthreads\(\);", ""), "race")):
        with pytest.raises(SimulatorFault) as caught:
            kernel("added_tiles", edit=edit, out_idx=[])(x, y[:13])
        assert caught.value.kind == kind


def test_each_buffer_in_shared_memory_has_its_own_bounds_and_may_grow_with_a_size():
    x, shifted_rows = torch.rand(3, 32), kernel("shifted_rows")
    with ops.simulate("cuda") as record:
        assert torch.equal(shifted_rows(x, 0), x[0] + x[2] + x[0])
    assert record.launches[0].counts["shared_bytes"] == 5 * 32 * 4
    for shift, index in ((1, 32), (-1, -1)):
        with pytest.raises(SimulatorFault, match=rf"reads (first|last)\[{index}\] .* outside its 32 elements"):
            shifted_rows(x, shift)
    with pytest.raises(NotImplementedError, match="needs 256256 bytes of shared memory"):
        shifted_rows(torch.rand(2000, 32), 0)
