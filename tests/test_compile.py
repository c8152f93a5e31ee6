"""The operators under torch.compile."""

import pytest
import torch
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import cann_ops_tilelang as ops
from cann_ops_tilelang import config
from cann_ops_tilelang.evaluation import benchmark, cases
from cann_ops_tilelang.evaluation.case import Case, map_tensors, tensors
from cann_ops_tilelang.evaluation.compare import bits
from cann_ops_tilelang.testing.params import for_operator

each_operator = pytest.mark.parametrize("operator", list(map(for_operator, cases.operators())))


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    # Inductor's cache of graphs would keep one from before a change to a fake.
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def arguments_for(operator, tokens, seed=0):
    return benchmark.with_tokens(Case(operator, operator.benchmarks[0]), tokens).arguments(seed)


def counted(function, backend="inductor", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def assert_like_eager(operator, compiled, arguments, assert_same):
    """The results and every argument must come out the same."""
    eager = map_tensors(lambda _, tensor: tensor.clone(), arguments)
    assert_same(compiled(**arguments), operator.function(**eager))
    assert_same(dict(tensors(arguments)).values(), dict(tensors(eager)).values())


class Registered(TorchDispatchMode):
    """Collects the calls that reach this library's registered operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "cann_ops_tilelang":
            self.calls.append((function, arguments))
        return function(*arguments, **(keywords or {}))


@each_operator
@pytest.mark.parametrize("tokens", [0, 5])
def test_opcheck(operator, tokens, monkeypatch):
    # opcheck looks for changed inputs with `allclose`, which PyTorch lacks for 8-bit floats. Their bytes are compared.
    allclose = torch.allclose
    monkeypatch.setattr(
        torch,
        "allclose",
        lambda a, b, **options: torch.equal(bits(a), bits(b)) if a.itemsize == 1 else allclose(a, b, **options),
    )
    arguments = arguments_for(operator, tokens)
    with Registered() as seen:
        operator.function(**arguments)
    ((registered, passed),) = seen.calls
    assert registered.name() == f"cann_ops_tilelang::{operator.name}"
    written = [argument.name for argument in registered._schema.arguments if argument.is_write]
    assert set(written) == {*operator.writes, *operator.updates}
    assert set(torch.library.opcheck(registered, passed).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "operator", [for_operator(each, level=1 if each.writes or each.updates else 2) for each in cases.operators()]
)
def test_fixed_shapes(operator, assert_same):
    compiled, counter = counted(operator.function, dynamic=False)
    with torch.inference_mode():
        arguments, other = arguments_for(operator, 5), arguments_for(operator, 5, seed=1)
        assert_like_eager(operator, compiled, arguments, assert_same)
        for (_, tensor), (_, source) in zip(tensors(arguments), tensors(other), strict=True):
            tensor.copy_(source)
        assert_like_eager(operator, compiled, arguments, assert_same)
        assert_like_eager(operator, compiled, arguments_for(operator, 5, seed=2), assert_same)
        assert counter.frame_count == 1
        assert_like_eager(operator, compiled, arguments_for(operator, 0), assert_same)


@each_operator
@pytest.mark.level(1)
def test_symbolic_token_counts(operator, assert_same):
    compiled, counter = counted(operator.function, dynamic=True)
    graphs = set()
    for tokens in (259, 300, 385):
        assert_like_eager(operator, compiled, arguments_for(operator, tokens), assert_same)
        graphs.add(counter.frame_count)
    assert len(graphs) == 1  # the first call may compile twice: Dynamo starts again to make a float a constant


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.level(1)
def test_a_training_step_is_one_graph(dynamic, assert_same):
    def step(x, kv, weight_hidden, weight_embed, grad_weight_hidden, grad_weight_embed):
        streams = x.new_empty(x.shape[0], 4, x.shape[1])
        ops.expand_to_mhc_forward(x * 2, streams)
        weight = ops.engram_fused_weight(weight_hidden, weight_embed)
        output, *statistics = ops.engram_gate_fwd(streams, kv, weight, 1e-20, 1e-6)
        pair = ops.per_block_cast(output.flatten(1), "e4m3", (32, 32), True, True, True)
        grad = ops.cast_back(pair, "bf16", (32, 32)).view_as(output) / 2
        grad_streams, grad_kv, partial = ops.engram_gate_bwd(grad, streams, kv, weight, *statistics, 1e-6)
        ops.engram_grad_w_reduce(partial, weight_hidden, weight_embed, grad_weight_hidden, grad_weight_embed)
        grad_x = torch.empty_like(x)
        ops.expand_to_mhc_backward(grad_streams, grad_x)
        return -grad_x, grad_kv, pair[1]

    compiled, counter = counted(step, dynamic=dynamic)
    graphs = set()
    for tokens in (70, 101):
        inputs = [torch.randn(shape).bfloat16() for shape in [(tokens, 64), (tokens, 320), (4, 64), (4, 64)]]
        sums, eager_sums = torch.ones(2, 4, 64).unbind(), torch.ones(2, 4, 64).unbind()
        sums = [tensor.clone() for tensor in sums]
        assert_same(compiled(*inputs, *sums), step(*inputs, *eager_sums))
        assert_same(sums, eager_sums)
        graphs.add(counter.frame_count)
    assert len(graphs) == (1 if dynamic else 2)


@pytest.mark.parametrize("as_bytes", [False, True])
@pytest.mark.level(1)
def test_supplied_buffers_are_filled_and_returned(as_bytes, assert_same):
    def cast(x, data, sf):
        return ops.per_token_cast(x, "e4m3", 32, round_sf=True, use_packed_ue8m0=True, out=(data, sf))

    x = torch.randn(6, 128)
    expected = ops.per_token_cast(x, "e4m3", 32, round_sf=True, use_packed_ue8m0=True)
    for function in (cast, torch.compile(cast, fullgraph=True)):
        data = torch.zeros(6, 128, dtype=torch.float8_e4m3fn)
        sf = torch.zeros(6, 4, dtype=torch.uint8) if as_bytes else torch.zeros(6, 2, dtype=torch.int16)
        returned = function(x, data, sf)
        assert_same(returned, expected)
        assert_same((data, sf.view(torch.int16)), expected)
        assert [tensor.data_ptr() for tensor in returned] == [data.data_ptr(), sf.data_ptr()]


@pytest.mark.parametrize("dynamic", [None, False, True])
def test_a_graph_follows_the_clamp_and_is_reused(dynamic):
    compiled, counter = counted(lambda x: ops.per_block_cast_with_sf_only(x, "e4m3", (32, 32)), dynamic=dynamic)
    zeros, graphs = torch.zeros(4, 32), []
    for clamp in (448.0, 896.0, 448.0, 896.0):
        config.set_amax_clamp_for_quant("e4m3", clamp)
        assert compiled(zeros).item() == clamp / 448
        graphs.append(counter.frame_count)
    assert graphs[0] < graphs[1] == graphs[3]


@pytest.mark.backend("ascend-sim")
def test_a_graph_follows_the_core_count_and_is_reused(monkeypatch):
    x, weight = torch.randn(40, 4, 128).bfloat16(), torch.randn(4, 128)
    kv = torch.randn(40, 640).bfloat16()
    compiled, counter = counted(lambda: ops.engram_gate_fwd(x, kv, weight, 1e-20, 1e-6)[0])
    graphs = []
    with ops.simulate("ascend") as record:
        for cores in (16, 20, 16):
            monkeypatch.setenv("OPS_TILELANG_NUM_VECTOR_CORES", str(cores))
            compiled()
            assert record.launches[-1].counts["cores"] == cores
            graphs.append(counter.frame_count)
        config.set_num_ai_cores(4)  # 16 vector cores are now too many
        with pytest.raises((ValueError, RuntimeError), match="OPS_TILELANG_NUM_VECTOR_CORES"):
            compiled()
        monkeypatch.delenv("OPS_TILELANG_NUM_VECTOR_CORES")
        compiled()
        assert record.launches[-1].counts["cores"] == 8
    assert graphs == [1, 2, 2]
    compiled()
    assert len(record.launches) == 4  # outside the block, the same function runs on the CPU


def test_an_invalid_setting_raises_in_an_existing_cpu_graph(monkeypatch):
    compiled = torch.compile(lambda x: ops.per_token_cast(x, "e4m3", 128), fullgraph=True)
    compiled(torch.ones(1, 128))
    monkeypatch.setenv("OPS_TILELANG_NUM_VECTOR_CORES", "many")
    with pytest.raises(ValueError, match="OPS_TILELANG_NUM_VECTOR_CORES"):
        compiled(torch.ones(1, 128))


def test_the_core_count_can_be_read_in_a_graph(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    compiled = torch.compile(lambda x: x.new_zeros(config.get_num_vector_cores()), fullgraph=True, backend="aot_eager")
    for threads in (1, 2, 1):
        torch.set_num_threads(threads)
        assert len(compiled(torch.ones(1))) == 2 * threads


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [("num_vec_cores", 1, True), ("num_vec_cores", 1, 1.0), ("token_block_size", 1, True), ("token_block_size", 4, 3)],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_raw_scalars_are_checked_after_an_equal_one_was_captured(name, good, bad, dynamic):
    arguments = cases.OPERATORS["mhc_head_compute_mix_backward"].arguments(tokens=7)
    compiled = torch.compile(ops.mhc_head_compute_mix_backward, fullgraph=True, dynamic=dynamic)
    compiled(**arguments | {name: good})
    arguments["input_mix_grad"].fill_(7)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=name):
        compiled(**arguments | {name: bad})
    assert (arguments["input_mix_grad"] == 7).all()


FAKE_NPU = """
import torch
torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu")
from torch._subclasses import FakeTensorMode
from cann_ops_tilelang.evaluation import benchmark, cases
from cann_ops_tilelang.evaluation.case import Case, map_tensors
import sys

def on_npu(name, tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="npu:0")

for operator in (each for each in cases.operators() if "ascend" in each.backends):
    arguments = benchmark.with_tokens(Case(operator, operator.benchmarks[0]), 5).arguments()
    graphs = []
    with FakeTensorMode():
        fakes = map_tensors(on_npu, arguments)
        compiled = torch.compile(operator.function, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
        outputs = operator.outputs(fakes, compiled(**fakes))
    (graph,) = graphs
    (node,) = [node for node in graph.graph.nodes if "cann_ops_tilelang" in str(node.target)]
    assert node.args[-2:] == ("ascend", 72), node.args
    assert all(output.device.type == "npu" for output in outputs.values())
    print(operator.name)
assert "tilelang" not in sys.modules
"""


@pytest.mark.level(1)
def test_every_operator_traces_as_one_graph_on_fake_npu_tensors(python):
    result = python("-c", FAKE_NPU)
    assert result.stdout.split() == [each.name for each in cases.operators() if "ascend" in each.backends], (
        result.stderr
    )
    assert result.returncode == 0, result.stderr


@each_operator
@pytest.mark.npu
def test_npu_graphs_capture_once_and_replay(operator, assert_same):
    def on_npu(seed):
        return map_tensors(lambda _, tensor: tensor.to(config.get_device()), arguments_for(operator, 513, seed))

    def events(arguments):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
            assert_like_eager(operator, compiled, arguments, assert_same)
        return " ".join(event.key for event in trace.key_averages())

    compiled = torch.compile(operator.function, backend="npugraph_ex", fullgraph=True, dynamic=False)
    with torch.inference_mode():
        arguments = on_npu(0)
        first = events(arguments)
        for (_, tensor), (_, source) in zip(tensors(arguments), tensors(on_npu(1)), strict=True):
            tensor.copy_(source)
        updated, fresh = events(arguments), events(on_npu(2))
    assert "acl_graph_capture" in first
    assert "acl_graph_capture" not in updated
    for seen in (first, updated, fresh):
        assert "acl_graph_replay" in seen
        assert "fx_run_eagerly" not in seen
