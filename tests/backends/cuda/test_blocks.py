"""How blocks hand data to each other in the simulator: through a barrier of the grid, or a release and an acquire."""

import pytest

from cann_ops_tilelang.backends.cuda import SimulatorFault

RELAXED, ACQUIRE, RELEASE, BOTH = 0, 2, 3, 4
GRID = "cooperative_groups::this_grid().sync();"
OWN, NEXT = "y[blockIdx.x * 256 + threadIdx.x]", "y[(blockIdx.x + 1) % rows * 256 + threadIdx.x]"


def rotation(first=GRID, second=GRID):
    """Each block takes the next one's values, and adds what it has kept in shared memory meanwhile."""
    return f"""{OWN} = blockIdx.x + 1;
    staged[threadIdx.x] = 10 * blockIdx.x;
    {first}
    float taken = {NEXT} + staged[63 - threadIdx.x];
    {second}
    {OWN} = taken;"""


def test_a_barrier_of_the_grid_orders_all_blocks_and_keeps_their_shared_memory(run_body):
    assert run_body(rotation(), rows=3)[:, :64].tolist() == [[2] * 64, [13] * 64, [21] * 64]


def test_an_mbarrier_keeps_its_phase_across_a_barrier_of_the_grid(run_body):
    body = f"""auto own = (Barrier*)staged;
    if (!threadIdx.x) own->init(blockIdx.x + 2); __syncthreads();
    if (threadIdx.x <= blockIdx.x) own->arrive();
    {GRID}
    if (!threadIdx.x) own->arrive();
    own->wait(0);
    {OWN} = 1;"""
    assert run_body(body, rows=2).sum() == 128


@pytest.mark.parametrize(
    ("body", "rows", "kind", "detail"),
    [
        (rotation(first="__syncthreads();"), 3, "conflict", "which another block reads"),
        (rotation(second="__syncthreads();"), 3, "conflict", "which another block"),
        (f"if (blockIdx.x) {GRID}", 3, "deadlock", "only 2 of 3 blocks"),
        (f"if (threadIdx.x) {GRID}", 3, "deadlock", "only 63 of 64 threads"),
        (GRID, 132 * 32 + 1, "deadlock", "at most 4224"),
    ],
    ids=["none before a read", "none after a read", "a block passes by", "a thread passes by", "too many blocks"],
)
def test_a_fault_of_the_grids_barrier_is_caught(body, rows, kind, detail, run_body):
    with pytest.raises(SimulatorFault, match=detail) as caught:
        run_body(body, rows)
    assert caught.value.kind == kind


def last_block_sums(order=BOTH, barrier="__syncthreads();"):
    """The block that draws the last ticket reads what all have written and added, and resets the counter."""
    return f"""{OWN} = blockIdx.x + 1;
    AtomicAdd((&(sums[1])), 1.f);
    {barrier}
    if (!threadIdx.x) staged[0] = AtomicAddRet((&(sums[0])), 1.f, {order});
    __syncthreads();
    if (staged[0] < rows - 1) return;
    float total = sums[1];
    for (int row = 0; row < rows; ++row) total += y[row * 256 + 63 - threadIdx.x];
    y[64 + threadIdx.x] = total;
    if (!threadIdx.x) sums[0] = 0;"""


def test_the_last_block_may_read_what_the_others_released(run_body):
    assert run_body(last_block_sums(), rows=4)[0, 64:128].tolist() == [4 * 64 + 10] * 64


@pytest.mark.parametrize(
    "change", [{"order": RELAXED}, {"order": ACQUIRE}, {"order": RELEASE}, {"barrier": "__syncwarp();"}], ids=str
)
def test_a_ticket_needs_both_orders_and_a_barrier(change, run_body):
    with pytest.raises(SimulatorFault, match="which another block writes"):
        run_body(last_block_sums(**change), rows=4)


def relay(barrier="__syncthreads();", order=RELEASE):
    """Each block waits for a flag of the one before it, and then adds the first block's values to its own."""
    return f"""if (blockIdx.x && !threadIdx.x) while (!AtomicLoad((&(sums[2 * blockIdx.x - 2])), {ACQUIRE}));
    {barrier}
    {OWN} = blockIdx.x ? y[threadIdx.x] + blockIdx.x : 5;
    __syncthreads();
    if (threadIdx.x == 9) AtomicStore((&(sums[2 * blockIdx.x])), 1.f, blockIdx.x == 1 ? {order} : {RELEASE});"""


def test_order_passes_along_a_chain_of_flags_until_a_link_is_missing(run_body):
    assert run_body(relay(), rows=4)[:, 0].tolist() == [5, 6, 7, 8]
    for change, block in (({"barrier": ""}, 1), ({"order": RELAXED}, 2)):
        with pytest.raises(SimulatorFault, match="which another block writes") as caught:
            run_body(relay(**change), rows=4)
        assert caught.value.core == block


def test_a_release_covers_only_what_came_before_it(run_body):
    body = f"""if (threadIdx.x) return;
    AtomicAdd((&(sums[0])), 1.f, {BOTH});
    y[0] = y[0] + 1;"""
    with pytest.raises(SimulatorFault, match="which another block writes"):
        run_body(body, rows=2)
    assert run_body(f"{body} AtomicAdd((&(sums[0])), 1.f, {RELEASE});", rows=3)[0, 0] == 3


def test_a_write_must_follow_the_reads_of_every_block(run_body):
    body = f"""if (threadIdx.x) return;
    float seen = y[0];
    if (blockIdx.x != SILENT) AtomicAdd((&(sums[0])), 1.f, {BOTH});
    if (blockIdx.x == 3) y[0] = seen + 1;"""
    assert run_body(body.replace("SILENT", "9"), rows=4)[0, 0] == 1
    for silent in "01":
        with pytest.raises(SimulatorFault, match="which another block reads"):
            run_body(body.replace("SILENT", silent), rows=4)
