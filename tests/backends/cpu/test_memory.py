import io
import os
import sys

import psutil
import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import config
from cann_ops_tilelang.backends.cpu import memory

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _empty_pool():
    ops.release_memory()


def allocate(mebibytes):
    return memory.empty((int(mebibytes * 1024), 1024), torch.uint8)


def test_memory_is_reused_only_when_the_last_view_is_gone():
    first = allocate(4)
    address, view = first.data_ptr(), first[5:]
    del first
    other = allocate(4)
    assert other.data_ptr() != address
    del view
    assert allocate(3.9).data_ptr() == address


def test_a_small_result_does_not_take_a_large_mapping():
    allocate(32)
    small = allocate(2)
    assert (small.untyped_storage().nbytes(), memory.pooled_bytes()) == (2 * MIB, 32 * MIB)


def test_the_pool_is_bounded_and_can_be_released():
    config.set_cpu_pool_limit(10 * MIB)
    results = [allocate(size) for size in (4, 4, 4, 12)]
    del results
    assert memory.pooled_bytes() == 8 * MIB
    ops.release_memory()
    assert memory.pooled_bytes() == 0


def test_growing_results_leave_one_mapping_behind():
    for size in range(1, 65):
        allocate(size)
    assert memory.pooled_bytes() == 64 * MIB


def test_results_of_neighbouring_sizes_settle_on_their_mappings():
    def step():
        allocate(8)
        held = allocate(10), allocate(8), allocate(12)
        return {result.data_ptr() for result in held}

    step(), step()
    settled = memory._idle.copy()
    assert step() == step()
    assert set(memory._idle) == set(settled)


def test_ten_thousand_calls_of_changing_shapes_leave_memory_flat():
    """No shape comes twice. One call in fifty has a pooled result, and those keep growing."""
    values = torch.randn(16 * MIB, dtype=torch.bfloat16)

    def use_after(steps):
        for step in steps:
            rows, columns = (128 + step // 2, 4096) if step % 50 == 0 else (1 + step % 16, 130 + step // 16)
            x = values[: rows * columns].view(rows, columns)
            ops.per_token_cast_back(ops.per_token_cast(x, "e4m3", 128), "bf16", 128)
        return sys.getallocatedblocks(), psutil.Process().memory_info().rss - memory.pooled_bytes()

    (blocks, resident), (later_blocks, later_resident) = use_after(range(500)), use_after(range(500, 5500))
    assert later_blocks - blocks < 20_000  # the plans of two operators, which are about 30 blocks each
    assert later_resident - resident < 16 * MIB
    assert memory.pooled_bytes() <= 48 * MIB  # the largest pair of results takes 34


def test_without_a_pool_results_are_pytorchs_own():
    allocate(4)
    config.set_cpu_pool_limit(0)
    assert allocate(4).untyped_storage().resizable()
    assert memory.pooled_bytes() == 0


def test_a_pooled_result_is_an_ordinary_tensor():
    result = allocate(3).fill_(7)
    assert result._base is None
    saved = io.BytesIO()
    torch.save(result, saved)
    assert saved.tell() < 3.01 * MIB
    result.share_memory_()
    allocate(3).zero_()  # it may take the mapping that `result` left
    assert (result == 7).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_has_its_own_copy():
    result = allocate(2).fill_(1).numpy()
    if (child := os.fork()) == 0:
        result[:] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert (result == 1).all()


def test_exhausted_memory_is_pytorchs_error():
    with pytest.raises(torch.OutOfMemoryError):
        memory.empty((1 << 60,), torch.uint8)
