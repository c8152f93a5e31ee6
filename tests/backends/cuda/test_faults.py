"""Each fault of the simulator, injected into the generated source of a kernel that is right."""

import pytest
import torch

from cann_ops_tilelang.backends.cuda import SimulatorFault

BARRIER = r"__syncthreads\(\);"
STAGING = r"\*\(float4\*\)\(staged .* = \*.*"
COPY = "tl::cp_async_gs<16>(staged + 4 * threadIdx.x, x + 4 * threadIdx.x); tl::cp_async_commit();"

FAULTS = {
    "past a tensor": (r"\(x \+ ", "(x + 4 + ", "bounds", "x", r"thread 63 reads x\[256\] .* outside its 256 elements"),
    "before a tensor": (r"\(y \+ ", "(y + -4 + ", "bounds", "y", r"thread 0 writes y\[-4\]"),
    "past shared memory": (r"\(staged \+ (?=.* = \*)", "(staged + 4 + ", "bounds", "staged", r"writes staged\[256\]"),
    "past an array": (r"\] = pack\[0\];", "] = pack[4];", "bounds", "pack", r"reads pack\[4\], outside its 4 elements"),
    "misaligned": (r"\(x \+ ", "(x + 2 + ", "alignment", "x", r"16 bytes, but x\[2\] lies 8 past"),
    "no barrier": (BARRIER, "", "race", "staged", r"writes staged\[128\], which thread 31 reads in line"),
    "a warp's barrier": (BARRIER, "__syncwarp();", "race", "staged", "no barrier between"),
    "some pass a barrier by": (BARRIER, r"if (threadIdx.x < 60) \g<0> else return;", "deadlock", None, "60 of 64"),
    "two barriers": (BARRIER, r"if (threadIdx.x < 9) {\n\g<0>\n} else {\n\g<0>\n}", "deadlock", None, "others at that"),
    "a lane has left": (
        BARRIER,
        r"\g<0> if (threadIdx.x == 3) return;",
        "undefined",
        None,
        "lane 3, which is not running",
    ),
    "a lane is elsewhere": (BARRIER, r"if (threadIdx.x % 32) __syncwarp(); \g<0>", "deadlock", None, "reach"),
    "a lane outside the mask": (r"\(uint\)4294967295", "0xffff", "undefined", None, "under the mask 0xffff"),
    "a source outside the mask": (r"\(uint\)4294967295", "1u << threadIdx.x % 32", "undefined", None, "lies outside"),
    "division by zero": (BARRIER, r"\g<0> pack[0] = blockDim.x / blockIdx.x;", "undefined", None, "division by zero"),
    "an assertion": (
        BARRIER,
        r'device_assert_with_msg(rows > 1, "x[0] is wrong");',
        "assertion",
        None,
        "x.0. is wrong",
    ),
    "an unknown function": (BARRIER, "tl::cluster_sync();", "unmodelled", None, ": cluster_sync is not modelled\n"),
    "a barrier for each warp": (
        BARRIER,
        "tl::__sync_thread_partial(1 + threadIdx.x / 32, 32);",
        "race",
        "staged",
        "no barrier",
    ),
    "inline PTX": (BARRIER, 'asm volatile("bar.sync 0;");', "unmodelled", None, "inline PTX"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_names_its_kind_buffer_and_line(name, run):
    pattern, replacement, kind, buffer, detail = FAULTS[name]
    with pytest.raises(SimulatorFault, match=detail) as caught:
        run(pattern, replacement)
    fault = caught.value
    assert (fault.kind, fault.buffer) == (kind, buffer)
    assert (buffer or ";") in fault.source.splitlines()[fault.line - 1]


@pytest.mark.parametrize(
    ("prelude", "detail"),
    [
        ('extern "C" __device__ float own(float);', "own is not modelled"),
        ("#include <cutlass/array.h>", "the header cutlass/array.h is not modelled"),
        ("#include <limits>\n__device__ float own(float x) { return hexp(half_t(x)); }", "header of this line is not"),
    ],
    ids=["a function with no body", "a header that is missing", "a header that clashes"],
)
def test_a_prelude_that_cannot_be_built_is_refused_without_the_compilers_words(prelude, detail, run):
    with pytest.raises(SimulatorFault, match=detail) as caught:
        run(r'(?s)(extern "C".*)' + BARRIER, rf"{prelude}\n\1 y[0] = own(1);")
    assert caught.value.kind == "unmodelled"


def test_two_blocks_write_the_same_bytes(run):
    with pytest.raises(SimulatorFault, match="which another block writes") as caught:
        run(BARRIER, r"\g<0> if (threadIdx.x == 0) sums[0] = blockIdx.x + 0.5f;", rows=2)
    assert (caught.value.kind, caught.value.core) == ("conflict", 1)


def test_shared_memory_starts_poisoned_and_can_be_dumped(run):
    assert run(STAGING, "", rows=2).isnan().all()
    with pytest.raises(SimulatorFault) as caught:
        run(BARRIER, r"\g<0> device_assert(false);")
    assert caught.value.dump("shared").splitlines()[1].split()[1:4] == ["00000000", "0000803f", "00000040"]


@pytest.mark.parametrize("combined", ["own[0] + 1", "max(own[0], 1.f)", "min(1.f, own[0])"])
def test_a_threads_floats_start_with_a_nan_that_no_maximum_drops(combined, run):
    assert run(BARRIER, rf"\g<0>\nfloat own[1];\ny[threadIdx.x] = {combined}; return;")[0, :64].isnan().all()


def test_a_threads_integers_start_large_and_of_either_sign(run):
    y = run(BARRIER, r"\g<0>\nint own[1];\ny[threadIdx.x] = own[0]; return;")
    assert (y[0, 0] > 2**30, y[0, 1] < -(2**30)) == (True, True)


def test_an_asynchronous_copy_may_be_read_once_its_group_is_waited_for(run):
    assert torch.equal(run(STAGING, COPY + "tl::cp_async_commit(); tl::cp_async_wait<1>();"), run(BARRIER, r"\g<0>"))
    with pytest.raises(SimulatorFault, match="before the wait for the asynchronous copy"):
        run(STAGING, COPY + "tl::cp_async_wait<1>();")
    with pytest.raises(SimulatorFault, match="no barrier between"):
        run(BARRIER, rf"\g<0> {COPY}")


def test_every_second_block_runs_its_threads_backwards(run_body):
    y = run_body("static int turn; y[blockIdx.x * 256 + threadIdx.x] = turn++ % 64;", rows=2)
    assert y[:, :64].tolist() == [list(range(64)), list(range(63, -1, -1))]


ON_AN_MBARRIER = (
    "\n__shared__ uint64_t word[1];\nauto landed = (Barrier*)word;\n"
    "if (!threadIdx.x) landed->init(64); __syncthreads();\n"
    f"{COPY} tl::mbarrier_cp_async_arrive_noinc(*landed);"
)


@pytest.mark.level(1)
@pytest.mark.backend("cuda-sim")
def test_an_mbarrier_stands_in_for_a_copys_wait_and_its_barrier(run):
    staging_and_barrier = rf"{STAGING}\s+{BARRIER}"
    assert torch.equal(run(staging_and_barrier, ON_AN_MBARRIER + "landed->wait(0);"), run(BARRIER, r"\g<0>"))
    with pytest.raises(SimulatorFault, match="before the wait for the asynchronous copy"):
        run(staging_and_barrier, ON_AN_MBARRIER + "__syncthreads();")


@pytest.mark.level(1)
@pytest.mark.backend("cuda-sim")
def test_votes(run):
    votes = [
        "__ballot_sync(~0u, threadIdx.x % 32 == 3)",
        "__match_any_sync(~0u, threadIdx.x / 2) & 0xff",
        "__all_sync(~0u, threadIdx.x != 40)",
        "__syncthreads_count(threadIdx.x < 37)",
    ]
    stores = "".join(f"y[{64 * index} + threadIdx.x] = {vote};" for index, vote in enumerate(votes))
    pairs = [3, 3, 12, 12, 48, 48, 192, 192] + [0] * 24
    assert run(BARRIER, f"{stores} return;").view(4, 64).tolist() == [
        [8] * 64,
        pairs * 2,
        [1] * 32 + [0] * 32,
        [37] * 64,
    ]


def test_lanes_that_have_ended_are_not_waited_for(run_body):
    y = run_body(
        """if (threadIdx.x % 32 >= 4) return;
        y[blockIdx.x * 256 + threadIdx.x] = __shfl_xor_sync(~0u, threadIdx.x, 1) + 100 * __ballot_sync(~0u, true);
        y[blockIdx.x * 256 + threadIdx.x + 4] = __shfl_down_sync(~0u, 1.f, 3);""",
        rows=2,
    )
    assert y[:, :5].tolist() == [[1501, 1500, 1503, 1502, 1]] * 2
    assert y[:, 5:8].isnan().all()
    with pytest.raises(SimulatorFault, match="ldmatrix needs all of warp 0, but only the lanes 0xffff "):
        run_body("int own; if (threadIdx.x < 16) tl::ptx_ldmatrix_x1(staged, &own);")


def test_a_barrier_of_some_lanes_orders_only_those(run_body):
    body = """staged[threadIdx.x] = threadIdx.x + 1;
    if (threadIdx.x >= 4) return;
    __syncwarp({});
    y[threadIdx.x] = staged[threadIdx.x ^ {}];"""
    assert run_body(body.format(15, 1))[0, :4].tolist() == [2, 1, 4, 3]
    for mask in ("15", "~0u"):
        with pytest.raises(SimulatorFault, match="no barrier between"):
            run_body(f"if (blockIdx.x) {{\n{body.format(mask, 4)}\n }}", rows=2)


def test_the_active_lanes_are_those_at_the_same_line(run_body):
    y = run_body(
        """__syncthreads();
        if (threadIdx.x < 3) {
          y[blockIdx.x * 256 + threadIdx.x] = __activemask();
        } else if (threadIdx.x < 5) {
          y[blockIdx.x * 256 + threadIdx.x] = __activemask();
        }
        __syncthreads();""",
        rows=2,
    )
    assert y[:, :6].tolist() == [[7, 7, 7, 24, 24, 0]] * 2


def test_an_atomic_on_shared_memory_needs_a_first_value(run_body):
    count = "AtomicAdd((&(((int*)staged)[0])), 1); __syncthreads(); y[threadIdx.x] = ((int*)staged)[0];"
    assert run_body(f"((int*)staged)[0] = -1; __syncthreads(); {count}")[0, 0] == 63
    with pytest.raises(SimulatorFault, match=r"updates staged\[0\], which was never written"):
        run_body(count)


def test_an_access_of_32_bytes_is_checked_to_its_end(run_body):
    move = "if (!threadIdx.x) tl::store_global_256(&(y[8]), tl::load_global_256(&(*(ulonglong4*)(x + {}))));"
    assert run_body(move.format(248))[0, 7:17].tolist() == [0, *range(248, 256), 0]
    with pytest.raises(SimulatorFault, match=r"reads x\[256\] .* outside its"):
        run_body(move.format(252))
