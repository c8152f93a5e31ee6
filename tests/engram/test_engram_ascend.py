"""What is particular to Engram on Ascend, in the simulator. The operator tests run the case list there."""

import runpy
import statistics
from pathlib import Path

import pytest
import torch

from cann_ops_tilelang import engram, simulate
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.evaluation import cases, checking, compare
from cann_ops_tilelang.evaluation.case import Case, everywhere

FORWARD, BACKWARD, REDUCE = "engram_gate_fwd", "engram_gate_bwd", "engram_grad_w_reduce"
CPU = torch.device("cpu")


@pytest.fixture
def use_cores(monkeypatch):
    return lambda cores: monkeypatch.setenv("OPS_TILELANG_NUM_VECTOR_CORES", str(cores))


def arguments_for(name, **parameters):
    return Case(cases.OPERATORS[name], everywhere(**parameters)).arguments()


def run(name, arguments):
    """Return the operator's results and its one launch."""
    with simulate("ascend") as record:
        results = getattr(engram, name)(**arguments)
    (launch,) = record.launches
    return results, launch


def assert_matches_reference(name, **parameters):
    with simulate("ascend") as record:
        assert checking.faults(cases.OPERATORS[name], arguments_for(name, **parameters), CPU) == []
    assert record.launches


def with_tokens(arguments, chosen):
    per_token = {name for name, value in arguments.items() if torch.is_tensor(value)} - {"weight_fused"}
    return {name: value[chosen] if name in per_token else value for name, value in arguments.items()}


def per_token_results(name, arguments):
    results = run(name, arguments)[0]
    return [compare.bits(result) for result in (results if name == FORWARD else results[:2])]


@pytest.mark.parametrize(
    ("name", "parameters", "limit"),
    [
        (FORWARD, {"hidden": 8321}, "hidden size of at most 8320 for torch.bfloat16, got 8321"),
        (FORWARD, {"hidden": 5633, "dtype": "fp32"}, "hidden size of at most 5632 for torch.float32, got 5633"),
        (BACKWARD, {"hidden": 9217}, "hidden size of at most 9216 for 4 streams of torch.bfloat16, got 9217"),
        (BACKWARD, {"hidden": 64, "streams": 9}, "stream count of at most 8 .*, got 9"),
    ],
)
def test_a_shape_beyond_the_limits_is_refused_before_any_launch(name, parameters, limit):
    with simulate("ascend") as record, pytest.raises(NotImplementedError, match=f"{name} on Ascend .*{limit}"):
        getattr(engram, name)(**arguments_for(name, tokens=2, **parameters))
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
def test_the_edges_of_the_tiles(use_cores, name, parameters):
    use_cores(5)
    assert_matches_reference(name, **parameters)


@pytest.mark.parametrize("name", [FORWARD, BACKWARD])
def test_a_token_has_the_same_bits_in_any_batch_on_any_cores(use_cores, name):
    """Over these core counts the forward takes groups of four, two and one stream."""
    arguments = arguments_for(name, tokens=37, hidden=576)
    alone = per_token_results(name, with_tokens(arguments, slice(20, 21)))
    expected = per_token_results(name, arguments)
    assert all(torch.equal(one, batch[20:21]) for one, batch in zip(alone, expected, strict=True))
    for cores in range(1, 73):
        use_cores(cores)
        assert all(map(torch.equal, per_token_results(name, arguments), expected)), f"{cores} cores"


@pytest.mark.parametrize("cores", [2, 3, 7, 70])
def test_the_weight_gradient_on_cores_that_the_streams_do_not_divide(use_cores, cores):
    use_cores(cores)
    assert_matches_reference(BACKWARD, tokens=37, hidden=576)


@pytest.mark.parametrize("name", [FORWARD, BACKWARD])
def test_a_nan_shows_in_its_token_and_in_no_later_one(use_cores, name):
    """The row ends inside a step, so that the NaN also fills padding which later tokens reuse."""
    use_cores(1)
    arguments = arguments_for(name, tokens=9, hidden=192)
    clean = per_token_results(name, arguments)
    arguments["hidden_states" if name == FORWARD else "grad_out"][0, :, 5] = torch.nan
    spoiled = per_token_results(name, arguments)
    assert spoiled[0][0].view(torch.bfloat16).isnan().all()
    assert all(torch.equal(before[1:], after[1:]) for before, after in zip(clean, spoiled, strict=True))


