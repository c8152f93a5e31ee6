"""Bytes and matrix instructions of the products, beside TileLang's examples of the same jobs.

The examples have the tiles that their own programs choose, unless a test says otherwise.
"""

import importlib

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.linear.cases import random_weight

from ..examples import conclude, counted

pytestmark = pytest.mark.sweep
on_ascend, on_cuda = (pytest.mark.backend(f"{name}-sim") for name in ("ascend", "cuda"))

N, K = 512, 1024
TALL = 4096  # rows of a weight that gives each of Ascend's cores work
COUNTS = 64, 0, 320, 128


def rows_of(counts, alignment=1):
    """Return each expert's first row and its end, and the number of all rows."""
    counts = torch.tensor(counts)
    padded = -(-counts // alignment) * alignment
    starts = padded.cumsum(0) - padded
    return starts.int(), (starts + counts).int(), int(padded.sum())


def bfloats(*shape):
    return torch.randn(shape).bfloat16()


@pytest.fixture
def deepgemm(tilelang_sources, monkeypatch):
    monkeypatch.syspath_prepend(tilelang_sources / "examples/ascend")
    api = importlib.import_module("deepgemm.api")
    monkeypatch.setattr(api, "_same_device", lambda *_: None)
    monkeypatch.setattr(api, "_num_cores", lambda _: 36)
    return api


@on_cuda
def test_one_row_on_cuda(example, capsys):
    x, weight, ends = torch.randn(1, K).half(), torch.randn(1, N, K).half(), torch.tensor([1], dtype=torch.int32)
    expected, theirs = counted(
        "cuda", example("gemv/example_gemv.py")["splitk_gemv_vectorized_tvm"], x[0], weight[0], 2, 32
    )
    y, ours = counted("cuda", ops.grouped_linear, x, weight, ends)
    assert diff(y[0], expected) < 1e-7
    conclude("One row, fp16, CUDA", ours, theirs, 1, None, capsys)


@on_cuda
@pytest.mark.parametrize(("tokens", "threads", "most_bytes"), [(16, 128, 3.2), (256, 256, 1.15)])
def test_mxfp4_on_cuda(tokens, threads, most_bytes, example, capsys):
    """The example's tile is cut to the rows. Its scale of 1 is the byte 0, and its fast decoder is inline PTX."""
    build = example("dequantize_gemm/example_dequant_gemm_bf16_mxfp4_hopper.py")["matmul"]
    x, codes, zeros = (
        bfloats(tokens, K),
        random_weight("mxfp4", N, K)["codes"],
        torch.zeros(N, K // 32, dtype=torch.uint8),
    )
    codes |= 0x22  # it takes the codes 0 and 1 for 0.5 and 0.75
    options = {"fast_dequant": False, "block_M": tokens, "threads": threads}
    types = "bfloat16", "bfloat16", "float32"
    expected, theirs = counted(
        "cuda", lambda: build(tokens, N, K, *types, **options)(x, codes, zeros, bfloats(tokens, N))
    )
    y, ours = counted("cuda", lambda: ops.quantized_linear(x, codes, zeros + 127, block=(1, 32)))
    assert diff(y, expected) < 1e-7
    conclude(f"{tokens} rows, MXFP4, CUDA", ours, theirs, most_bytes, 1, capsys)


@on_cuda
def test_the_grouped_product_on_cuda(example, capsys):
    (starts, ends, tokens), product = (
        rows_of(COUNTS),
        example("grouped_gemm/example_grouped_gemm_fwd.py")["grouped_gemm"],
    )
    x, weight = bfloats(tokens, K), bfloats(len(COUNTS), N, K)
    layout = ends - starts, starts, rows_of(COUNTS, 64)[0], COUNTS
    expected, theirs = counted("cuda", lambda: product(x, weight, *layout, 64, 128, 64, True, 2, 256, "bfloat16"))
    y, ours = counted("cuda", ops.grouped_linear, x, weight, ends)
    assert diff(y, expected) < 1e-7
    conclude("Grouped, bf16, CUDA", ours, theirs, 1, 1, capsys)


@on_cuda
def test_the_weights_gradient_on_cuda(example, capsys):
    (starts, ends, tokens), product = (
        rows_of(COUNTS),
        example("grouped_gemm/example_grouped_gemm_bwd.py")["grouped_gemm_bwd"],
    )
    grad_y, x = bfloats(tokens, N), bfloats(tokens, K)
    expected, theirs = counted("cuda", product, grad_y, x, ends - starts, starts, 64, 128, 64, 2, 256, "bfloat16")
    actual, ours = counted("cuda", lambda: ops.grouped_linear_weight_backward(grad_y, x, ends, out_dtype=x.dtype))
    assert diff(actual, expected) < 1e-7
    conclude("Weights' gradient, bf16, CUDA", ours, theirs, 1, 1, capsys)


@on_ascend
@pytest.mark.parametrize(("tokens", "most_bytes"), [(1, 1.1), (512, 1.4)])
def test_one_plain_weight_on_ascend(tokens, most_bytes, deepgemm, capsys):
    x, weight, expected = bfloats(tokens, K), bfloats(1, TALL, K), bfloats(tokens, TALL)
    _, theirs = counted("ascend", deepgemm.bf16_gemm_nt, x, weight[0], expected)
    y, ours = counted("ascend", ops.grouped_linear, x, weight, torch.tensor([tokens], dtype=torch.int32))
    assert diff(y, expected) < 1e-7
    conclude(f"{tokens} rows, bf16, Ascend", ours, theirs, most_bytes, 1, capsys)


@on_ascend
def test_one_row_of_mxfp8_on_ascend(deepgemm, capsys):
    """DeepGEMM takes `x` in MXFP8 too, and its scales in pairs, by columns. Arranging them is not counted."""

    def in_pairs(scales):
        return scales.view(torch.int16).T.contiguous().T

    x, expected = torch.randn(1, K).to(torch.float8_e4m3fn), bfloats(1, TALL)
    weight, ones = random_weight("mxfp8", TALL, K), torch.full((1, K // 32), 127, dtype=torch.uint8)
    pairs = (x, in_pairs(ones)), (weight["codes"], in_pairs(weight["scales"]))
    _, theirs = counted("ascend", lambda: deepgemm.fp8_gemm_nt(*pairs, expected, recipe=(1, 1, 32)))
    y, ours = counted("ascend", lambda: ops.quantized_linear(x.bfloat16(), **weight))
    assert diff(y, expected) < 1e-7
    conclude("One row, MXFP8, Ascend", ours, theirs, 1.1, 1, capsys)


@on_ascend
def test_the_grouped_product_on_ascend(deepgemm, capsys):
    """DeepGEMM needs each expert to begin at a multiple of 256 rows, and ours does not."""
    starts, ends, tokens = rows_of(COUNTS, 256)
    owned = torch.cat(list(map(torch.arange, starts, ends)))
    x, weight, expected = bfloats(tokens, K), bfloats(len(COUNTS), N, K), bfloats(tokens, N)
    _, theirs = counted("ascend", deepgemm.m_grouped_bf16_gemm_nt_contiguous, x, weight, expected, ends)
    y, ours = counted("ascend", ops.grouped_linear, x[owned], weight, rows_of(COUNTS)[1])
    assert diff(y, expected[owned]) < 1e-7
    conclude("Grouped, bf16, Ascend", ours, theirs, 1, 1, capsys)
