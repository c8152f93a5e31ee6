import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.quant import reference

THREADS = """
import os, torch, cann_ops_tilelang as ops
torch.set_num_threads(1)
x = torch.ones(512, 4096)
count = lambda: len(os.listdir("/proc/self/task"))
ops.per_token_cast(x[:1], "e4m3", 128)
start = count()
ops.per_token_cast(x, "e4m3", 128)
print(count() - start)
torch.set_num_threads(5)
start = count()
ops.per_token_cast(x, "e4m3", 128)
print(count() - start)
x.add_(1)
print(count() - start)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.level(1)
def test_kernels_use_pytorchs_threads_and_no_others(python):
    result = python("-c", THREADS)
    assert result.stdout.split() == ["0", "4", "4"], result.stderr


def test_an_unknown_instruction_set_is_an_error(monkeypatch):
    x = torch.ones(1, 128)
    ops.per_token_cast(x, "e4m3", 128)
    monkeypatch.setenv("OPS_TILELANG_CPU_ISA", "sve")
    with pytest.raises(ValueError, match=r"OPS_TILELANG_CPU_ISA.*portable.*'sve'"):
        ops.per_token_cast(x, "e4m3", 128)


@pytest.mark.level(1)
def test_flushing_denormals_changes_no_result_and_stays_set(assert_same):
    x = torch.randn(4, 64) * 2.0**-130
    expected = reference.dynamic_mx_quant(x)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        actual = ops.dynamic_mx_quant(x)
        assert not (x * 2).any()
    finally:
        torch.set_flush_denormal(False)
    assert_same(actual, expected)


def test_offsets_pass_32_bits(assert_same):
    """Only the touched pages of this tensor take memory."""
    rows = torch.empty(2**32 + 256, dtype=torch.bfloat16).as_strided((3, 256), (2**31, 1))
    rows.copy_(torch.randn(3, 256))
    assert_same(ops.per_token_cast(rows, "e4m3", 128), reference.per_token_cast(rows.contiguous(), "e4m3", 128))


@pytest.mark.sweep
def test_a_result_of_more_than_2_to_the_31_elements():
    x = torch.arange(2**15 + 1).remainder(251).bfloat16()[:, None].repeat(1, 2**13)
    output = torch.empty(len(x), 8, 2**13, dtype=torch.bfloat16)
    ops.expand_to_mhc_forward(x, output)
    assert torch.equal(output[:, -1], x)


def test_python_threads_may_call_at_once(assert_same):
    inputs = [torch.randn(rows, 4096) for rows in (1, 1, 300, 300) * 8]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: ops.per_token_cast(x, "e4m3", 128), inputs))
    assert_same(results, [ops.per_token_cast(x, "e4m3", 128) for x in inputs])


def test_arguments_that_once_shared_memory_are_told_apart_later():
    same, other = torch.full((3, 40), 2.0), torch.full((3, 40), 5.0)
    assert ops.engram_fused_weight(same, same).unique().item() == 4
    assert ops.engram_fused_weight(same, other).unique().item() == 10
