"""What is particular to Engram on Ascend, in the simulator. The operator tests run the case list there."""

import pytest
import torch

from cann_ops_tilelang import engram, simulate
from cann_ops_tilelang.evaluation import compare

from ..backends.ascend import kernel_checks as checks

FORWARD, BACKWARD, REDUCE = "engram_gate_fwd", "engram_gate_bwd", "engram_grad_w_reduce"


def with_tokens(arguments, chosen):
    per_token = {name for name, value in arguments.items() if torch.is_tensor(value)} - {"weight_fused"}
    return {name: value[chosen] if name in per_token else value for name, value in arguments.items()}


def per_token_results(name, arguments, cores=checks.ALL_CORES):
    results = checks.run(name, arguments, cores)[0]
    return [compare.bits(result) for result in (results if name == FORWARD else results[:2])]


@pytest.mark.parametrize(
    ("name", "parameters", "limit"),
    [
        (FORWARD, {"hidden": 8321}, "hidden size of at most 8320 for torch.bfloat16, got 8321"),
        (FORWARD, {"hidden": 5633, "dtype": "fp32"}, "hidden size of at most 5632 for torch.float32, got 5633"),
        (BACKWARD, {"hidden": 9217}, "hidden size of at most 9216 for 4 streams of torch.bfloat16, got 9217"),
        (BACKWARD, {"hidden": 64, "streams": 9}, "stream count of at most 8, got 9"),
    ],
)
def test_a_shape_beyond_the_limits_is_refused_before_any_launch(name, parameters, limit):
    with simulate("ascend") as record, pytest.raises(NotImplementedError, match=f"{name} on Ascend .*{limit}"):
        getattr(engram, name)(**checks.arguments_for(name, tokens=2, **parameters))
    assert not record.launches


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        pytest.param(FORWARD, {"tokens": 21, "hidden": 8320}, id="forward-longest-row"),
        pytest.param(FORWARD, {"tokens": 21, "hidden": 200, "streams": 7}, id="forward-more-groups-than-cores"),
        pytest.param(BACKWARD, {"tokens": 7, "hidden": 7680}, id="backward-longest-row-in-three-versions"),
        pytest.param(BACKWARD, {"tokens": 7, "hidden": 64}, id="backward-half-a-step"),
        pytest.param(REDUCE, {"partials": 97, "hidden": 1100}, id="reduce-four-copies-of-partials"),
        *(
            pytest.param(BACKWARD, {"tokens": 7, **shape}, id=f"backward-{label}", marks=pytest.mark.sweep)
            for label, shape in {
                "two-versions": {"hidden": 7872},
                "longest-row": {"hidden": 9216},
                "most-streams": {"hidden": 7168, "streams": 8},
            }.items()
        ),
    ],
)
def test_the_edges_of_the_tiles(name, parameters):
    checks.assert_matches_reference(name, 5, **parameters)


@pytest.mark.parametrize("name", [FORWARD, BACKWARD])
def test_a_token_has_the_same_bits_in_any_batch_on_any_cores(name):
    """Over these core counts the forward takes groups of four, two and one stream."""
    arguments = checks.arguments_for(name, tokens=37, hidden=576)
    alone = per_token_results(name, with_tokens(arguments, slice(20, 21)))
    expected = per_token_results(name, arguments)
    assert all(torch.equal(one, batch[20:21]) for one, batch in zip(alone, expected, strict=True))
    for cores in range(1, 73):
        assert all(map(torch.equal, per_token_results(name, arguments, cores), expected)), f"{cores} cores"


@pytest.mark.parametrize("cores", [2, 3, 7, 70])
def test_the_weight_gradient_on_cores_that_the_streams_do_not_divide(cores):
    checks.assert_matches_reference(BACKWARD, cores, tokens=37, hidden=576)


@pytest.mark.parametrize("name", [FORWARD, BACKWARD])
def test_a_nan_shows_in_its_token_and_in_no_later_one(name):
    """The row ends inside a step, so that the NaN also fills padding which later tokens reuse."""
    arguments = checks.arguments_for(name, tokens=9, hidden=192)
    clean = per_token_results(name, arguments, 1)
    arguments["hidden_states" if name == FORWARD else "grad_out"][0, :, 5] = torch.nan
    spoiled = per_token_results(name, arguments, 1)
    assert spoiled[0][0].view(torch.bfloat16).isnan().all()
    assert all(torch.equal(before[1:], after[1:]) for before, after in zip(clean, spoiled, strict=True))


