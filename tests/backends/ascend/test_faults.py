"""Each kind of fault, injected into generated source or written in a few lines of AscendC."""

import dataclasses
import pickle
import platform
import re
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from cann_ops_tilelang.backends.ascend import UB_BYTES, SimulatorFault
from cann_ops_tilelang.backends.ascend.simulator.program import Program
from cann_ops_tilelang.backends.ascend.ub_layout import UbBuffer


def load(buffer="a", offset=0, size=256):
    return f"asc_copy_gm2ub_align({buffer}, x + {offset}, 1, {size}, 0, 0, 0, {{}}, 0, 0);"


def store(buffer="a", offset=0, size=256):
    return f"asc_copy_ub2gm_align(y + {offset}, {buffer}, 1, {size}, {{}}, 0, 0);"


def without_flags(source_pipe, target_pipe):
    return rf"asc_sync_(notify|wait)\(PIPE_{source_pipe}, PIPE_{target_pipe},.*", ""


@pytest.fixture
def run_edited(sample):
    """Return a function that runs the kernel `affine` on two cores, after a substitution in its source."""

    def run(pattern, replacement):
        lowered = sample("affine").lower()
        source, edits = re.subn(pattern, replacement, lowered.source)
        assert edits
        y = torch.zeros(32, 128)
        Program(dataclasses.replace(lowered, source=source)).run([torch.ones(32, 128), None, y, 2.0, 2])
        return y

    return run


# The edit, and the fault's kind, buffer, a part of its detail and a part of its line.
EDITS = {
    "load before the copy in": (without_flags("MTE2", "V"), "race", "x_ub", "V reads .* MTE2 still writes", "vlds"),
    "copy in over live input": (without_flags("V", "MTE2"), "race", "x_ub", "MTE2 writes .* V still reads", "gm2ub"),
    "copy out too early": (without_flags("V", "MTE3"), "race", "y_ub", "MTE3 reads .* V still writes", "ub2gm"),
    "store over live output": (without_flags("MTE3", "V"), "race", "y_ub", "V writes .* MTE3 still reads", "vsts"),
    "no mem_bar": ((r"simd_inst::mem_bar.*", ""), "race", "scratch_ub", "mem_bar", "vadds"),
    "the wrong mem_bar": (("VST_VLD", "VLD_VST"), "race", "scratch_ub", "mem_bar", "vadds"),
    "no notify": ((r"asc_sync_notify\(PIPE_MTE2.*", ""), "deadlock", None, "V waits .* MTE2", "asc_sync_wait"),
    "notify twice": ((r"asc_sync_notify\(PIPE_MTE2.*", r"\g<0>\g<0>"), "undefined", None, "still set", "notify"),
    "misaligned load": ((r"(vlds_norm<float>\()", r"\g<1>1 + "), "alignment", "x_ub", "multiple of 32", "vlds"),
    "misaligned copy": ((r"(gm2ub_align\()", r"\g<1>4 + "), "alignment", "x_ub", "multiple of 32", "gm2ub"),
    "read before a tensor": ((r"&\(x\[", "&(x[-1 + "), "bounds", "x", r"at x\[-1\]", "gm2ub"),
    "write past a tensor": ((r"&\(y\[", "&(y[1 + "), "bounds", "y", "MTE3 writes", "ub2gm"),
    "cores share a tile": ((r"\(int32_t\)block_idx", "0"), "conflict", "y", "core 0 writes", "ub2gm"),
    "unknown instruction": ((r"simd_inst::vmuls", "asc_new_scalar"), "unmodelled", None, "asc_new_scalar", "asc_new"),
    "unsupported type": (("simd_inst::vmuls", "simd_inst::vshls"), "unmodelled", None, "not take float32", "vshls"),
}


@pytest.mark.parametrize(("edit", "kind", "buffer", "detail", "line"), EDITS.values(), ids=EDITS)
def test_fault_in_generated_source(run_edited, edit, kind, buffer, detail, line):
    with pytest.raises(SimulatorFault, match=detail) as caught:
        run_edited(*edit)
    fault = caught.value
    assert (fault.kind, fault.buffer) == (kind, buffer)
    assert line in fault.source.splitlines()[fault.line - 1]


