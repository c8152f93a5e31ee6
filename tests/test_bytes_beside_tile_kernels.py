"""The bytes that the operators around a layer's products move through global memory, beside TileKernels 2.1."""

import pytest

from cann_ops_tilelang import simulate
from cann_ops_tilelang.evaluation import benchmark, cases, compare, peer
from cann_ops_tilelang.evaluation.case import Case, map_tensors

from .backends.ascend import kernel_checks as checks
from .backends.cuda.tile_kernels_simulation import simulate_tile_kernels

pytestmark = pytest.mark.sweep

TOKENS = 384
ON_BOTH = [
    *(f"swiglu_{way}{cast}" for way in ("forward", "backward") for cast in ("", "_and_per_token_cast")),
    *("norm_forward", "norm_forward_and_per_token_cast", "norm_backward"),
    *("topk_gate", "normalize_weight", "moe_topk_gate", "moe_topk_gate_backward"),
]
# On Ascend, their families' tests compare these, and their instructions too.
ON_CUDA = [
    *(f"engram_sinkhorn_{step}" for step in ("momentum_update", "step", "step_reduce", "finalize")),
    "apply_rotary",
]
# TileKernels' kernel has instructions that are not modelled. It cannot move less than each argument and result once.
BESIDE_THE_LEAST = [
    ("cuda", name) for name in ("swiglu_forward_and_per_token_cast", "cast", "batched_transpose_weight_sf")
]
BESIDE_ITS_KERNEL = [
    *(("ascend", name) for name in ON_BOTH if name != "moe_topk_gate"),  # its random numbers are not modelled
    *(("cuda", name) for name in ON_BOTH + ON_CUDA if ("cuda", name) not in BESIDE_THE_LEAST),
]


def each_of(pairs):
    return pytest.mark.parametrize(
        ("backend", "name"), [pytest.param(*pair, marks=pytest.mark.backend(f"{pair[0]}-sim")) for pair in pairs]
    )


def first_benchmark(name):
    operator = cases.OPERATORS[name]
    return benchmark.with_tokens(Case(operator, operator.benchmarks[0]), TOKENS)


def moved(record):
    assert record.launches
    counts = (item for launch in record.launches for item in launch.counts.items())
    return sum(count for key, count in counts if key.endswith(("_read_bytes", "_written_bytes")))


def conclude(case, backend, ours, theirs, capsys):
    with capsys.disabled():
        print(f"\n| `{case.id}` | {backend} | {ours:,} | {theirs:,} | {ours / theirs:.3f} |")
    assert ours <= checks.MOST_BYTES * theirs


@each_of(BESIDE_ITS_KERNEL)
def test_bytes_beside_tile_kernels(backend, name, capsys):
    tile_kernels, case = pytest.importorskip("tile_kernels"), first_benchmark(name)
    twin = peer.twin_of(case.operator) or getattr(tile_kernels.moe, name)
    with simulate(backend) as our_record:
        arguments = case.arguments()
        ours = case.operator.function(**map_tensors(lambda _, tensor: tensor.clone(), arguments))
    with checks.simulate_tile_kernels(checks.ALL_CORES) if backend == "ascend" else simulate_tile_kernels() as record:
        theirs = twin(**{key: value for key, value in arguments.items() if not key.endswith("_groups")})
    summed_by_pytorch = 0
    if name.startswith("norm_") and backend == "ascend" and "cast" not in name:
        assert all(compare.diff(*pair) < 1e-7 for pair in zip(ours, theirs, strict=True))
        summed_by_pytorch = (name == "norm_backward") * case.parameters["hidden"] * (checks.ALL_CORES * 4 + 2)
    conclude(case, backend, moved(our_record) + summed_by_pytorch, moved(record), capsys)


@each_of(BESIDE_THE_LEAST)
def test_bytes_beside_the_least_that_tile_kernels_can_move(backend, name, capsys):
    case = first_benchmark(name)
    with simulate(backend) as record:
        least = benchmark.traffic(case.operator, case.arguments())
    conclude(case, backend, moved(record), least, capsys)
