"""What every operator must do on CUDA, beyond matching its reference."""

import dataclasses

import pytest
import torch
from torch._subclasses import FakeTensorMode

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda.simulator.program import Program
from cann_ops_tilelang.backends.simulator import signature
from cann_ops_tilelang.evaluation import benchmark, cases, checking, compare, peer
from cann_ops_tilelang.evaluation.case import Case, map_tensors, tensors
from cann_ops_tilelang.testing.params import for_case, for_operator

from .backends.cuda.tile_kernels_simulation import H100

OPERATORS = [operator for operator in cases.operators() if "cuda" in operator.backends]
BENCHMARKS = [case for case in benchmark.select(OPERATORS, quick=False) if case.variant.portable]
STREAMING = list(filter(benchmark.is_headline, BENCHMARKS))
each_operator = pytest.mark.parametrize(
    "operator", list(map(for_operator, dict.fromkeys(case.operator for case in BENCHMARKS)))
)


# For each column, at four tokens: three more reads of the weights. The norm's backward writes a partial sum in
# fp32 in place of a gradient in bf16.
NORMS = "norm_forward", "norm_forward_and_per_token_cast", "norm_fn", "layer_norm_fn"
WEIGHT_BYTES = {"engram_gate_fwd": 3 * 16, **dict.fromkeys(NORMS, 3 * 2), "norm_backward": 4 - 2}


def fake_on_gpu(_, tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")


def first_benchmark(operator, tokens):
    return benchmark.with_tokens(Case(operator, operator.benchmarks[0]), tokens)


@pytest.mark.parametrize(("case", "device"), [for_case(case, "cuda-sim", 1) for case in STREAMING], indirect=["device"])
def test_streaming_operators_move_their_bytes_once_and_16_at_a_time(case, device, monkeypatch):
    """Beside the activations, each token's block reads the weights, which stay in the caches."""
    monkeypatch.setattr("cann_ops_tilelang.config._settings.ai_cores", 1)
    case = benchmark.with_tokens(case, 128 if "shape" in case.parameters else 4)
    counts = benchmark.count_case(case, "cuda")
    moved = counts["global_read_bytes"] + counts["global_written_bytes"]
    weights = WEIGHT_BYTES.get(case.operator.name, 0) * case.parameters.get("hidden", 0)
    assert counts["bytes"] <= moved - weights <= 1.02 * counts["bytes"]
    assert moved / counts["global_accesses"] > 8


def test_a_result_comes_from_the_device_with_its_padded_strides():
    with FakeTensorMode():
        assert compare.on_cpu(torch.empty_strided((6, 2), (1, 8), device="cuda")).stride() == (1, 8)


@pytest.mark.parametrize(
    ("case", "device"),
    [for_case(case, "cuda-sim") for case in STREAMING if "packed" in case.label],
    indirect=["device"],
)
def test_the_rival_in_benchmarks_reads_and_writes_words_of_four(case, device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    operator, arguments = case.operator, benchmark.with_tokens(case, 32).arguments()
    actual = operator.outputs(arguments, operator.formula(**arguments))
    for name, expected in checking.expected_outputs(operator, arguments).items():
        assert compare.judge(operator, arguments, name, actual[name], expected) == ""


@pytest.mark.parametrize(("case", "device"), [for_case(case, "cuda-sim", 1) for case in STREAMING], indirect=["device"])
def test_a_gpus_repeated_inputs_lie_as_those_made_whole(case, device):
    def layouts(arguments):
        return {name: (tensor.shape, tensor.stride(), tensor.dtype) for name, tensor in tensors(arguments)}

    parameters = {"shape": (1024, 512)} if "shape" in case.parameters else {"tokens": 1024, "hidden": 8}
    parameters = {name: value for name, value in parameters.items() if name in case.parameters}
    case = Case(case.operator, dataclasses.replace(case.variant, parameters=case.parameters | parameters))
    assert layouts(benchmark.repeated_arguments(case, device)) == layouts(case.arguments())


@each_operator
def test_an_operator_traces_as_one_graph_on_fake_cuda_tensors(operator):
    arguments, graphs = first_benchmark(operator, 5).arguments(), []
    with ops.simulate("cuda"), FakeTensorMode(allow_non_fake_inputs=True):
        expected = operator.outputs(arguments, operator.function(**arguments))
    with FakeTensorMode():
        fakes = map_tensors(fake_on_gpu, arguments)
        compiled = torch.compile(
            operator.function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
        )
        outputs = operator.outputs(fakes, compiled(**fakes))
    torch.compiler.reset()
    (graph,) = graphs
    (node,) = [node for node in graph.graph.nodes if "cann_ops_tilelang" in str(node.target)]
    assert node.args[-2] == "cuda"
    for name, output in outputs.items():
        assert (output.is_cuda, output.shape[1:], output.dtype) == (
            True,
            expected[name].shape[1:],
            expected[name].dtype,
        )


@each_operator
@pytest.mark.backend("cuda")
def test_a_graph_on_a_side_stream_replays_what_a_call_does(operator, assert_same):
    def on_gpu(seed):
        return map_tensors(lambda _, tensor: tensor.cuda(), first_benchmark(operator, 513).arguments(seed))

    captured, graph, side = on_gpu(0), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    operator.function(**captured)  # it builds the kernel
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):  # this fails at a wait for the host, or a launch on the default stream
        outputs = operator.outputs(captured, operator.function(**captured))
    for seed in (1, 2):
        fresh = on_gpu(seed)
        for (_, tensor), (_, source) in zip(tensors(captured), tensors(fresh), strict=True):
            tensor.copy_(source)
        graph.replay()
        assert_same(outputs.values(), operator.outputs(fresh, operator.function(**fresh)).values())


@pytest.mark.sweep
def test_tile_kernels_takes_the_arguments_of_each_benchmark(monkeypatch):
    """Up to its first kernel, on fake tensors. It has no MX, and takes no packed scales to cast under."""
    pytest.importorskip("tile_kernels")

    def stop(*_, **__):
        raise InterruptedError

    monkeypatch.setattr(pytest.importorskip("tilelang.jit").JITImpl, "__call__", stop)
    monkeypatch.setattr("tile_kernels.mhc.multilayer_recompute_kernel._make_ptr_tables_batched", stop)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: H100)
    for case in STREAMING:
        twin = peer.twin_of(case.operator)
        assert (twin is None) == ("mx" in case.operator.name)
        with ops.simulate("cuda"):
            arguments = benchmark.with_tokens(case, 128).arguments()
        is_refused = "sf" in arguments and arguments["use_packed_ue8m0"]
        with FakeTensorMode(), pytest.raises(AssertionError if is_refused else InterruptedError):
            (twin or stop)(**map_tensors(fake_on_gpu, arguments))


