import io
import os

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
