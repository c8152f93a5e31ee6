"""A tensor means the same under any strides, and a call is repeated without its Python."""

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends.cpu import replay
from cann_ops_tilelang.evaluation import benchmark, cases, compare
from cann_ops_tilelang.evaluation.case import Case, everywhere, map_tensors, tensors
from cann_ops_tilelang.testing.params import for_operator

QUANT = [operator for operator in cases.operators() if operator.family == "quant"]


def restrided(tensor):
    """Yield copies: contiguous, with the axes reversed, from an odd offset, and with odd strides on axes of size 1."""
    contiguous = tensor.clone(memory_format=torch.contiguous_format)
    backwards = tuple(reversed(range(tensor.ndim)))
    yield contiguous
    yield contiguous.permute(backwards).clone(memory_format=torch.contiguous_format).permute(backwards)
    yield tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    for free in (0, 1, 7):
        yield contiguous.as_strided(
            tensor.shape, [free if n == 1 else s for n, s in zip(tensor.shape, contiguous.stride(), strict=True)]
        )


def square_and_thin(name, side, **parameters):
    """Return cases whose scales are square, one row, one column and one entry, which covers values of shape `side`."""
    shapes = [(down * side[0], across * side[1]) for down, across in [(3, 3), (1, 3), (3, 1), (1, 1)]]
    return [Case(cases.OPERATORS[name], everywhere(shape=shape, fill="wide", **parameters)) for shape in shapes]


TOKEN = {"fmt": "e4m3", "group": 128}
PACKED = {"fmt": "e2m1", "group": 16, "scales": "packed-col"}
CASES = {
    "token": square_and_thin("per_token_cast_with_precomputed_sf", (1, 128), scales="round-col", **TOKEN),
    "packed": square_and_thin("per_token_cast_with_precomputed_sf", (1, 32), **PACKED),
    "block": square_and_thin("per_block_cast_with_precomputed_sf", (128, 128), fmt="e4m3", block=(128, 128)),
    "back": square_and_thin("per_token_cast_back", (1, 128), **TOKEN),
    "channels": square_and_thin("cast_back", (64, 1), fmt="e4m3", block=(32, 1), scales="packed"),
    "pair": square_and_thin("per_token_cast", (1, 64), source="e2m1:packed-col", x_block=(1, 32), **TOKEN),
    "lossless": square_and_thin("per_block_cast_lossless", (1, 32), block=(1, 128)),
    "mx": square_and_thin("dynamic_mx_dequant", (1, 64), fmt="e4m3"),
    "mx-columns": square_and_thin("dynamic_mx_dequant", (64, 1), fmt="e4m3", axis=0),
}
beyond_the_cpu = [pytest.mark.level(2, backend="ascend-sim"), pytest.mark.level(1, backend="cuda-sim")]


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=beyond_the_cpu) for kind in CASES])
@pytest.mark.level(1, backend="cpu")
def test_inputs_mean_the_same_under_any_strides(kind, device):
    for case in CASES[kind]:
        operator, arguments = case.operator, case.arguments()
        expected = operator.outputs(arguments, operator.reference(**arguments))
        forms = {name: list(restrided(tensor.to(device))) for name, tensor in tensors(arguments)}
        for chosen in zip(*forms.values(), strict=True):
            named = dict(zip(forms, chosen, strict=True))
            passed = map_tensors(lambda name, _, named=named: named[name], arguments)
            for name, actual in operator.outputs(passed, operator.function(**passed)).items():
                assert compare.judge(operator, arguments, name, actual.cpu(), expected[name]) == "", case.id


@pytest.mark.parametrize("shape", [(1, 384), (5, 128), (1, 128)], ids=str)
@pytest.mark.parametrize("packed", [pytest.param(each, marks=beyond_the_cpu) for each in (False, True)])
def test_a_buffers_axes_of_size_1_may_have_any_stride(shape, packed, device, assert_same):
    x, flags = torch.randn(shape).bfloat16().to(device), {"round_sf": True, "use_packed_ue8m0": packed}
    data, sf = ops.per_token_cast(x, "e4m3", 128, **flags)
    for buffer in (sf, sf.view(torch.uint8)) if packed else (sf,):
        for out in list(zip(restrided(torch.zeros_like(data)), restrided(torch.ones_like(buffer)), strict=True))[3:]:
            assert_same(ops.per_token_cast(x, "e4m3", 128, **flags, out=out), (data, sf))


def test_square_scales_survive_a_graph_that_copies_its_inputs(assert_same):
    def cast(x, sf):
        return ops.per_token_cast_with_precomputed_sf(x, "e4m3", 128, sf, True, True)

    def copying(graph, _):
        return lambda *inputs: graph(*(each.contiguous() for each in inputs))

    x = (torch.randn(4, 512) * 8.0 ** torch.arange(4)[:, None]).bfloat16()
    data, sf = ops.per_token_cast(x, "e4m3", 128, use_tma_aligned_col_major_sf=True, round_sf=True)
    assert_same(torch.compile(cast, backend=copying, fullgraph=True, dynamic=False)(x, sf), data)


@pytest.mark.parametrize("operator", list(map(for_operator, QUANT)))
@pytest.mark.level(1)
def test_a_call_of_one_token_is_replayed(operator, monkeypatch):
    runs, run = [], replay._Plan.run
    monkeypatch.setattr(replay._Plan, "run", lambda *arguments: runs.append(1) or run(*arguments))
    for variant in operator.benchmarks:
        arguments = benchmark.with_tokens(Case(operator, variant), 1).arguments()
        for _ in range(4):  # the fourth too, should the plans have been cleared on the way
            runs.clear()
            operator.function(**arguments)
        assert runs == [1] * operator.is_replayed, variant
