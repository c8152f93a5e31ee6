"""What is particular to mHC's projection on Ascend, in the simulator. The operator tests run the case list there."""

import pytest
import torch

from cann_ops_tilelang.evaluation import cases, compare
from cann_ops_tilelang.evaluation.case import map_tensors
from cann_ops_tilelang.mhc import matmuls
from cann_ops_tilelang.mhc.ascend import stream_tiling

from ..backends.ascend import kernel_checks as checks

MERGE, MERGE_BACKWARD = "mhc_fn_normw_merge_forward", "mhc_fn_normw_merge_backward"
PROJECT, PROJECT_BACKWARD = "mhc_gemm_with_sqrsum_forward", "mhc_gemm_with_sqrsum_backward"
BF16, FP32 = torch.bfloat16, torch.float32
WIDEST_TILE = {PROJECT: stream_tiling.project_forward_width, PROJECT_BACKWARD: stream_tiling.project_backward_width}

each_merge = pytest.mark.parametrize("name", [MERGE, MERGE_BACKWARD])
each_projection = pytest.mark.parametrize("name", [PROJECT, PROJECT_BACKWARD])
each_dtype = pytest.mark.parametrize("dtype", ["bf16", pytest.param("fp32", marks=pytest.mark.level(1))])


@each_merge
@pytest.mark.parametrize(("logits", "width"), [(1, 1), (2, 127), (8, 129), (32, 257), (33, 2125), (80, 512)])
def test_the_edges_of_the_merge(name, logits, width):
    checks.assert_matches_reference(name, 2, logits=logits, width=width)


@each_merge
def test_one_kernel_gives_the_merge_the_same_bits_on_any_cores(name):
    operator, runs = cases.OPERATORS[name], []
    for cores in (1, 72):
        arguments = checks.arguments_for(name, width=2125)
        runs.append((checks.run(name, arguments, cores)[1].source, operator.outputs(arguments, None)))
    assert runs[0][0] == runs[1][0]
    torch.testing.assert_close(runs[0][1], runs[1][1], rtol=0, atol=0)


@each_projection
@pytest.mark.parametrize(("logits", "width"), [(1, 1), (2, 63), (8, 65), (80, 129)])
def test_any_logits_and_the_edges_of_the_registers(name, logits, width):
    checks.assert_matches_reference(name, 2, tokens=9, logits=logits, width=width)


@each_projection
@pytest.mark.parametrize(("tiles", "beyond"), [(1, 0), (1, 1), (3, 77)])
def test_the_edges_of_the_tiles(name, tiles, beyond):
    checks.assert_matches_reference(name, 2, tokens=3, width=tiles * WIDEST_TILE[name](BF16) + beyond)


@each_projection
@each_dtype
@pytest.mark.parametrize(("fitting", "slabs"), [(0, 11), (4, 3), (11, 1)])
def test_the_tokens_go_in_slabs_that_fit_the_scratch(name, dtype, fitting, slabs, monkeypatch):
    shape = {"tokens": 11, "width": 77, "dtype": dtype}
    monkeypatch.setattr(matmuls, "SCRATCH_BYTES", fitting * 4 * shape["width"])
    checks.assert_matches_reference(name, 2, **shape)
    with checks.simulate_on(2) as record:
        cases.OPERATORS[name].function(**checks.arguments_for(name, **shape))
    assert len(record.launches) == slabs


@pytest.mark.parametrize(("tokens", "width"), [(1, 1), (586, 28672), (8192, 32768), (10**6, 5120)])
def test_a_slab_is_within_the_bound(tokens, width):
    assert 0 < 4 * width * matmuls.slab_tokens(tokens, width) <= matmuls.SCRATCH_BYTES


@pytest.mark.parametrize(("name", "output"), [(PROJECT, "sqrsum_splitted"), (PROJECT_BACKWARD, "x_grad")])
def test_one_kernel_gives_a_token_the_same_bits_in_any_batch_on_any_cores(name, output):
    """The platform's matmul makes no such promise. With one logit, the backward's has nothing to sum."""
    tokens = 9
    arguments = checks.arguments_for(name, tokens=tokens, width=WIDEST_TILE[name](BF16) + 70, logits=1)

    def last(count, tensor):
        return tensor.narrow(tensor.shape.index(tokens), tokens - count, count) if tokens in tensor.shape else tensor

    def run(count, cores):
        part = map_tensors(lambda _, tensor: last(count, tensor).clone(), arguments)
        return checks.run(name, part, cores)[1].source, part[output]

    source, expected = run(tokens, 72)
    for count, cores in [(tokens, 1), (4, 3), (1, 71)]:
        other_source, actual = run(count, cores)
        assert other_source == source
        assert torch.equal(compare.bits(actual), compare.bits(last(count, expected)))


@each_projection
def test_neither_autocast_nor_a_parameter_disturbs_the_products(name, monkeypatch):
    monkeypatch.setattr(matmuls, "SCRATCH_BYTES", 2 * 4 * 256)
    operator = cases.OPERATORS[name]
    plain, mixed = (checks.arguments_for(name, tokens=5, width=256) for _ in range(2))
    mixed["fn"].requires_grad_()
    with checks.simulate_on(2):
        operator.function(**plain)
        with torch.autocast("cpu", BF16):
            operator.function(**mixed)
    torch.testing.assert_close(operator.outputs(mixed, None), operator.outputs(plain, None), rtol=0, atol=0)


KERNELS = [
    *(("merge", f"merge_{way}") for way in ("forward", "backward")),
    *(("projection", f"project_{way}", dtype) for way in ("forward", "backward") for dtype in (BF16, FP32)),
]


@pytest.mark.sweep
@checks.each_target
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: "-".join(map(str, kernel[1:])))
def test_every_kernel_lowers_within_ub(kernel, target):
    """Every size is a run-time argument, and the buffers are those of the largest tile."""
    module, *definition = kernel
    checks.assert_lowers_within_ub(target, f"mhc.ascend.{module}", *definition)


@pytest.mark.sweep
@each_merge
def test_costs_beside_tile_kernels(name, capsys):
    """TileKernels has no counterpart of the products."""
    comparison, peer = checks.Comparison(), name.replace("forward", "fwd").replace("backward", "bwd")
    for width, cores in [(5120, 72), (16384, 72), (28672, 72), (16384, 16)]:
        comparison.measure_case(name, f"mhc.{peer}", f"24x{width}", cores, width=width)
    comparison.conclude(capsys)