def test_a_race_names_the_element_its_version_and_the_other_line(run_edited):
    with pytest.raises(SimulatorFault, match=r"V reads x_ub\[0\] of version 0 ") as caught:
        run_edited(*without_flags("MTE2", "V"))
    other = int(re.search(r"in line (\d+)", caught.value.detail)[1])
    assert "gm2ub" in caught.value.source.splitlines()[other - 1]


def test_a_fault_names_its_place_and_dumps_ub(run_edited):
    with pytest.raises(SimulatorFault) as caught:
        run_edited(r"&\(y\[", "&(y[1 + ")
    fault = pickle.loads(pickle.dumps(caught.value))
    assert str(fault).startswith("bounds fault in affine, core 1, buffer y: ")
    assert f"line {fault.line}: asc_copy_ub2gm_align" in str(fault)
    place = fault.layout["y_ub"]
    assert torch.frombuffer(bytearray(fault.memory[place.start : place.stop]), dtype=torch.float32).eq(3).all()
    assert fault.dump("y_ub").splitlines()[1].split() == [str(place.start), *["00004040"] * 8]
    assert all(f"{name}:" in fault.dump() for name in ("x_ub", "scratch_ub", "y_ub"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps a division by zero")
def test_a_division_by_zero_does_not_end_the_process(run_edited):
    with pytest.raises(SimulatorFault, match="division by zero"):
        run_edited("% cores", "% (cores - 2)")


def test_ub_starts_poisoned_on_every_core(run_edited):
    y = run_edited(r"asc_copy_gm2ub_align", r"if (block_idx == 0) \g<0>").view(4, 2, -1)
    assert y[:, 0].eq(3).all()
    assert y[:, 1].isnan().all()


def lock(pipe, line, mode="BLOCK"):
    return [f"asc_lock(PIPE_{pipe}, 3, ASC_LOCK_{mode});", line, f"asc_unlock(PIPE_{pipe}, 3, ASC_LOCK_{mode});"]


ARRIVE, WAIT = "asc_sync_inter_arrive(PIPE_MTE3, 0);", "asc_sync_inter_wait(PIPE_MTE2, 0);"
FETCH_NEIGHBOUR = "asc_copy_gm2ub_align(b, y + 256 * (1 - block_idx), 1, 256, 0, 0, 0, {}, 0, 0);"
OWN_ROW = "256 * block_idx"
THREADS = "run_threads(cce::dim3(64), [](void*) {{ {} }}, nullptr);"
OWN_BYTE, NEXT_BYTE, FIRST_BYTE = "ub_base()[threadIdx.x]", "ub_base()[threadIdx.x + 1]", "ub_base()[0]"


def exchange(between, other=NEXT_BYTE):
    return THREADS.format(f"write_ubuf({OWN_BYTE}) = 1; {between} read_ubuf({other});")


# The lines of a kernel on two cores, and the fault's kind, buffer and a part of its detail.
SNIPPETS = {
    "copy past a buffer": ([load("a + 896")], "bounds", "a", r"MTE2 writes 256 bytes at a\[896\]"),
    "scalar past UB": (["b[1024] = 1;"], "bounds", "b", r"S writes 1 bytes at b\[1024\] \(UB offset 2048\)"),
    "scalar past a tensor": (["a[0] = x[1024];"], "bounds", "x", r"S reads 1 bytes at x\[1024\]"),
    "past a local array": (["float own[4];", "own[step + 4] = 1;"], "bounds", "own", r"own\[4\] .* of 4 elements"),
    "a pair past a local array": (["float own[3];", "*(float2*)(own + 2) = {};"], "bounds", "own", r"own\[2\]"),
    "scalar read too early": ([load(), "b[0] = a[5];"], "race", "a", r"S reads a\[5\] .* MTE2 .* in line 8"),
    "overlapping copies in": ([load(), load("a + 224")], "race", "a", r"a\[224\] .* pipe barrier"),
    "overlapping copies out": ([store(), store("b", 255)], "race", "y", r"y\[255\].* pipe barrier"),
    "a mutex on one pipe": ([*lock("MTE2", load()), *lock("MTE2", load())], "race", "a", "pipe barrier"),
    "a mutex that does not block": ([*lock("MTE2", load()), *lock("MTE3", store(), "NON_BLOCK")], "race", "a", "flag"),
    "a mutex in two modes": ([lock("V", "")[0], lock("V", "", "NON_BLOCK")[2]], "undefined", None, "other mode"),
    "a mutex held twice": (lock("V", lock("MTE2", "")[0]), "deadlock", None, "mutex 3 is still held by V"),
    "a flag left set": (["asc_sync_notify(PIPE_V, PIPE_S, event_t(2));"], "undefined", None, "never awaited"),
    "too many bursts": (["asc_copy_ub2gm_align(y, a, 4096, 1, {}, 1, 1);"], "undefined", "a", "burst count is 4096"),
    "a negative length": ([load(size=-32)], "undefined", "a", "burst length is -32"),
    "no barrier between cores": ([store("a", OWN_ROW), FETCH_NEIGHBOUR], "conflict", "y", "core 0 writes"),
    "a later core overwrites": (
        [f"if (block_idx == 0) {FETCH_NEIGHBOUR}", store("a", OWN_ROW)],
        "conflict",
        "y",
        "core 1 writes",
    ),
    "a barrier on the wrong pipe": (
        [store("a", OWN_ROW), ARRIVE.replace("MTE3", "V"), WAIT, FETCH_NEIGHBOUR],
        "conflict",
        "y",
        "no barrier",
    ),
    "a sum into what another core writes": (
        ["if (block_idx == 0) asc_set_atomic_add_int8();", store()],
        "conflict",
        "y",
        r"updates y\[0\]",
    ),
    "a thread past a tensor": (
        [THREADS.format("static uint8_t none; if (threadIdx.x == 9) read_gm(none);")],
        "bounds",
        mock.ANY,
        r"\(on thread 9\)",
    ),
    "threads with no barrier": ([exchange("")], "race", "a", r"writes a\[1\] .* thread 0 reads .*\(on thread 1\)"),
    "a warp's barrier between warps": ([exchange("asc_activemask();")], "race", "a", r"a\[32\] .* thread 31 reads"),
    "threads write different values": (
        [THREADS.format(f"write_ubuf({FIRST_BYTE}) = threadIdx.x / 40;")],
        "race",
        "a",
        r"writes a\[0\] .*\(on thread 40\)",
    ),
    "a thread reads a running total": (
        [THREADS.format("int* total = (int*)ub_base(); asc_atomic_add(total, 1); read_ubuf(*total);")],
        "race",
        "a",
        "updates .* thread 0 reads",
    ),
    "one core stays away": ([f"if (block_idx == 0) {ARRIVE}", WAIT], "deadlock", None, "only 1 of 2 cores"),
    "one thread stays away": ([THREADS.format("if (threadIdx.x) asc_syncthreads();")], "deadlock", None, "63 of 64"),
    "threads diverge": (
        [THREADS.format("if (threadIdx.x == 0) asc_syncthreads(); else asc_reduce_add(1);")],
        "deadlock",
        None,
        "threads reach",
    ),
}


@pytest.fixture
def tensors():
    """Two tensors of 1 KiB with a gap between, so that leaving one does not enter the other."""
    storage = torch.arange(4096).to(torch.uint8)
    return storage[:1024], storage[3072:].zero_()


@pytest.mark.parametrize(("body", "kind", "buffer", "detail"), SNIPPETS.values(), ids=SNIPPETS)
def test_fault_in_snippet(ascendc, tensors, body, kind, buffer, detail):
    with pytest.raises(SimulatorFault, match=detail) as caught:
        ascendc(body, cores=2).run([*tensors, 0])
    assert (caught.value.kind, caught.value.buffer) == (kind, buffer)


def test_threads_may_share_what_is_ordered_equal_or_atomic(ascendc, tensors):
    in_warp = exchange("asc_activemask();", "ub_base()[threadIdx.x ^ 1]")
    shared = f"write_ubuf({FIRST_BYTE}) = 7; asc_atomic_add((int*)ub_base() + 1, 1);"
    ascendc([exchange("asc_syncthreads();"), in_warp, THREADS.format(shared), "asc_sync();", store()]).run(
        [*tensors, 0]
    )
    assert tensors[1][:8].tolist() == [7, 1, 1, 1, 65, 1, 1, 1]


def test_mutexes_and_a_barrier_order_two_cores(ascendc, tensors):
    x, y = tensors
    x[256:512] = 7
    own_row = [*lock("MTE2", load("a", OWN_ROW)), *lock("MTE3", store("a", OWN_ROW))]
    as_a_flag = [*lock("MTE2", "", "NON_BLOCK"), *lock("MTE3", "", "NON_BLOCK"), *lock("MTE3", "")]
    neighbour = [FETCH_NEIGHBOUR, *as_a_flag, store("b", f"512 + {OWN_ROW}")]
    ascendc([*own_row, ARRIVE, WAIT, *neighbour], cores=2).run([x, y, 0])
    assert torch.equal(y.view(4, 256), x.view(4, 256)[[0, 1, 1, 0]])


@pytest.mark.level(1)
@pytest.mark.backend("ascend-sim")
def test_registers_and_local_arrays_start_poisoned(ascendc, tensors):
    vector = ["vector_u8 unset;", "vsts_norm(unset, a, 0, asc_create_mask_b8(PAT_ALL));"]
    body = ["vector_part(a, b, 0);", "asc_sync();", store(), "uint8_t local[4];", "y[256] = local[3];"]
    body += ["float largest;", "half least;", "y[257] = max(largest, 1.f) == 1 || min(least, half(1)) == 1;"]
    zeroed = ["for (int i = 0; i < 256; ++i) a[i] = 0;", "asc_sync();"]
    ascendc([*zeroed, *body], vector).run([*tensors, 0])
    assert tensors[1][:258].tolist() == [*[0xFF] * 257, 0]


def test_a_load_past_its_buffer_gets_poison_where_it_races(ascendc, tensors):
    x, y = tensors
    body = [load("a + 992", size=32), "asc_sync();", load("b"), "vector_part(a, b, 0);", "asc_sync();", store()]
    ascendc(body, ["vsts_norm(vlds_norm(a + 992, 0), a, 0, asc_create_mask_b8(PAT_ALL));"]).run([x, y, 0])
    assert y[:256].tolist() == [*range(32), *[0xFF] * 224]


def test_a_load_may_not_leave_the_usable_ub(ascendc, tensors):
    lowered = ascendc(["vector_part(a, b, step);"], ["vlds_norm(a + step, 0);"]).lowered
    whole = [UbBuffer("a", 0, UB_BYTES, UB_BYTES)]
    program = Program(dataclasses.replace(lowered, ub_bytes=UB_BYTES, ub_buffers=whole))
    program.run([*tensors, UB_BYTES - 256])
    with pytest.raises(SimulatorFault, match="past the usable UB"):
        program.run([*tensors, UB_BYTES - 224])


@pytest.mark.parametrize(("destination", "is_ordered"), [("one", True), ("other", False)])
def test_reloading_needs_no_barrier_only_into_the_same_register(ascendc, tensors, destination, is_ordered):
    vector = [
        "vector_bool all = asc_create_mask_b8(PAT_ALL);",
        "vector_u8 one = vdup<uint8_t>(1, all, MODE_ZEROING), other;",
        "simd_inst::vsts_norm(one, a, 0, all);",
        f"{destination} = simd_inst::vlds_norm(a, 0);",
        f"simd_inst::vsts_norm({destination}, b, 0, all);",
    ]
    with nullcontext() if is_ordered else pytest.raises(SimulatorFault, match="mem_bar"):
        ascendc(["vector_part(a, b, 0);", "asc_sync();", store("b")], vector).run([*tensors, 0])
    assert tensors[1].sum() == 256 * is_ordered


def test_pointer_tables_reach_only_the_listed_tensors(ascendc, tensors):
    target, y = tensors
    table = torch.tensor([target.data_ptr()]).view(torch.uint8)
    program = ascendc(["x = (__gm__ uint8_t*)((__gm__ int64_t*)x)[0];", load(), "asc_sync();", store()])
    with pytest.raises(SimulatorFault, match="bounds"):
        program.run([table, y, 0])
    program.run([table, y, 0], indirect=[target])
    assert torch.equal(y[:256], target[:256])
