import copy
import io
import os
import pickle
import re
import resource
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import config
from cann_ops_tilelang.backends.cpu import ceilings, memory, storages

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


def test_idle_mappings_make_way_before_the_pool_passes_its_peak():
    config.set_cpu_pool_limit(64 * MIB)
    allocate(8)
    allocate(2)
    assert memory.pooled_bytes() == 10 * MIB  # within a quarter of the limit, all stay
    held = [allocate(32), allocate(16), allocate(8)]
    assert memory.pooled_bytes() == 0
    del held[1], held[1]
    held.append(allocate(12))
    assert memory.pooled_bytes() == 8 * MIB  # the older made room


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


@pytest.mark.level(1)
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
    allocate(4)
    assert memory.pooled_bytes() == 0


def test_a_pytorch_whose_storages_are_not_understood_gets_no_pool(monkeypatch):
    monkeypatch.setattr(storages, "_fields", lambda: None)
    assert allocate(4).untyped_storage().resizable()
    assert memory.pooled_bytes() == 0


def regrown(tensor):
    """FSDP frees and restores its parameters in this way."""
    values, size = tensor.clone(), tensor.untyped_storage().nbytes()
    assert tensor.untyped_storage().resize_(0).nbytes() == 0
    tensor.untyped_storage().resize_(size)
    return tensor.copy_(values)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.resize_(5000, 1024)[:3072],
        lambda tensor: tensor.resize_(2),
        lambda tensor: tensor.set_(tensor.untyped_storage(), 1024, (4000, 1024))[:3000],
        lambda tensor: torch.add(torch.ones(4 * MIB, dtype=torch.uint8), 1, out=tensor.resize_(0)),
        regrown,
        torch.Tensor.share_memory_,
        copy.deepcopy,
        lambda tensor: pickle.loads(pickle.dumps(tensor)),
        lambda tensor: torch.from_numpy(tensor.numpy()[1:]),
    ],
)
def test_a_pooled_result_changes_as_any_tensor_does(change):
    plain = torch.randint(1, 256, (3072, 1024), dtype=torch.uint8)
    actual, expected = change(allocate(3).copy_(plain)), change(plain)
    allocate(3).zero_()  # it takes the mapping, if that is free
    assert torch.equal(actual, expected)
    assert actual.untyped_storage().nbytes() == expected.untyped_storage().nbytes()


def test_a_storage_that_is_emptied_gives_its_memory_back():
    result = allocate(4)
    result.untyped_storage().resize_(0)
    assert memory.pooled_bytes() == 4 * MIB


def kibibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])


@pytest.mark.parametrize(("temporary", "size"), [(4, 1.6), (2, 1), (4, 2.1), (10, 8.1)])
def test_kept_results_hold_about_their_own_size(temporary, size):
    before, kept = kibibytes("Anonymous"), []
    for _ in range(20):
        allocate(temporary).fill_(1)
        kept.append(allocate(size).fill_(1))
    ops.release_memory()
    assert kibibytes("Anonymous") - before < 1.15 * 20 * size * 1024


@contextmanager
def address_space_for(mebibytes):
    outer = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + mebibytes * MIB, outer[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, outer)


@pytest.mark.parametrize("size", [0.9, 300])
def test_idle_memory_goes_back_before_a_result_fails(size):
    allocate(900)
    with address_space_for(16):
        results = [allocate(size) for _ in range(int(600 / size))]
    assert sum(result.nbytes for result in results) > 590 * MIB


def test_under_a_limit_idle_memory_is_left_to_pytorch():
    with address_space_for(1000):
        allocate(900)
        assert torch.empty(900 * MIB, dtype=torch.uint8).nbytes == 900 * MIB


def test_the_system_may_take_all_but_the_newest_idle_pages(monkeypatch):
    monkeypatch.setattr(ceilings, "resident", lambda: 64 * 10 * MIB)
    before = kibibytes("LazyFree")
    allocate(16).fill_(1)
    allocate(8).fill_(1)
    assert 15 * 1024 < kibibytes("LazyFree") - before < 17 * 1024
    assert memory.pooled_bytes() == 24 * MIB


@pytest.mark.parametrize("file", ["pod/memory.max", "memory/pod/job/memory.limit_in_bytes"])
def test_a_containers_limit_is_found(file, tmp_path, monkeypatch):
    for name, text in {"cgroup": "0::/pod/job\n", "pod/job/memory.max": "max\n", file: "12345\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(ceilings, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(ceilings, "_GROUPS", tmp_path)
    assert ceilings.resident.__wrapped__() == 12345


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


def test_autograd_adds_into_a_pooled_gradient_in_place():
    addresses = []

    class Pooled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sum()

        @staticmethod
        def backward(ctx, grad):
            result = memory.empty((memory.SMALLEST_POOLED,), torch.float32).fill_(1)
            addresses.append(result.data_ptr())
            return result

    x = torch.zeros(memory.SMALLEST_POOLED, requires_grad=True)
    (grad,) = torch.autograd.grad(Pooled.apply(x) + Pooled.apply(x), x)
    assert (grad.unique().item(), grad.data_ptr() in addresses) == (2, True)
