"""What is particular to the n-gram hash on Ascend, in the simulator. The operator tests run the case list there."""

import pytest
import torch

from cann_ops_tilelang import engram, simulate
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.engram import reference
from cann_ops_tilelang.engram.ascend import engram_hash

from ..backends.ascend import kernel_checks as checks

HASH = "engram_hash"


@pytest.mark.parametrize(
    "parameters",
    [
        *(pytest.param({"tokens": tokens}, id=f"{tokens}-tokens") for tokens in (31, 32, 33, 512, 513)),
        pytest.param({"tokens": 8193, "longest": 2, "layers": 1, "tables": 1}, id="most-ids"),
        pytest.param({"tokens": 8192, "longest": 2, "layers": 1, "tables": 1}, id="most-ids-in-full-tiles"),
        pytest.param({"tokens": 3, "longest": 5, "layers": 1, "tables": 1024}, id="most-tables"),
        pytest.param({"tokens": 5, "longest": 9, "layers": 7, "tables": 3}, id="odd-sizes"),
    ],
)
def test_the_edges_of_the_tiles(parameters):
    checks.assert_matches_reference(HASH, 2, extreme=True, **parameters)


@pytest.mark.level(1)
def test_the_most_layers():
    checks.assert_matches_reference(HASH, 2, tokens=1, longest=2, layers=engram_hash.MAX_TABLES, tables=1)


@pytest.mark.parametrize("size", [0, -1, -(2**31)])
def test_a_size_that_is_not_positive_harms_no_other_table(size):
    arguments = checks.arguments_for(HASH, tokens=9, extreme=True)
    # The least hash, which overflows when it is divided by -1.
    arguments["ngram_token_ids"][0] = torch.tensor([1, 0, 0])
    arguments["multipliers"][:, 0] = -(2**63)
    expected = reference.engram_hash(**arguments)
    arguments["vocab_sizes"][1, 0, 3] = size
    indices = checks.run(HASH, arguments)[0]
    indices[1, :, 3] = expected[1, :, 3]
    assert torch.equal(indices, expected)


def test_too_many_tables_are_refused():
    arguments = checks.arguments_for(HASH, tokens=1, longest=2, layers=17, tables=241)
    with simulate("ascend"), pytest.raises(NotImplementedError, match=r"table count of at most 4096 .* got 4097"):
        engram.engram_hash(**arguments)


def test_one_kernel_gives_a_token_the_same_indices_in_any_batch_on_any_cores():
    arguments = checks.arguments_for(HASH, tokens=300, extreme=True)
    expected, whole = checks.run(HASH, arguments)
    for first, cores in [(0, 1), (1, 3), (299, 71)]:
        indices, launch = checks.run(HASH, arguments | {"ngram_token_ids": arguments["ngram_token_ids"][first:]}, cores)
        assert launch.source == whole.source
        assert launch.counts["cores"] <= cores
        assert torch.equal(indices, expected[:, first:])


@pytest.mark.sweep
@checks.each_target
def test_the_kernel_lowers_within_ub(target):
    lowered = checks.assert_lowers_within_ub(target, "engram.ascend.engram_hash", "ngram_hash")
    assert lowered.ub_bytes <= ascend.UB_BYTES_WITH_SIMT


@pytest.mark.sweep
def test_costs_beside_tile_kernels(capsys):
    """Both run on SIMT threads, so there is no instruction ratio."""
    comparison = checks.Comparison()
    for tokens, cores in [(512, 72), (8001, 72), (8001, 16)]:
        comparison.measure_case(HASH, "engram.engram_hash", f"{tokens}x3, 2x16 tables", cores, tokens=tokens)
    comparison.conclude(capsys)
