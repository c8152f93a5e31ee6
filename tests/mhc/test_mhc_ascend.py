"""What is particular to mHC on Ascend, in the simulator. The operator tests run the case list there."""

import runpy
import statistics
from pathlib import Path

import pytest
import torch

from cann_ops_tilelang import mhc, simulate
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.evaluation import cases, checking, compare
from cann_ops_tilelang.evaluation.case import Case, everywhere

EXPAND, EXPAND_BACKWARD = "expand_to_mhc_forward", "expand_to_mhc_backward"
HEAD, HEAD_BACKWARD = "mhc_head_compute_mix_forward", "mhc_head_compute_mix_backward"
CPU = torch.device("cpu")


@pytest.fixture
def use_cores(monkeypatch):
    return lambda cores: monkeypatch.setenv("OPS_TILELANG_NUM_VECTOR_CORES", str(cores))


def arguments_for(name, **parameters):
    return Case(cases.OPERATORS[name], everywhere(**parameters)).arguments()


def run(name, arguments):
    """Return the operator's one launch."""
    with simulate("ascend") as record:
        getattr(mhc, name)(**arguments)
    (launch,) = record.launches
    return launch


@pytest.mark.parametrize(("name", "parameters"), [(EXPAND_BACKWARD, {"hidden": 64}), (HEAD, {}), (HEAD_BACKWARD, {})])
def test_too_many_streams_are_refused_before_anything_is_written(name, parameters):
    arguments = arguments_for(name, tokens=2, streams=33, **parameters)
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
def test_the_edges_of_the_tiles(use_cores, name, parameters):
    use_cores(5)
    with simulate("ascend") as record:
        assert checking.faults(cases.OPERATORS[name], arguments_for(name, **parameters), CPU) == []
    assert record.launches


def test_the_sum_of_the_streams_keeps_infinities_and_nans():
    output_grad = torch.zeros(1, 4, 64, dtype=torch.bfloat16)
    output_grad[0, 1, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    x_grad = torch.empty(1, 64, dtype=torch.bfloat16)
    run(EXPAND_BACKWARD, {"output_grad": output_grad, "x_grad": x_grad})
    torch.testing.assert_close(x_grad, output_grad[:, 1], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [(EXPAND, {"hidden": 64}), (EXPAND_BACKWARD, {"hidden": 64}), (HEAD, {}), (HEAD_BACKWARD, {})],
)
def test_one_kernel_gives_a_token_the_same_bits_in_any_batch_on_any_cores(use_cores, name, parameters):
    tokens, output = 1000, cases.OPERATORS[name].writes[0]
    arguments = arguments_for(name, tokens=tokens, **parameters)
    source = run(name, arguments).source
    expected = compare.bits(arguments[output]).clone()
    for first, cores in [(0, 1), (1, 3), (333, 7), (tokens - 1, 71)]:
        use_cores(cores)
        arguments[output].fill_(torch.nan)
        per_token = {key for key, value in arguments.items() if torch.is_tensor(value) and len(value) == tokens}
        launch = run(name, {key: value[first:] if key in per_token else value for key, value in arguments.items()})
        assert launch.source == source
        assert launch.counts["cores"] <= cores
        assert torch.equal(compare.bits(arguments[output])[first:], expected[first:])


BF16, FP32 = torch.bfloat16, torch.float32
KERNELS = [
    *(("expand", "expand_forward", dtype) for dtype in (BF16, FP32)),
    *(("expand", "expand_backward", BF16, streams) for streams in (1, 2, 4, 8, 32)),
    *(("expand", "expand_backward", FP32, streams) for streams in (4, 32)),
    *(("head", f"head_mix_{way}", streams) for way in ("forward", "backward") for streams in (1, 3, 4, 32)),
]


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["ascend", "pto"])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: "-".join(map(str, kernel[1:])))
def test_every_kernel_lowers_within_ub(kernel, target):
    """The width is a run-time argument, and the buffers are those of the widest tile."""
    module, *definition = kernel
    lowered = ascend.kernel(f"cann_ops_tilelang.mhc.ascend.{module}", *definition).lower(target)
    assert lowered.entry in lowered.source
    assert 0 < lowered.ub_bytes <= ascend.UB_BYTES


@pytest.mark.sweep
def test_traffic_and_instructions_beside_tile_kernels(use_cores, capsys):
    """Instructions have a ratio only where both sides issue some.

    Our expansion only copies, and TileKernels runs the head on SIMT threads, whose work the simulator does not count.
    """
    peer = pytest.importorskip("tile_kernels", reason="the comparison needs TileKernels 2.1 (the package tile_kernels)")
    helper = Path(__file__).parents[1] / "backends" / "ascend" / "tile_kernels_simulation.py"
    simulate_peer = runpy.run_path(str(helper))["simulate_tile_kernels"]

    rows, byte_ratios, instruction_ratios = [], [], []
    for tokens, hidden, cores in [(256, 4096, 72), (300, 7168, 72), (256, 4096, 16)]:
        use_cores(cores)
        for name, peer_name, parameters in [
            (EXPAND, "expand_to_mhc_fwd", {"hidden": hidden}),
            (EXPAND_BACKWARD, "expand_to_mhc_bwd", {"hidden": hidden}),
            (HEAD, "mhc_head_compute_mix_fwd", {}),
            (HEAD_BACKWARD, "mhc_head_compute_mix_bwd", {"partials": cores}),
        ]:
            arguments = arguments_for(name, tokens=tokens, **parameters)
            with simulate_peer(cores) as record:
                getattr(peer.mhc, peer_name)(*arguments.values())
            both = [launch.counts for launch in (run(name, arguments), *record.launches)]
            our_bytes, peer_bytes = (counts["gm_read_bytes"] + counts["gm_written_bytes"] for counts in both)
            ours, theirs = (counts["vector_instructions"] for counts in both)
            byte_ratios.append(our_bytes / peer_bytes)
            if ours and theirs:
                instruction_ratios.append(ours / theirs)
            shape = f"{tokens}x4x{hidden}" if "hidden" in parameters else f"{tokens}x4"
            rows.append(
                f"| `{name}` | {shape} | {cores} | {our_bytes:,} | {peer_bytes:,} | {byte_ratios[-1]:.3f} "
                f"| {ours:,} | {theirs:,} | {f'{ours / theirs:.3f}' if ours and theirs else 'none'} |"
            )

    mean = statistics.geometric_mean(instruction_ratios)
    with capsys.disabled():
        print("\n| Operator | Shape | Cores | GM bytes | TileKernels | Ratio | Instructions | TileKernels | Ratio |")
        print("|---" * 9 + "|", *rows, f"Geometric mean of the instruction ratios: {mean:.3f}", sep="\n")
    assert max(byte_ratios) <= 1.05
    assert mean <= 1.15
