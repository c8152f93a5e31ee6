"""Sparse attention and its indexer: known values, special values and refusals."""

import math
from functools import partial

import pytest
import torch

from cann_ops_tilelang import lightning_indexer, nn, sparse_attention_forward
from cann_ops_tilelang.evaluation.case import map_tensors
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.nn.reference import sparse_attention as plain
from cann_ops_tilelang.testing.items import backend_of

from ..gradients import assert_all_close, assert_matches_float64, leaves, results_and_gradients


def inputs(tokens=5, heads=3, size=40, rows=11, dtype=torch.float32, device="cpu"):
    q, kv = torch.randn(2, tokens, heads, size), torch.randn(2, rows, size)
    return {"q": q.to(device, dtype), "kv": kv.to(device, dtype), "sinks": torch.randn(heads).to(device)}


def on(device, arguments):
    return map_tensors(lambda _, tensor: tensor.to(device), arguments)


def test_known_values(device):
    """The scores are 0 and ln 2, the second row is named twice, and the sink is ln 3."""
    q, kv = torch.tensor([math.log(2), 0]).view(1, 1, 1, 2), torch.tensor([[[0.0, 8], [1, 0]]])
    arguments = q, kv, torch.tensor([[[1, -1, 0, -(2**40), 1]]]), torch.tensor([math.log(3)])
    results = sparse_attention_forward(*(each.to(device) for each in arguments), scale=1)
    torch.testing.assert_close(
        torch.cat([each.flatten().cpu() for each in results]), torch.tensor([0.5, 1, math.log(8)])
    )


def random_options(is_fused):
    options = {"indices": torch.randint(-3, 11, (2, 40, 90))}
    return options | ({"cos_sin": torch.randn(2, 40, 6), "norm_eps": 0.3, "scale": 0.1} if is_fused else {})


@pytest.mark.parametrize("is_fused", [False, True])
def test_gradients_match_float64(is_fused, device):
    options = random_options(is_fused)
    assert_matches_float64(
        partial(nn.sparse_attention, **on(device, options)), partial(plain, **options), inputs(40), device
    )


@pytest.mark.level(1)
@pytest.mark.parametrize("is_fused", [False, True])
def test_gradients_in_bf16_match_float64(is_fused, device):
    """A sink's gradient is one sum, which may cancel to rounding noise. So those of all draws are judged together."""
    sinks = []
    for _ in range(16):
        options, given = random_options(is_fused), inputs(40, dtype=torch.bfloat16)
        actual = results_and_gradients(partial(nn.sparse_attention, **on(device, options)), leaves(on(device, given)))
        expected = results_and_gradients(partial(plain, **options), leaves(given, torch.Tensor.double))
        sinks.append([each.pop("gradient of sinks").cpu() for each in (actual, expected)])
        assert_all_close(actual, expected, 1e-5)
    assert diff(*map(torch.cat, zip(*sinks, strict=True))) < 1e-5


@pytest.mark.level(1)
@pytest.mark.parametrize("deviation", [3, pytest.param(4.5, marks=pytest.mark.level(2))])
def test_gradients_of_deepseek_v4_with_sharp_scores_in_bf16(deviation, device, request):
    """A large deviation of the scores magnifies an accelerator's rounding of the rotated queries."""
    if deviation > 3 and backend_of(request.node) != "cpu":
        request.applymarker(pytest.mark.xfail(reason="the worst seed misses the bound", raises=AssertionError))
    for seed in range(6):
        torch.manual_seed(seed)
        angles = torch.rand(2, 1, 32) * 2 * math.pi
        options = {"indices": torch.randint(700, (2, 1, 640)), "cos_sin": torch.cat([angles.cos(), angles.sin()], -1)}
        options |= {"norm_eps": 1e-6, "scale": deviation / 512**0.5}
        functions = partial(nn.sparse_attention, **on(device, options)), partial(plain, **options)
        assert_matches_float64(*functions, inputs(1, 64, 512, 700, torch.bfloat16), device)


def test_a_query_with_no_slot_gives_zeros_under_a_sink_of_minus_infinity():
    given = inputs() | {"indices": torch.full((2, 5, 3), -1), "sinks": torch.full((3,), -torch.inf)}
    assert not any(attend(**given).any() for attend in (nn.sparse_attention, plain))


@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_query_with_no_slot_gives_zeros_and_gets_zeros(has_sinks, device):
    given, indices = inputs(device=device), torch.randint(11, (2, 5, 4)).to(device)
    indices[:, 2], given["q"][:, 2] = -1, torch.nan
    sinks = given.pop("sinks").requires_grad_()
    q, kv = leaves(given).values()
    out = nn.sparse_attention(q, kv, indices, sinks if has_sinks else None, norm_eps=0.0)
    grads = torch.autograd.grad(out, [q, kv, sinks][: 2 + has_sinks], q.detach())
    assert not out[:, 2].any()
    assert not grads[0][:, 2].any()
    assert all(each.isfinite().all() for each in grads)


def test_rows_that_are_not_named_may_hold_nan(assert_same, device):
    given, indices = inputs(device=device), torch.randint(-1, 5, (2, 5, 7)).to(device) * 2 + 1
    attend = partial(nn.sparse_attention, indices=indices)
    expected = results_and_gradients(attend, leaves(given))
    given["kv"][:, ::2] = torch.nan
    assert_same(results_and_gradients(attend, leaves(given)).values(), expected.values())


