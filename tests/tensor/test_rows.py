"""`gather` and `unbind`: the bytes of any dtype, entries that are no rows, and gradients."""

import pytest
import torch

from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.tensor.gather import gather
from cann_ops_tilelang.tensor.unbind import unbind

from ..backends.ascend import kernel_checks as checks

DTYPES = torch.bool, torch.float8_e4m3fn, torch.int16, torch.float64, torch.complex128


def test_an_entry_that_is_no_row_gives_zeros(device):
    x = torch.arange(1.0, 4.0)[:, None].expand(3, 1028).to(device)
    index = torch.tensor([2, -1, 3, 0, 2**32, -(2**63), 2]).to(device)
    out = torch.full((7, 1028), torch.nan, device=device)
    assert gather(x, index, out) is out
    assert torch.equal(out.cpu(), torch.tensor([3.0, 0, 0, 1, 0, 0, 3])[:, None].expand(7, 1028))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(5,), (5, 3, 2)], ids=str)
def test_any_dtype_and_rank(dtype, shape):
    raw = torch.randint(2 if dtype == torch.bool else 256, (*shape, dtype.itemsize), dtype=torch.uint8)
    x, index = raw.view(dtype).squeeze(-1), torch.tensor([4, 0, 4])
    rows = unbind(x)
    assert [(row.shape, row.dtype) for row in rows] == [(shape[1:], dtype)] * 5
    assert len({row.untyped_storage().data_ptr() for row in (x, *rows)}) == 6
    assert torch.equal(torch.stack([row[..., None].view(torch.uint8) for row in rows]), raw)
    assert torch.equal(gather(x, index)[..., None].view(torch.uint8), raw[index])


@pytest.mark.parametrize("name", ["gather", "unbind"])
@pytest.mark.level(2, backend="ascend-sim")
@pytest.mark.level(2, backend="cuda-sim")
def test_every_width(name, device):
    for hidden in (*range(1, 70), 255, 256, 257, 4097, 65535, 65536, 65537):
        arguments = checks.arguments_for(name, tokens=1 + hidden % 2, hidden=hidden, rows=3, dtype="uint8")
        assert checking.faults(cases.OPERATORS[name], arguments, device) == [], hidden


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_gradients_of_a_repeated_row_are_added_in_fp32(is_compiled):
    x, index = torch.zeros(3, 2, 2, dtype=torch.bfloat16, requires_grad=True), torch.tensor([2] * 512 + [-1, 3, 0])
    function = torch.compile(gather, fullgraph=True, backend="aot_eager") if is_compiled else gather
    function(x, index).sum().backward()
    assert x.grad.flatten(1).tolist() == [[1] * 4, [0] * 4, [512] * 4]


def test_each_row_passes_its_own_gradient():
    x = torch.zeros(3, 2, requires_grad=True)
    rows = unbind(x)
    (rows[0] + 5 * rows[2].mul_(2)).sum().backward()
    assert x.grad.tolist() == [[1, 1], [0, 0], [10, 10]]


def test_refusals():
    for nothing in (torch.zeros(()), torch.zeros(0, 4)):
        with pytest.raises(ValueError, match="from_ must have shape"):
            unbind(nothing)
    x, index = torch.zeros(4, 4), torch.arange(4)
    for arguments, error, message in [
        ((torch.zeros(()), index), ValueError, "x must have shape"),
        ((x, index, torch.zeros(4, 4).half()), TypeError, "out must have dtype"),
        ((x, index, torch.zeros(3, 4)), ValueError, "out must have shape"),
        ((x, index, torch.zeros(4, 4).T), ValueError, "out is written"),
        ((x, index, x), ValueError, "out must not overlap x"),
    ]:
        with pytest.raises(error, match=message):
            gather(*arguments)