@pytest.mark.parametrize("name", [FORWARD, BACKWARD])
def test_one_kernel_serves_all_token_counts_widths_and_cores(use_cores, name):
    sources = set()
    for tokens, hidden, cores in [(1, 64, 72), (90, 128, 3), (5, 7168, 16)]:
        use_cores(cores)
        launch = run(name, arguments_for(name, tokens=tokens, hidden=hidden))[1]
        assert launch.counts["cores"] <= cores
        sources.add(launch.source)
    assert len(sources) == 1


BF16, FP32 = torch.bfloat16, torch.float32
KERNELS = [
    *(("weights", function, dtype) for function in ("fused_weight", "grad_w_reduce") for dtype in (BF16, FP32)),
    *(("forward", "gate_forward", BF16, save, residual) for save in (True, False) for residual in (True, False)),
    ("forward", "gate_forward", FP32, True, True),
    *(("backward", "gate_backward", BF16, 4, versions, residual) for versions in (3, 2) for residual in (True, False)),
    *(("backward", "gate_backward", BF16, streams, 3, True) for streams in (1, 3, 8)),
    ("backward", "gate_backward", FP32, 4, 3, True),
]


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["ascend", "pto"])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: "-".join(map(str, kernel[1:])))
def test_every_kernel_lowers_within_ub(kernel, target):
    """The width is a run-time argument, and the buffers are those of the longest row."""
    module, *definition = kernel
    lowered = ascend.kernel(f"cann_ops_tilelang.engram.ascend.{module}", *definition).lower(target)
    assert lowered.entry in lowered.source
    assert 0 < lowered.ub_bytes <= ascend.UB_BYTES


@pytest.mark.sweep
def test_traffic_and_instructions_beside_tile_kernels(use_cores, capsys):
    peer = pytest.importorskip("tile_kernels", reason="the comparison needs TileKernels 2.1 (the package tile_kernels)")
    helper = Path(__file__).parents[1] / "backends" / "ascend" / "tile_kernels_simulation.py"
    simulate_peer = runpy.run_path(str(helper))["simulate_tile_kernels"]

    rows, byte_ratios, instruction_ratios = [], [], []
    for tokens, hidden, cores in [(256, 4096, 72), (300, 7168, 72), (256, 4096, 16)]:
        use_cores(cores)
        gate = {"tokens": tokens, "hidden": hidden, "kv_axes": 3}
        for name, peer_name, parameters in [
            ("engram_fused_weight", "fused_weight", {"hidden": hidden}),
            (FORWARD, FORWARD, gate),
            (BACKWARD, BACKWARD, gate),
            (REDUCE, "grad_w_reduce", {"partials": cores // 4, "hidden": hidden}),
        ]:
            arguments = arguments_for(name, **parameters)
            with simulate_peer(cores) as record:
                getattr(peer.engram, peer_name)(*arguments.values())
            both = [launch.counts for launch in (run(name, arguments)[1], *record.launches)]
            our_bytes, peer_bytes = (counts["gm_read_bytes"] + counts["gm_written_bytes"] for counts in both)
            ours, theirs = (counts["vector_instructions"] for counts in both)
            byte_ratios.append(our_bytes / peer_bytes)
            instruction_ratios.append(ours / theirs)
            shape = "x".join(map(str, next(iter(arguments.values())).shape))
            rows.append(
                f"| `{name}` | {shape} | {cores} | {our_bytes:,} | {peer_bytes:,} | {byte_ratios[-1]:.3f} "
                f"| {ours:,} | {theirs:,} | {instruction_ratios[-1]:.3f} |"
            )

    mean = statistics.geometric_mean(instruction_ratios)
    with capsys.disabled():
        print("\n| Operator | Shape | Cores | GM bytes | TileKernels | Ratio | Instructions | TileKernels | Ratio |")
        print("|---" * 9 + "|", *rows, f"Geometric mean of the instruction ratios: {mean:.3f}", sep="\n")
    assert max(byte_ratios) <= 1.05
    assert mean <= 1.15
