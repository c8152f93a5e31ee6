"""Attention over spans, beside PyTorch's."""

from functools import partial

import pytest
import torch

from cann_ops_tilelang import span_attention_forward

from ..gradients import assert_matches_float64


def inputs(tokens, rows, size, value_size, dtype=torch.float32):
    shapes = {"q": (tokens, 4, size), "k": (rows, 2, size), "v": (rows, 2, value_size)}
    return {name: torch.randn(2, *shape).to(dtype) for name, shape in shapes.items()}


def ours(spans, q, k, v):
    return span_attention_forward(q, k, v, spans, scale=0.3)[0]


def pytorchs(spans, q, k, v):
    rows = torch.arange(k.shape[1])
    mask = (rows >= spans[:, None, :, :1]) & (rows < spans[:, None, :, 1:])
    heads = (each.transpose(1, 2) for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=0.3, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.level(1))])
def test_results_and_gradients_are_pytorchs(dtype):
    spans = torch.randint(161, (2, 140, 2), dtype=torch.int32)
    assert_matches_float64(partial(ours, spans), partial(pytorchs, spans), inputs(140, 160, 24, 20, dtype))


@pytest.mark.level(1)
def test_every_head_size():
    for size in [*range(1, 70), 127, 130, 255]:
        spans = torch.tensor([0, size + 1], dtype=torch.int32).expand(2, size, -1)
        assert_matches_float64(partial(ours, spans), partial(pytorchs, spans), inputs(size, size + 1, size, 257 - size))


def test_a_querys_bits_do_not_depend_on_its_neighbours(assert_same):
    (q, k, v), spans = inputs(50, 300, 24, 20).values(), torch.randint(301, (2, 50, 2), dtype=torch.int32).sort().values
    assert_same(ours(spans[:, 7:8], q[:, 7:8], k, v), ours(spans, q, k, v)[:, 7:8].contiguous())


def test_bad_arguments_are_refused():
    (q, k, v), spans = inputs(3, 5, 8, 8).values(), torch.zeros(2, 3, 2, dtype=torch.int32)
    for wrong in (-1, 6):
        with pytest.raises(ValueError, match=f"spans must have entries from 0 to 5, the rows of k, got {wrong}"):
            ours(spans + wrong, q, k, v)
    with pytest.raises(ValueError, match="the heads of k must divide the 3 of q, got 2"):
        ours(spans, q[:, :, :3], k, v)
