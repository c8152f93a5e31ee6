"""What the accelerators' sparse attention and indexer do their own way: windows, runs, slabs and guards."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cann_ops_tilelang import config, lightning_indexer, simulate, sparse_attention_backward, sparse_attention_forward
from cann_ops_tilelang.attention import ascend, cuda, reference
from cann_ops_tilelang.attention.operands import Gradients, Operands
from cann_ops_tilelang.backends import dry_run
from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.evaluation.targets import TARGETS
from cann_ops_tilelang.runtime import Call
from cann_ops_tilelang.testing.params import for_backend

TILED = "cann_ops_tilelang.attention.tiled"
WINDOW = 128
on_accelerators = pytest.mark.parametrize("device", [for_backend(name) for name in TARGETS[1:]], indirect=True)
in_simulators = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.backend(f"{name}-sim")) for name in ("ascend", "cuda")]
)


def windows(tokens, step=1, first=0):
    return (first + step * torch.arange(tokens)[:, None] + torch.arange(WINDOW))[None]


def both_ways(device, q, kv, indices, forward=sparse_attention_forward, backward=sparse_attention_backward):
    q, kv, indices = (each.to(device) for each in (q, kv, indices))
    out, lse = forward(q, kv, indices)
    return [each.cpu() for each in (out, lse, *backward(q, out, lse, q, kv, indices)[:2])]


@on_accelerators
@pytest.mark.parametrize("outside", [11, 2**32 + 1])
def test_an_index_past_the_rows_is_an_empty_slot(outside, device, assert_same):
    q, kv, indices = torch.randn(2, 2, 3, 8), torch.randn(2, 11, 8), torch.randint(-1, 3, (2, 2, 9))
    assert_same(both_ways(device, q, kv, indices.where(indices >= 0, outside)), both_ways(device, q, kv, indices))


@on_accelerators
def test_kv_may_have_no_rows(device):
    out, _, grad_q, grad_kv = both_ways(
        device, torch.randn(2, 2, 3, 8), torch.empty(2, 0, 8), torch.full((2, 2, 1), -1)
    )
    assert (out.any(), grad_q.any(), grad_kv.shape) == (False, False, (2, 0, 8))


@on_accelerators
def test_a_count_out_of_range_is_the_nearest_within(device):
    q, weights, keys = torch.ones(1, 3, 1, 1).bfloat16(), torch.ones(1, 3, 1), torch.arange(4).view(1, 4, 1).bfloat16()
    arguments = q, weights, keys, torch.tensor([[-1, 5, 2**32 + 1]])
    assert lightning_indexer(*(each.to(device) for each in arguments), 2).tolist() == [[[-1, -1], [2, 3], [2, 3]]]


@on_accelerators
def test_a_kept_window_is_right_whatever_the_runs_and_slabs(device, monkeypatch, assert_same):
    """Its queries slide, jump, repeat a row, have no slot, and end early. Row 1 leaves the window as NaN."""
    q, kv = torch.randn(2, 7, 2, 16), torch.randn(2, 200, 16)
    indices = torch.cat([windows(7).expand(2, -1, -1), torch.randint(2, 200, (2, 7, 20))], -1)
    indices[0, 3], indices[0, 5, 70:], indices[1, 2, 0], indices[1, 4, :WINDOW] = -1, -1, 9, windows(1, first=60)
    expected = both_ways("cpu", q, kv, indices, reference.sparse_attention_forward, reference.sparse_attention_backward)
    one_query_each = both_ways(device, q, kv, indices)
    assert all(diff(*pair) < 1e-10 for pair in zip(one_query_each, expected, strict=True))

    config.set_num_ai_cores(1)
    assert_same(both_ways(device, q, kv, indices), one_query_each)
    monkeypatch.setattr(f"{TILED}.sparse_attention._SLAB_BYTES", 600_000)  # three to five queries
    assert_same(both_ways(device, q, kv, indices), one_query_each)

    kv[:, 1] = torch.nan
    out, _, grad_q, _ = both_ways(device, q, kv, indices)
    assert out[:, :2].isnan().all()
    assert_same([out[:, 2:], grad_q[:, 2:]], [one_query_each[0][:, 2:], one_query_each[2][:, 2:]])


@on_accelerators
@pytest.mark.parametrize("queries", [3, 11])
def test_the_indexer_takes_slabs_within_a_sequence_and_of_several(queries, device, monkeypatch):
    monkeypatch.setattr(f"{TILED}.lightning_indexer._SLAB_BYTES", queries * 256 * 4)
    operator = cases.OPERATORS["lightning_indexer"]
    assert checking.faults(operator, operator.arguments(tokens=5, batch=3, rows=256), device) == []


@in_simulators
def test_a_windows_keys_are_read_once_for_a_run_of_queries(backend):
    """Beside a window that stands still, one that slides costs a row for each further query, in each direction."""
    tokens, row_bytes = 4, 128 * 4
    q, kv = torch.randn(1, tokens, 16, 128), torch.randn(1, tokens * WINDOW, 128)

    def read(step):
        with simulate(backend) as record:
            config.set_num_ai_cores(1)
            both_ways("cpu", q, kv, windows(tokens, step))
        counts = [each.counts for each in record.launches if each.name in ("attend", "by_query")]
        # CUDA's bytes are those that a block touches at all, and would hide a second read.
        return torch.tensor([each.get("gm_read_bytes") or 16 * each["global_accesses"] for each in counts])

    still = read(0)
    assert (read(1) - still).tolist() == [(tokens - 1) * row_bytes] * 2
    assert (read(WINDOW) - still).tolist() == [(tokens - 1) * WINDOW * row_bytes] * 2


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
        results = function(*arguments, **keywords or {})
        self.elements = max(self.elements, *(each.numel() for each in tree_leaves(results)))
        return results


@in_simulators
def test_the_launchers_read_no_value_and_hold_nothing_of_queries_by_rows(backend):
    """Tensors on the `meta` device have no values, so a step that would wait for the device fails."""
    family, call = {"ascend": ascend, "cuda": cuda}[backend], Call("any", backend, 72, torch.device("cpu"))
    call.device, tokens, rows = torch.device("meta"), 1 << 12, 1 << 17
    with call.device:
        q, kv, lse = torch.empty(1, tokens, 2, 128), torch.empty(1, rows, 128), torch.empty(1, tokens, 2)
        indices, sinks = torch.empty(1, tokens, 16, dtype=torch.int32), torch.empty(2)
        operands = Operands(q, kv, indices, sinks, torch.empty(1, tokens, 64), 1.0, 1.0)
    with dry_run.listing() as wanted, LargestTensor() as largest:
        family.sparse_attention.forward(call, operands=operands, out=q, lse=lse)
        grads = Gradients(q, kv, sinks)
        family.sparse_attention_backward.backward(call, operands=operands, grad_out=q, out=q, lse=lse, grads=grads)
        family.lightning_indexer.choose(call, q=q, weights=lse, keys=kv, counts=indices[..., 0], indices=indices)
    assert {"attend", "by_row", "keep_best"} <= {each.function for each in wanted}
    assert kv.numel() <= largest.elements <= tokens * rows // 8


@pytest.mark.backend("cuda-sim")
@pytest.mark.level(1)
@pytest.mark.parametrize("name", ["sparse_attention_forward", "sparse_attention_backward"])
@pytest.mark.parametrize(("kibibytes", "dtype"), [(163, "bf16"), (99, "fp32")], ids=["sm_80", "sm_89"])
def test_a_gpu_with_less_shared_memory_keeps_less_of_the_window(kibibytes, dtype, name, monkeypatch):
    monkeypatch.setattr("cann_ops_tilelang.backends.cuda.shared_memory_limit", lambda _: kibibytes << 10)
    operator, heads = cases.OPERATORS[name], 64 if dtype == "bf16" else 16
    arguments = operator.arguments(tokens=3, heads=heads, size=512, history=140, window=WINDOW, chosen=16, dtype=dtype)
    with simulate("cuda") as record:
        config.set_num_ai_cores(1)
        assert checking.faults(operator, arguments, torch.device("cpu")) == []
    assert 0.8 * kibibytes < max(each.counts["shared_bytes"] for each in record.launches) / 1024 <= kibibytes
