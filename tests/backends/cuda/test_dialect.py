"""The helpers that the CUDA kernels share."""

import importlib

import pytest
import torch

from cann_ops_tilelang.testing.params import for_backend


@pytest.fixture
def dialect():
    return importlib.import_module("cann_ops_tilelang.backends.cuda.dialect")


@pytest.mark.parametrize(("most_threads", "chunks"), [(128, 1), (256, 1), (512, 1), (512, 2), (512, 4)])
def test_the_threads_of_a_row_have_its_packs_and_no_others(most_threads, chunks, dialect, monkeypatch):
    for width in [*range(1, 600), *range(600, 20000, 8)]:
        row = dialect.row(torch.bfloat16, width, most_threads, chunks)
        assert row.threads <= most_threads
        assert (row.chunks - 1) * row.threads < row.packs <= row.chunks * row.threads
        monkeypatch.setattr(dialect, "thread", lambda last=row.threads - 1: last)
        assert row.has(row.chunks - 1) == (row.column(row.chunks - 1) < width)


@pytest.mark.parametrize("device", list(map(for_backend, ["cuda-sim", "cuda"])), indirect=True)
def test_a_product_of_tiles(device, sample):
    a, b, total = (torch.randint(-99, 99, shape).float() for shape in ((16, 16), (8, 16), (16, 8)))
    actual = total.to(device, copy=True)
    sample("tile_product")(*(each.bfloat16().view(torch.int32).to(device) for each in (a, b)), actual)
    assert torch.equal(actual.cpu(), total + a @ b.T)


@pytest.mark.parametrize("device", list(map(for_backend, ["cuda-sim", "cuda"])), indirect=True)
def test_every_lane_gets_the_signed_maximum_of_its_warp(device, sample):
    x = torch.randperm(64, dtype=torch.int32) - 40
    actual = torch.empty_like(x, device=device)
    sample("warp_maxima")(x.to(device), actual)
    assert torch.equal(actual.cpu(), x.view(2, 32).amax(1).repeat_interleave(32))
