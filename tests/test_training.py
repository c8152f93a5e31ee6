"""Whole models: the example's, compiled, checkpointed, under autocast and on two ranks."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from cann_ops_tilelang import nn
from cann_ops_tilelang.evaluation.compare import diff

from .gradients import assert_all_close

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_small_model.py"
example = runpy.run_path(str(EXAMPLE))
loss_of = example["loss_of"]


def small(kind="Model"):
    """Return a model whose mixes depend on its input, as those of a trained one do."""
    torch.manual_seed(0)
    model = example[kind](hidden=32, depth=1)
    for layer in (*model.connections, model.head):
        torch.nn.init.ones_(layer.scale)
        torch.nn.init.normal_(layer.base)
    return model


def gradients(model, batch, through=None):
    model.zero_grad()
    loss = loss_of(model if through is None else through, batch)
    loss.backward()
    return {"loss": loss.detach()} | {name: parameter.grad for name, parameter in model.named_parameters()}


def joined(results):
    """In bf16 only the whole gradient is steady: the gate's is steep where a stream and its key are orthogonal."""
    return torch.cat([tensor.flatten() for name, tensor in results.items() if name != "loss"])


def batch_of(length):
    return torch.randint(256, (4, length + 1), generator=torch.Generator().manual_seed(length))


def test_a_models_gradients_match_float64():
    assert_all_close(gradients(small(), batch_of(9)), gradients(small("PlainModel").double(), batch_of(9)), 1e-7)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.level(1))])
def test_forward_and_backward_are_one_graph_each(dynamic):
    graphs = []

    def keep(graph, _):
        graphs.append({node.target.name() for node in graph.graph.nodes if hasattr(node.target, "namespace")})
        return make_boxed_func(graph)

    torch.compiler.reset()
    model = small()
    compiled = torch.compile(model, backend=aot_autograd(fw_compiler=keep), fullgraph=True, dynamic=dynamic)
    for length in (9, 14) if dynamic else (9,):
        assert_all_close(gradients(model, batch_of(length), compiled), gradients(small(), batch_of(length)), 1e-12)
    forward, backward = graphs
    assert "cann_ops_tilelang::mhc_post" in forward
    assert "cann_ops_tilelang::mhc_post_gradients" in backward
    assert "cann_ops_tilelang::final_gradient" not in backward  # it would copy every gradient


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.level(2))], ids=str)
@pytest.mark.level(1)
def test_inductor_compiles_training_and_inference(dtype):
    def block(x, kv):
        residual = gate(nn.mhc_expand(nn.fake_quantize(x)), kv)
        post, comb, x = connection(residual)
        return head(connection.post(x, residual, post, comb))

    def run(function):
        output = function(x, kv)
        with torch.no_grad():
            inferred = function(x, kv)
        return output, inferred, *torch.autograd.grad(output, inputs, torch.ones_like(output))

    torch.compiler.reset()
    layers = gate, connection, head = torch.nn.ModuleList([nn.EngramGate(64), nn.HyperConnection(64), nn.HyperHead(64)])
    x, kv = (torch.randn(2, 5, width, dtype=dtype, requires_grad=True) for width in (64, 320))
    inputs = x, kv, *layers.parameters()
    torch.testing.assert_close(run(torch.compile(block, fullgraph=True)), run(block))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(reentrant, assert_same):
    model, anchor = small(), torch.ones((), requires_grad=True)  # the reentrant form needs an input with a gradient

    def checkpointed(ids):
        return checkpoint(lambda _: model(ids), anchor, use_reentrant=reentrant)

    assert_same(gradients(model, batch_of(9), checkpointed).values(), gradients(small(), batch_of(9)).values())


def test_a_model_trains_under_autocast():
    model = small()
    actual = gradients(model, batch_of(30), torch.autocast("cpu", torch.bfloat16)(model.forward))
    assert 0 < diff(joined(actual), joined(gradients(small(), batch_of(30)))) < 1e-3


def test_autocast_leaves_the_layers_in_their_own_precision(assert_same):
    connection, residual = nn.HyperConnection(32), torch.randn(5, 4, 32, requires_grad=True)

    def run():
        post, comb, x = connection(residual)
        output = connection.post(x, residual, post, comb)
        return output.detach(), *torch.autograd.grad(output.square().sum(), [residual, connection.fn])

    assert_same(torch.autocast("cpu", torch.bfloat16)(run)(), run())


def test_a_model_can_be_copied_and_cast():
    model = small()
    narrow = copy.deepcopy(model).bfloat16()
    assert narrow.ngrams.multipliers.equal(model.ngrams.multipliers)
    plain = small("PlainModel").bfloat16()
    assert diff(joined(gradients(narrow, batch_of(30))), joined(gradients(plain, batch_of(30)))) < 1e-4


@pytest.mark.parametrize("steps", [8, pytest.param(300, marks=pytest.mark.sweep)])
@pytest.mark.level(1)
def test_the_examples_loss_follows_plain_pytorchs(steps):
    ours, plain = (torch.tensor(example["train"](example[kind], steps)[0]) for kind in ("Model", "PlainModel"))
    assert ours[-1] < 0.7 * ours[0]
    torch.testing.assert_close(ours[:8], plain[:8], rtol=1e-3, atol=0)
    torch.testing.assert_close(ours, plain, rtol=0.03, atol=0)


TWO_RANKS = """
import runpy, sys, torch
from torch import distributed

example = runpy.run_path(sys.argv[1])
state, batch = torch.load("inputs.pt")
model = example["Model"](hidden=32, depth=1)
model.load_state_dict(state)
distributed.init_process_group("gloo")
rank, parallel = distributed.get_rank(), torch.nn.parallel.DistributedDataParallel(model)
for _ in range(2):  # a parameter without a gradient fails the second step
    parallel.zero_grad()
    example["loss_of"](parallel, batch[rank::2]).backward()
torch.save({name: parameter.grad for name, parameter in model.named_parameters()}, f"{rank}.pt")
distributed.destroy_process_group()
"""


@pytest.mark.level(1)
def test_two_ranks_give_the_gradients_of_one_process(python, tmp_path):
    model, batch = small(), batch_of(9)
    torch.save((model.state_dict(), batch), tmp_path / "inputs.pt")
    (tmp_path / "step.py").write_text(TWO_RANKS)
    expected = gradients(model, batch)
    del expected["loss"]
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    result = python(*launcher, "step.py", EXAMPLE, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        assert_all_close(torch.load(tmp_path / f"{rank}.pt"), expected, 1e-10)
