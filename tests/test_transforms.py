"""Under each of PyTorch's ways to transform a function, a derivative of `nn` is that of `nn.reference`, or is refused.

A way takes a function and its inputs, and returns a derivative. Which ways refuse is stated, so that none starts to.
"""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from cann_ops_tilelang import nn
from cann_ops_tilelang.evaluation.compare import diff

from .mhc.test_functional import NAMES, OPTIONS, inputs_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*:DeprecationWarning", "ignore:There is a performance drop"
)

FUNCTIONS = [*NAMES, "mhc_pre with a norm", "engram_gate"]


def arguments_of(label):
    name = label.split()[0]
    if name == "engram_gate":
        shapes = {"hidden_states": (2, 3, 4, 32), "kv": (2, 3, 160), "weight_hidden": (4, 32), "weight_embed": (4, 32)}
        return name, {key: torch.randn(shape) for key, shape in shapes.items()}
    norm = {} if name == label else {"norm_weight": torch.rand(4 * 32) + 0.5}
    return name, inputs_of(name, (2, 3), torch.float32, hidden=32) | norm


class Loss(torch.nn.Module):
    """A number that depends on every result of a function. It is not linear, so that it has a second derivative."""

    def __init__(self, module, name, keys):
        super().__init__()
        self.function, self.options, self.keys = getattr(module, name), OPTIONS.get(name, {}), keys

    def forward(self, *tensors):
        results = self.function(**dict(zip(self.keys, tensors, strict=True)), **self.options)
        return sum((3 * each + 1).sin().sum() for each in (results if isinstance(results, tuple) else (results,)))


def trained(inputs):
    return tuple(tensor.detach().requires_grad_() for tensor in inputs)


def gradients(loss, inputs):
    inputs = trained(inputs)
    loss(*inputs).backward()
    return [tensor.grad for tensor in inputs]


def captured(capture, is_for_training):
    """Capture a graph, and train it on other values."""

    def way(loss, inputs):
        examples = tuple(tensor.flip(-1) for tensor in inputs)
        with torch.set_grad_enabled(is_for_training):
            graph = capture(loss, trained(examples) if is_for_training else examples)
        return gradients(graph, inputs)

    return way


def checkpointed(**options):
    return lambda loss, inputs: gradients(partial(checkpoint, loss, **options), inputs)


def saving_each_operator(loss, inputs):
    """Selective checkpointing that saves every operator in turn, and then all of them."""
    seen = []

    def run(is_saved):
        def policy(context, operator, *arguments, **keywords):
            seen.append(operator)
            return CheckpointPolicy.MUST_SAVE if is_saved(operator) else CheckpointPolicy.PREFER_RECOMPUTE

        contexts = partial(create_selective_checkpoint_contexts, policy)
        return checkpointed(use_reentrant=False, context_fn=contexts)(loss, inputs)

    runs = [run(lambda _: False)]
    ours = {operator for operator in seen if operator.namespace == "cann_ops_tilelang"}
    runs += [run(lambda operator, saved=saved: operator in saved) for saved in [*({each} for each in ours), ours]]
    for other in runs[1:]:
        torch.testing.assert_close(other, runs[0], rtol=0, atol=0)
    return runs[-1]


def func_grad(loss, inputs):
    return func.grad(loss, tuple(range(len(inputs))))(*inputs)


def func_vjp(loss, inputs):
    return func.vjp(loss, *inputs)[1](torch.ones(()))


def batched(inputs):
    return [torch.stack([tensor, tensor.flip(-1)]) for tensor in inputs]


def vmap_of_grad(loss, inputs):
    return func.vmap(lambda *tensors: func_grad(loss, tensors))(*batched(inputs))


def backward_of_vmap(loss, inputs):
    return gradients(lambda *tensors: func.vmap(loss)(*tensors).sum(), batched(inputs))


def functional_call(loss, inputs):
    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tensors = torch.nn.ParameterList(map(torch.zeros_like, inputs))

        def forward(self):
            return loss(*self.tensors)

    values = {f"tensors.{index}": tensor for index, tensor in enumerate(inputs)}
    return list(func.grad(partial(func.functional_call, Holder()))(values).values())


def traced_backward(loss, inputs):
    def step(*tensors):
        return torch.autograd.grad(loss(*tensors), tensors)

    return make_fx(step)(*trained(inputs))(*inputs)


def jvp(loss, inputs):
    return func.jvp(loss, inputs, tuple(map(torch.ones_like, inputs)))[1:]


def dual_tensors(loss, inputs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(*inputs[:-1], forward_ad.make_dual(inputs[-1], inputs[-1].cos())))[1:]


def penalty(slopes):
    """The second derivative beside a first, which hides one that is missing."""

    def way(loss, inputs):
        return gradients(lambda *tensors: loss(*tensors) + slopes(loss, tensors)[0].square().sum(), inputs)

    return way