def test_a_row_of_nan_reaches_only_the_queries_that_name_it(device):
    given, indices = inputs(device=device), torch.arange(5)[None, :, None].expand(2, -1, 2) + torch.arange(2)
    given["kv"][0, 3] = torch.nan
    out = nn.sparse_attention(indices=indices.to(device), **given)
    assert out.isnan().flatten(2).any(2).nonzero().tolist() == [[0, 2], [0, 3]]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("sink", [None, -torch.inf, 1e4])
def test_large_scores_do_not_overflow(sign, sink, device):
    """The scores are whole numbers near ±10⁴, and the highest is not in the first chunk."""
    kv = torch.stack([torch.full((100,), 1e4 * sign), torch.arange(100.0) % 90], -1)[None]
    given = {"q": torch.ones(1, 1, 1, 2), "kv": kv, "indices": torch.arange(100).view(1, 1, -1), "scale": 1}
    given["sinks"] = None if sink is None else torch.tensor([sink])
    expected = plain(**given | {"q": given["q"].double()}).float()
    torch.testing.assert_close(nn.sparse_attention(**on(device, given)).cpu(), expected)


def test_a_querys_bits_depend_on_neither_its_neighbours_nor_its_empty_slots(assert_same):
    given, indices = inputs(heads=20), torch.randint(11, (2, 5, 100))
    spread = torch.stack([indices, torch.full_like(indices, -1)], -1).flatten(2)
    alone = nn.sparse_attention(given["q"][1:, 3:4], given["kv"][1:], spread[1:, 3:4], given["sinks"])
    assert_same(alone, nn.sparse_attention(indices=indices, **given)[1:, 3:4].contiguous())


def test_sinks_may_be_any_float():
    given, indices = inputs(), torch.randint(11, (2, 5, 4))
    given["sinks"] = given["sinks"].bfloat16()
    results = [
        results_and_gradients(partial(each, indices=indices), leaves(given)) for each in (nn.sparse_attention, plain)
    ]
    assert results[0]["gradient of sinks"].dtype == torch.bfloat16
    assert_all_close(*results, 1e-5)


def test_bad_arguments_are_refused():
    attend, indices = partial(nn.sparse_attention, **inputs()), torch.zeros(2, 5, 1, dtype=torch.int64)
    for _ in range(3):  # the last is replayed
        attend(indices=indices)
    for index in (11, 2**32):
        with pytest.raises(ValueError, match=f"indices must be below 11, the rows of kv, got {index}"):
            attend(indices=indices + index)
    for columns in (0, 3, 42):
        with pytest.raises(ValueError, match="cos_sin needs an even R"):
            attend(indices=indices, cos_sin=torch.ones(2, 5, columns))
    with pytest.raises(NotImplementedError, match="no derivative in cos_sin"):
        attend(indices=indices, cos_sin=torch.ones(2, 5, 2, requires_grad=True)).sum().backward()


def choose(device, scores, k, count=None):
    """Give the indexer these scores, as the difference of two heads."""
    keys = torch.tensor(scores, dtype=torch.bfloat16).view(1, -1, 1)
    q, weights = torch.tensor([1, -1], dtype=torch.bfloat16).view(1, 1, 2, 1), torch.tensor([[[1.0, -1]]])
    counts = torch.tensor([[len(scores) if count is None else count]])
    return lightning_indexer(*(each.to(device) for each in (q, weights, keys, counts)), k).flatten().tolist()


def test_the_indexer_takes_the_best_and_of_equals_the_first(device):
    assert choose(device, [1, 5, 3, 5, 3, 3], 3) == [1, 2, 3]
    assert choose(device, [-3, -0.0, 0, -1, -2], 3) == [1, 2, 3]
    assert choose(device, [0, 0, -0.0, 0], 2) == [0, 1]
    assert choose(device, [1, torch.inf, 2, torch.nan], 1) == [3]
    assert choose(device, [-torch.inf, 1, -torch.inf], 2) == [0, 1]
    assert choose(device, [1, 2, 3, 9], 2, count=3) == [1, 2]
    assert choose(device, [1, 2, 3], 4, count=2) == [0, 1, -1, -1]


def test_the_cpu_refuses_a_count_beyond_the_keys():
    with pytest.raises(ValueError, match="counts must have entries from 0 to 3, got 4"):
        choose("cpu", [1, 2, 3], 2, count=4)


def test_the_indexers_choice_among_real_numbers_is_the_best_but_for_rounding(device):
    q, weights, keys = torch.randn(2, 30, 13, 70).bfloat16(), torch.randn(2, 30, 13), torch.randn(2, 700, 70).bfloat16()
    scores = torch.einsum(
        "bshc,bsh->bsc", torch.einsum("bshd,bcd->bshc", q.double(), keys.double()).relu(), weights.double()
    )
    chosen = lightning_indexer(*(each.to(device) for each in (q, weights, keys, torch.full((2, 30), 700))), 50).cpu()
    assert (chosen.diff() > 0).all()
    assert diff(scores.gather(2, chosen.long()).sort(descending=True).values, scores.topk(50).values) < 1e-12


@pytest.mark.level(1)
def test_every_head_size_and_count():
    for heads, size in enumerate([*range(1, 70), 127, 130, 511, 1024], 1):
        attend = (partial(each, indices=torch.arange(-1, 11).expand(2, 2, -1)) for each in (nn.sparse_attention, plain))
        assert_matches_float64(*attend, inputs(2, heads, size))