@pytest.mark.parametrize("name", [FORWARD, BACKWARD])
def test_one_kernel_serves_all_token_counts_widths_and_cores(name):
    sources = set()
    for tokens, hidden, cores in [(1, 64, 72), (90, 128, 3), (5, 7168, 16)]:
        launch = checks.run(name, checks.arguments_for(name, tokens=tokens, hidden=hidden), cores)[1]
        assert launch.counts["cores"] <= cores
        sources.add(launch.source)
    assert len(sources) == 1


BF16, FP32 = torch.bfloat16, torch.float32
KERNELS = [
    *(
        (f"engram_{function}", function, dtype)
        for function in ("fused_weight", "grad_w_reduce")
        for dtype in (BF16, FP32)
    ),
    *(("gate_forward", "gate_forward", BF16, save, residual) for save in (True, False) for residual in (True, False)),
    ("gate_forward", "gate_forward", FP32, True, True),
    *(
        ("gate_backward", "gate_backward", BF16, 4, versions, residual)
        for versions in (3, 2)
        for residual in (True, False)
    ),
    *(("gate_backward", "gate_backward", BF16, streams, 3, True) for streams in (1, 3, 8)),
    ("gate_backward", "gate_backward", FP32, 4, 3, True),
    ("gate_forward", "gate_forward", BF16, True, True, True),
    ("gate_backward", "gate_backward", BF16, 4, 3, True, True),
    ("engram_sinkhorn", "advance_momentum", FP32, BF16, True),
    *(("engram_sinkhorn", "normalize_rows", 15360, is_final) for is_final in (False, True)),
    ("engram_sinkhorn", "add_partials"),
]


@pytest.mark.sweep
@checks.each_target
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: "-".join(map(str, kernel[1:])))
def test_every_kernel_lowers_within_ub(kernel, target):
    """The width is a run-time argument, and the buffers are those of the longest row."""
    module, *definition = kernel
    checks.assert_lowers_within_ub(target, f"engram.ascend.{module}", *definition)


@pytest.mark.sweep
def test_costs_beside_tile_kernels(capsys):
    comparison = checks.Comparison()
    for tokens, hidden, cores in [(256, 4096, 72), (300, 7168, 72), (256, 4096, 16)]:
        gate, partials = {"tokens": tokens, "hidden": hidden, "kv_axes": 3}, cores // 4
        for name, peer_name, shape, parameters in [
            ("engram_fused_weight", "fused_weight", f"4x{hidden}", {"hidden": hidden}),
            (FORWARD, FORWARD, f"{tokens}x4x{hidden}", gate),
            (BACKWARD, BACKWARD, f"{tokens}x4x{hidden}", gate),
            (REDUCE, "grad_w_reduce", f"{partials}x4x{hidden}", {"partials": partials, "hidden": hidden}),
        ]:
            comparison.measure_case(name, f"engram.{peer_name}", shape, cores, **parameters)
    comparison.conclude(capsys)


@pytest.mark.sweep
def test_the_optimizers_costs_beside_tile_kernels(capsys):
    """Our step adds up its partial sums, so TileKernels' is followed by its reduction."""
    comparison, step = checks.Comparison(), "engram_sinkhorn_step"
    for rows, columns in [(2001, 256), (10001, 256)]:
        shape, sizes = f"{rows}x{columns}", {"tokens": rows, "hidden": columns}
        for name in ("engram_sinkhorn_momentum_update", "engram_sinkhorn_finalize"):
            comparison.measure_case(name, f"engram.{name}", shape, 72, **sizes)
        given, sums = checks.arguments_for(step, **sizes), torch.empty(columns)
        comparison.measure(
            step,
            shape,
            lambda given=given: engram.engram_sinkhorn_step(**given),
            lambda peer, given=given, sums=sums: peer.engram.engram_sinkhorn_step_reduce(
                peer.engram.engram_sinkhorn_step(**given)[1], sums
            ),
        )
    name = "engram_sinkhorn_step_reduce"
    comparison.measure_case(name, f"engram.{name}", "72x5120", 72, shards=72, hidden=5120)
    comparison.conclude(capsys)
