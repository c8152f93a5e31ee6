"""Bytes and matrix instructions of sparse attention and the indexer, beside TileLang's examples of the same jobs."""

import math
import sys
from unittest.mock import MagicMock

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation.compare import diff

from ..examples import Counts, conclude, counted

pytestmark = pytest.mark.sweep
on_ascend, on_cuda = (pytest.mark.backend(f"{name}-sim") for name in ("ascend", "cuda"))

TOKENS, HEADS, SIZE, ROWS, WINDOW, CHOSEN = 8, 64, 512, 1024, 128, 512


@pytest.fixture(autouse=True)
def _without_utils(monkeypatch):
    """That module of the examples needs Triton, and serves only their own tests."""
    monkeypatch.setitem(sys.modules, "utils", MagicMock(unsafe=True))


def in_one_run(backend, operator, *arguments, indices):
    """Count a call on one core. A block of CUDA's counts a row once, so the further reads of chosen ones are added."""

    def call():
        ops.config.set_num_ai_cores(1)
        return operator(*arguments)

    results, counts = counted(backend, call)
    groups = 2 if operator is ops.sparse_attention_backward else 1
    further = groups * (TOKENS * CHOSEN - len(indices[..., WINDOW:].unique())) if backend == "cuda" else 0
    return results, counts._replace(bytes=counts.bytes + further * SIZE * 2)


def attention_inputs():
    """Each query has a window, and chosen rows that differ."""
    chosen = torch.rand(TOKENS, ROWS - 2 * WINDOW).argsort()[:, :CHOSEN] + 2 * WINDOW
    indices = torch.cat([torch.arange(TOKENS)[:, None] + torch.arange(WINDOW), chosen], 1)[None].int()
    return torch.randn(1, TOKENS, HEADS, SIZE).bfloat16(), torch.randn(1, ROWS, SIZE).bfloat16(), indices


@on_cuda
def test_the_forward_on_cuda(example, capsys):
    (q, kv, indices), sinks = attention_inputs(), torch.randn(HEADS).bfloat16()
    build = example("deepseek_v4/sparse_attn_fwd_sm90.py")["sparse_attn_fwd"]
    sizes = 1, HEADS, TOKENS, ROWS, SIZE, WINDOW + CHOSEN
    expected, theirs = counted("cuda", lambda: build(*sizes)(q, kv, indices, sinks))
    (out, _), ours = in_one_run("cuda", ops.sparse_attention_forward, q, kv, indices, sinks.float(), indices=indices)
    assert diff(out, expected) < 1e-5
    conclude("Forward, CUDA", ours, theirs, 0.9, 1, capsys)


@on_ascend
def test_the_forward_on_ascend(example, capsys):
    (q, kv, indices), sinks = attention_inputs(), torch.randn(HEADS)
    build, lengths = example("ascend/flashmla/prefill.py")["compile_prefill"], torch.empty(TOKENS, dtype=torch.int32)
    arguments = q[0], kv[0], indices[0], sinks, lengths
    (expected, *_), theirs = counted("ascend", lambda: build(TOKENS, ROWS, WINDOW + CHOSEN)(*arguments))
    (out, _), ours = in_one_run("ascend", ops.sparse_attention_forward, q, kv, indices, sinks, indices=indices)
    assert diff(out[0], expected) < 1e-5
    conclude("Forward, Ascend", ours, theirs, 0.9, 1, capsys)


@on_cuda
def test_the_backward_on_cuda(example, capsys):
    """The example's keys have 64 more columns than its values. They are zero here, and its counts are cut to match."""
    (q, kv, indices), names, tail = attention_inputs(), example("deepseek_v32/sparse_mla_bwd.py"), 64
    (out, lse), grad_out = ops.sparse_attention_forward(q, kv, indices), torch.randn_like(q)
    _, ours = in_one_run("cuda", ops.sparse_attention_backward, grad_out, out, lse, q, kv, indices, indices=indices)

    def backward():
        wide_q, wide_kv = (torch.nn.functional.pad(each, (0, tail)) for each in (q, kv[:, :, None]))
        sums, log2 = torch.zeros(wide_kv.shape), lse / math.log(2)
        # It takes a row after the query's own for an empty slot, but reads and multiplies it all the same.
        arguments = wide_q, wide_kv, grad_out, indices[:, :, None], log2, names["preprocess"](out, grad_out), sums
        names["bwd"](*arguments, HEADS, SIZE, tail, WINDOW + CHOSEN)
        names["postprocess"](sums, SIZE, tail)

    _, theirs = counted("cuda", backward)
    theirs = Counts(theirs.bytes * SIZE / (SIZE + tail), theirs.products * 5 * SIZE / (5 * SIZE + 3 * tail))
    conclude("Backward, CUDA", ours, theirs, 1.8, 1, capsys)


@on_cuda
def test_the_indexer_on_cuda(example, capsys):
    """The example multiplies e4m3, of which an instruction takes twice as many, and whose bytes are half of ours."""
    tokens, size, rows = 16, 128, 2048
    q, keys = torch.randint(-3, 4, (tokens, HEADS, size)).float(), torch.randint(-3, 4, (rows, size)).float()
    weights, counts = torch.randn(tokens, HEADS), torch.full((tokens,), rows, dtype=torch.int32)
    arguments = (each[None] for each in (q.bfloat16(), weights, keys.bfloat16(), counts))
    chosen, ours = counted("cuda", ops.lightning_indexer, *arguments, CHOSEN)
    score = example("deepseek_v32/fp8_lighting_indexer.py")["mqa_attn_return_logits"]
    select = example("deepseek_v32/topk_selector.py")["tl_topk"]

    def choose():
        codes, starts = (each.to(torch.float8_e4m3fn) for each in (q.flatten(0, 1), keys)), torch.zeros_like(counts)
        return select(score(*codes, torch.ones(rows), weights, starts, counts), starts, counts, CHOSEN)

    expected, theirs = counted("cuda", choose)
    assert torch.equal(chosen[0], expected.sort().values)
    conclude("Indexer, CUDA", ours, theirs, 1.2, 2, capsys)