def run_the_last_block(kernel, *arguments):
    lowered = kernel.lowered
    last = signature.evaluate(lowered.grid[0], signature.bind(lowered.parameters, arguments)) - 1
    source = lowered.source.replace("blockIdx.x", f"{last}u")
    Program(dataclasses.replace(lowered, source=source, grid=[1, 1, 1])).run(arguments)


@pytest.mark.sweep
def test_offsets_beyond_2_to_the_31(monkeypatch):
    """Only the last block runs, so that little of the memory is touched."""
    monkeypatch.setattr(cuda.Kernel, "__call__", run_the_last_block)
    tokens, hidden = 2**17 + 16, 4096
    streams, row = (torch.empty(tokens, *sizes, hidden, dtype=torch.bfloat16) for sizes in ((4,), ()))
    matrix, ones = streams.view(tokens, -1), torch.ones(1, tokens, 4, 4)
    streams[-16:], row[-1] = 1, 3
    with ops.simulate("cuda"):
        assert ops.mhc_post_forward(row[None], streams[None], ones[..., :1].clone(), ones)[0, -1, -1, -1] == 7
        kv = torch.empty(tokens, 5, hidden, dtype=torch.bfloat16)
        kv[-1, :4], kv[-1, 4] = 0, 2
        assert ops.engram_gate_fwd(streams, kv, torch.ones(4, hidden), 1e-6, 1e-6)[0][-1, -1, -1] == 2
        pair = ops.per_token_cast(matrix, "e4m3", 128, round_sf=True)
        assert ops.per_token_cast_back(pair, "bf16", 128)[-1, -1] == 1
        ops.expand_to_mhc_backward(streams, row)
        assert row[-1, -1] == 4
