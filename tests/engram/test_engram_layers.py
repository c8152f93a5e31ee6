"""The differentiable gate, `EngramGate` and `NgramEmbedding`."""

from functools import partial

import pytest
import torch

from cann_ops_tilelang import nn
from cann_ops_tilelang.backends import dry_run
from cann_ops_tilelang.evaluation import targets
from cann_ops_tilelang.nn import reference

from ..gradients import assert_matches_float64, leaves

MULTIPLIERS = [[7031712387111728243, 2015542916331321731, -873731907255368537]]


def inputs_of(leading=(3, 7), dtype=torch.float32, per_token=(5 * 96,)):
    return {
        "hidden_states": torch.randn(*leading, 4, 96, dtype=dtype),
        "kv": torch.randn(*leading, *per_token, dtype=dtype),
        "weight_hidden": torch.rand(4, 96) + 0.5,
        "weight_embed": torch.rand(4, 96) + 0.5,
    }


def pair_of(**options):
    """The square root is steep at zero, so fp32's error in a match near it would dominate. The clamp keeps clear."""
    return [partial(module.engram_gate, clamp_value=0.05, eps=0.1, **options) for module in (nn, reference)]


@pytest.mark.parametrize("leading", [(3, 7), (0, 2)], ids=str)
@pytest.mark.level(1, backend="ascend-sim")
def test_gradients_match_float64(leading, device):
    assert_matches_float64(*pair_of(), inputs_of(leading, torch.bfloat16), device)


@pytest.mark.parametrize("leading", [(), (5,), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("per_token", [(5 * 96,), (5, 96)], ids=str)
@pytest.mark.parametrize("summed", [False, True])
def test_gradients_in_fp32_with_any_leading_sizes(leading, per_token, summed):
    assert_matches_float64(*pair_of(), inputs_of(leading, per_token=per_token), summed=summed)


def test_the_gated_value_alone():
    assert_matches_float64(*pair_of(residual=False), inputs_of())


def test_inference_equals_training(assert_same):
    inputs = inputs_of()
    assert_same(nn.engram_gate(**inputs), nn.engram_gate(**leaves(inputs)).detach())


def test_a_fresh_gate_has_weights_of_one():
    gate, inputs = nn.EngramGate(96), inputs_of()
    ones = {"weight_hidden": torch.ones(4, 96), "weight_embed": torch.ones(4, 96)}
    torch.testing.assert_close(dict(gate.state_dict()), ones)
    output = gate(inputs["hidden_states"], inputs["kv"])
    torch.testing.assert_close(output, reference.engram_gate(**inputs | ones), rtol=0, atol=1e-3)


def test_a_bad_tensor_is_named():
    inputs = inputs_of()
    for key, tensor in inputs.items():
        for value, error in [(None, TypeError), (tensor.double(), TypeError), (tensor.flatten(), ValueError)]:
            with pytest.raises(error, match=f"^{key} must"):
                nn.engram_gate(**inputs | {key: value})
    with pytest.raises(ValueError, match=r"hidden_states must have shape \(..., 2, 96\)"):
        nn.EngramGate(96, 2)(inputs["hidden_states"], inputs["kv"])


def test_the_tables_are_fixed_by_the_arguments():
    state = nn.NgramEmbedding(8, 100, heads=2).state_dict()
    assert state["vocab_sizes"].tolist() == [[[101, 103], [107, 109]]]
    assert state["offsets"].tolist() == [[0, 101, 204, 311]]
    assert state["multipliers"].tolist() == MULTIPLIERS
    assert state["weight"].shape == (420, 2)
    assert nn.NgramEmbedding(8, 100, heads=2, seed=1).multipliers.tolist() != MULTIPLIERS


def test_a_token_reads_the_rows_of_the_ngrams_that_end_at_it():
    embedding, ids = nn.NgramEmbedding(8, 100, heads=2, pad_id=7), [5, 90000, 2, 5]
    (multipliers,), padded = embedding.multipliers.tolist(), [7, 7, *ids]
    for position, actual in enumerate(embedding(torch.tensor(ids))):
        products = [padded[position + 2 - back] * multipliers[back] for back in range(3)]
        hashes = [products[0] ^ products[1], products[0] ^ products[1] ^ products[2]]
        signed = [(value + 2**63) % 2**64 - 2**63 for value in hashes]
        rows = [signed[0] % 101, signed[0] % 103 + 101, signed[1] % 107 + 204, signed[1] % 109 + 311]
        assert torch.equal(actual, embedding.weight[rows].flatten())


def test_decoding_with_a_context_equals_the_whole_sequence():
    embedding, ids = nn.NgramEmbedding(12, 1000, max_ngram=4, heads=2), torch.randint(50000, (2, 6))
    steps = [embedding(ids[:, position, None], ids[:, :position]) for position in range(6)]
    assert torch.equal(torch.cat(steps, 1), embedding(ids))
    assert embedding(ids[:, :0]).shape == (2, 0, 12)


@pytest.mark.parametrize("sparse", [False, True])
def test_each_row_that_was_read_gets_its_gradient(sparse):
    embedding, ids = nn.NgramEmbedding(16, 10, sparse=sparse), torch.randint(100, (3, 9))
    embedding(ids).sum().backward()
    reads = embedding.indices(ids).flatten().bincount(minlength=len(embedding.weight))
    assert embedding.weight.grad.is_sparse == sparse
    assert embedding.weight.grad.to_dense().flatten().tolist() == reads.tolist()


def test_tables_built_on_the_meta_device_can_be_initialised():
    with torch.device("meta"):
        built = nn.NgramEmbedding(16, 100)
    built.to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(dict(built.named_buffers()), dict(nn.NgramEmbedding(16, 100).named_buffers()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.NgramEmbedding(17, 100), ValueError, "multiple of the 16 tables"),
        (lambda: nn.NgramEmbedding(16, 100, max_ngram=1), ValueError, "max_ngram must be 2 or more"),
        (lambda: nn.NgramEmbedding(2**30, 100, heads=2**29), NotImplementedError, "heads of at most 1024"),
        (lambda: nn.NgramEmbedding(2**30, 100, max_ngram=2**20 + 1), NotImplementedError, "max_ngram of at most 64"),
        (lambda: nn.NgramEmbedding(2**16, 2**31 - 1, heads=1024, max_ngram=33), ValueError, "only 31 bits"),
        (lambda: nn.NgramEmbedding(16, 2**28, device="meta"), ValueError, "only 31 bits"),
        (lambda: nn.NgramEmbedding(16, 100)(torch.ones(3)), TypeError, "input_ids must"),
        (lambda: nn.NgramEmbedding(16, 9)(torch.ones(2, 3).int(), torch.ones(3, 2).int()), ValueError, "context must"),
    ],
)
def test_bad_tables_and_ids_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("target", "streams"), [("cpu", 65), ("ascend-sim", 9)])
def test_a_gate_that_could_not_be_trained_is_refused_before_any_kernel(target, streams):
    gate, arguments = nn.EngramGate(8, streams), (torch.ones(1, streams, 8), torch.ones(1, streams + 1, 8))
    with targets.running_on(target), dry_run.listing() as wanted:
        with pytest.raises(NotImplementedError, match=f"stream count of at most {streams - 1}"):
            gate(*arguments)
        assert not wanted
