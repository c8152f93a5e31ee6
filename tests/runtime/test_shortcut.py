"""A call that has come often skips the dispatcher, but never where that would show."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends.cpu import replay

NAME = "engram_fused_weight"


@pytest.fixture
def usual_calls(monkeypatch):
    calls, run = [], replay.Replayer.run
    monkeypatch.setattr(replay.Replayer, "run", lambda *arguments: calls.append(0) or run(*arguments))
    return calls


@pytest.fixture
def pair():
    """Two tensors whose product has taken the shortcut."""
    a, b = torch.rand(16, 16), torch.rand(16, 16)
    for _ in range(4):
        ops.engram_fused_weight(a, b)
    return a, b


def test_a_repeated_call_skips_the_dispatcher(pair, usual_calls):
    a, b = torch.rand(16, 16), torch.rand(16, 16)
    assert torch.equal(ops.engram_fused_weight(a, b), a * b)
    assert not usual_calls


@pytest.mark.parametrize(
    "change",
    [torch.t, torch._neg_view, torch.nn.Parameter, lambda a: a[:1].expand(16, 16), lambda a: torch.cat([a, a])[16:]],
)
def test_other_tensors_of_the_same_shape(pair, change):
    a, b = change(pair[0]), pair[1]
    for _ in range(4):
        assert torch.equal(ops.engram_fused_weight(a, b), a * b)
    assert torch.equal(ops.engram_fused_weight(b, b), b * b)


def test_another_dtype_is_still_refused(pair):
    with pytest.raises(TypeError, match="must have dtype"):
        ops.engram_fused_weight(pair[0].int(), pair[1])


def test_a_number_of_another_type_is_still_refused():
    x = torch.randn(4, 256).bfloat16()
    for _ in range(4):
        ops.per_block_cast(x, "e4m3", (128, 128))
    for arguments in [((128.0, 128),), ((128, 128), 0)]:
        with pytest.raises(TypeError, match="must be a"):
            ops.per_block_cast(x, "e4m3", *arguments)


def test_a_gradient_is_recorded_once_it_is_wanted(pair):
    a, b = pair[0].requires_grad_(), pair[1]
    with torch.no_grad():
        assert not any(ops.engram_fused_weight(a, b).requires_grad for _ in range(4))
    ops.engram_fused_weight(a, b).sum().backward()
    assert torch.equal(a.grad, b)
    assert torch.equal(torch.func.grad(lambda a: ops.engram_fused_weight(a, b).sum())(a.detach()), b)


def test_modes_tracers_and_the_profiler_see_the_call(pair):
    seen = []

    def note(_, function, types, arguments=(), keywords=None):
        seen.append(str(function))
        return function(*arguments, **(keywords or {}))

    for base, method in ((TorchDispatchMode, "__torch_dispatch__"), (TorchFunctionMode, "__torch_function__")):
        with type("Mode", (base,), {method: note})():
            ops.engram_fused_weight(*pair)
        assert NAME in seen.pop()
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        ops.engram_fused_weight(*pair)
    assert any(NAME in event.name for event in trace.events())
    assert NAME in str(torch.jit.trace(ops.engram_fused_weight, pair).graph)


def test_a_written_buffer_counts_its_versions_and_may_not_overlap():
    x, out = torch.randn(4, 64).bfloat16(), torch.empty(4, 4, 64).bfloat16()
    for _ in range(4):
        before = out._version
        ops.expand_to_mhc_forward(x, out)
        assert out._version > before
    with pytest.raises(ValueError, match="overlap"):
        ops.expand_to_mhc_forward(out[0], out)