def autograd_slopes(loss, inputs, create_graph=True):
    return torch.autograd.grad(loss(*inputs), inputs, create_graph=create_graph)


def traced(slopes):
    return lambda loss, inputs: make_fx(lambda *tensors: slopes(loss, tensors))(*trained(inputs))(*inputs)


def grad_of_grad(loss, inputs):
    return func_grad(lambda *tensors: func_grad(loss, tensors)[0].square().sum(), inputs)


def compile_it(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


def inside_compile(way):
    return lambda loss, inputs: compile_it(way)(loss, inputs)


def around_compile(way):
    return lambda loss, inputs: way(compile_it(loss), inputs)


def export(loss, inputs, strict=False):
    return torch.export.export(loss, inputs, strict=strict)


CAPTURES = {
    "export": lambda *given: export(*given).module(),
    "strict export": lambda *given: export(*given, strict=True).module(),
    "decomposed export": lambda *given: export(*given).run_decompositions().module(),
    "jit.trace": partial(torch.jit.trace, check_trace=False),
    "make_fx": lambda loss, inputs: make_fx(loss)(*inputs),
    "symbolic make_fx": lambda loss, inputs: make_fx(loss, tracing_mode="symbolic")(*inputs),
}
RIGHT = {
    **{f"{name} for training": captured(capture, True) for name, capture in CAPTURES.items()},
    **{f"{name} for inference": captured(capture, False) for name, capture in CAPTURES.items()},
    "reentrant checkpoint": checkpointed(use_reentrant=True),
    "checkpoint": checkpointed(use_reentrant=False),
    "selective checkpoint": saving_each_operator,
    "compiled checkpoint": lambda loss, inputs: gradients(
        compile_it(partial(checkpoint, loss, use_reentrant=False)), inputs
    ),
    "func.grad": func_grad,
    "func.vjp": func_vjp,
    "vmap of grad": vmap_of_grad,
    "backward of vmap": backward_of_vmap,
    "functional_call": functional_call,
    "traced backward": traced_backward,
    "compiled": around_compile(gradients),
    "compiled func.grad": inside_compile(func_grad),
    "compiled vmap of grad": inside_compile(vmap_of_grad),
}
REFUSED = {
    "func.jvp": jvp,
    "dual tensors": dual_tensors,
    "compiled func.jvp": inside_compile(jvp),
    "compiled dual tensors": inside_compile(dual_tensors),
    "dual tensors into a compiled function": around_compile(dual_tensors),
    "double backward": penalty(autograd_slopes),
    "backward of func.grad": penalty(func_grad),
    "grad of grad": grad_of_grad,
    "double backward of a compiled function": around_compile(penalty(autograd_slopes)),
    "backward of a compiled func.grad": penalty(inside_compile(func_grad)),
    "compiled grad of grad": inside_compile(grad_of_grad),
    "backward of a traced backward": penalty(traced(partial(autograd_slopes, create_graph=False))),
    "backward of a traced func.grad": penalty(traced(func_grad)),
}


def each_of(ways):
    """A way that starts a compiler is slow, so at level 0 it takes only the function with the most operators."""

    def level(way, label):
        return int(("compiled" in way or "export" in way or "symbolic" in way) and label != "mhc_pre with a norm")

    pairs = [(way, label) for way in ways for label in FUNCTIONS]
    return pytest.mark.parametrize(
        ("way", "label"), [pytest.param(*pair, marks=pytest.mark.level(2 * level(*pair))) for pair in pairs]
    )


@each_of(RIGHT)
def test_the_derivative_is_right(way, label):
    name, inputs = arguments_of(label)
    derive = partial(RIGHT[way], Loss(nn, name, list(inputs)), tuple(inputs.values()))
    if "vmap" in way and name == "engram_gate":  # PyTorch cannot loop over an operator that returns a list
        with pytest.raises(RuntimeError, match="Batching rule not implemented"):
            derive()
        return
    plain, wide = Loss(nn.reference, name, list(inputs)), [tensor.double() for tensor in inputs.values()]
    expected = vmap_of_grad(plain, wide) if "vmap" in way else gradients(plain, wide)
    for key, found, wanted in zip(inputs, derive(), expected, strict=True):
        assert found.shape == wanted.shape, key
        assert diff(found.detach(), wanted) < 1e-8, key


@each_of(REFUSED)
def test_a_derivative_that_there_is_not_is_refused(way, label):
    name, inputs = arguments_of(label)
    with pytest.raises(RuntimeError, match=r"has no (second|forward-mode) derivative|double backward|donated buffers"):
        REFUSED[way](Loss(nn, name, list(inputs)), tuple(inputs.values()))
