"""What is particular to mHC on Ascend, in the simulator. The operator tests run the case list there."""

import pytest
import torch

from cann_ops_tilelang import mhc, simulate
from cann_ops_tilelang.evaluation import cases, compare

from ..backends.ascend import kernel_checks as checks

EXPAND, EXPAND_BACKWARD = "expand_to_mhc_forward", "expand_to_mhc_backward"
HEAD, HEAD_BACKWARD = "mhc_head_compute_mix_forward", "mhc_head_compute_mix_backward"


@pytest.mark.parametrize(("name", "parameters"), [(EXPAND_BACKWARD, {"hidden": 64}), (HEAD, {}), (HEAD_BACKWARD, {})])
def test_too_many_streams_are_refused_before_anything_is_written(name, parameters):
    arguments = checks.arguments_for(name, tokens=2, streams=33, **parameters)
    outputs = [arguments[output].fill_(7) for output in cases.OPERATORS[name].writes]
    with simulate("ascend"), pytest.raises(NotImplementedError, match=f"{name} on Ascend .* at most 32, got 33"):
        getattr(mhc, name)(**arguments)
    assert all((output == 7).all() for output in outputs)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        pytest.param(EXPAND, {"tokens": 3, "hidden": 64, "streams": 40}, id="expand-any-streams"),
        *(
            pytest.param(name, {"tokens": 7, "hidden": hidden}, id=f"{name}-{label}")
            for name in (EXPAND, EXPAND_BACKWARD)
            for label, hidden in {"one-full-tile": 8192, "two-tiles": 8193, "three-tiles": 20000}.items()
        ),
        *(
            pytest.param(name, {"tokens": tokens}, id=f"{name}-{tokens}-tokens")
            for name in (HEAD, HEAD_BACKWARD)
            for tokens in (64, 127, 128, 129)
        ),
        pytest.param(HEAD_BACKWARD, {"tokens": 1500, "partials": 5}, id="head-uneven-partials"),
        *(
            pytest.param(name, {"streams": 32, **shape}, id=f"{name}-most-streams", marks=pytest.mark.sweep)
            for name, shape in [
                (EXPAND_BACKWARD, {"tokens": 3, "hidden": 7168}),
                (HEAD, {"tokens": 700}),
                (HEAD_BACKWARD, {"tokens": 700}),
            ]
        ),
    ],
)
def test_the_edges_of_the_tiles(name, parameters):
    checks.assert_matches_reference(name, 5, **parameters)


def test_the_sum_of_the_streams_keeps_infinities_and_nans():
    output_grad = torch.zeros(1, 4, 64, dtype=torch.bfloat16)
    output_grad[0, 1, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    x_grad = torch.empty(1, 64, dtype=torch.bfloat16)
    checks.run(EXPAND_BACKWARD, {"output_grad": output_grad, "x_grad": x_grad})
    torch.testing.assert_close(x_grad, output_grad[:, 1], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [(EXPAND, {"hidden": 64}), (EXPAND_BACKWARD, {"hidden": 64}), (HEAD, {}), (HEAD_BACKWARD, {})],
)
def test_one_kernel_gives_a_token_the_same_bits_in_any_batch_on_any_cores(name, parameters):
    tokens, output = 1000, cases.OPERATORS[name].writes[0]
    arguments = checks.arguments_for(name, tokens=tokens, **parameters)
    source = checks.run(name, arguments)[1].source
    expected = compare.bits(arguments[output]).clone()
    for first, cores in [(0, 1), (1, 3), (333, 7), (tokens - 1, 71)]:
        arguments[output].fill_(torch.nan)
        per_token = {key for key, value in arguments.items() if torch.is_tensor(value) and len(value) == tokens}
        last = {key: value[first:] if key in per_token else value for key, value in arguments.items()}
        launch = checks.run(name, last, cores)[1]
        assert launch.source == source
        assert launch.counts["cores"] <= cores
        assert torch.equal(compare.bits(arguments[output])[first:], expected[first:])


BF16, FP32 = torch.bfloat16, torch.float32
KERNELS = [
    *(("expand", "expand_forward", dtype) for dtype in (BF16, FP32)),
    *(("expand", "expand_backward", BF16, streams) for streams in (1, 2, 4, 8, 32)),
    *(("expand", "expand_backward", FP32, streams) for streams in (4, 32)),
    *(("head_compute_mix", f"head_mix_{way}", streams) for way in ("forward", "backward") for streams in (1, 3, 4, 32)),
]


@pytest.mark.sweep
@checks.each_target
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: "-".join(map(str, kernel[1:])))
def test_every_kernel_lowers_within_ub(kernel, target):
    """The width is a run-time argument, and the buffers are those of the widest tile."""
    module, *definition = kernel
    checks.assert_lowers_within_ub(target, f"mhc.ascend.{module}", *definition)


@pytest.mark.sweep
def test_costs_beside_tile_kernels(capsys):
    """Our expansion only copies, and TileKernels runs the head on SIMT threads, so those have no instruction ratio."""
    comparison = checks.Comparison()
    for tokens, hidden, cores in [(256, 4096, 72), (300, 7168, 72), (256, 4096, 16)]:
        for name, peer_name, shape, parameters in [
            (EXPAND, "expand_to_mhc_fwd", f"{tokens}x4x{hidden}", {"hidden": hidden}),
            (EXPAND_BACKWARD, "expand_to_mhc_bwd", f"{tokens}x4x{hidden}", {"hidden": hidden}),
            (HEAD, "mhc_head_compute_mix_fwd", f"{tokens}x4", {}),
            (HEAD_BACKWARD, "mhc_head_compute_mix_bwd", f"{tokens}x4", {"partials": cores}),
        ]:
            comparison.measure_case(name, f"mhc.{peer_name}", shape, cores, tokens=tokens, **parameters)
    comparison.conclude(capsys)
