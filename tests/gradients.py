"""Comparing a differentiable function with float64 autograd."""

import torch

from cann_ops_tilelang.evaluation.compare import diff

# Bounds on `diff`. Rounding a result to bf16 gives 1.4e-6, and a residual's gradient is rounded twice.
TOLERANCES = {torch.float32: 1e-10, torch.bfloat16: 1e-5}


def leaves(inputs, change=lambda tensor: tensor):
    return {name: change(tensor.detach()).requires_grad_() for name, tensor in inputs.items()}


def results_and_gradients(function, inputs, used=None, summed=False):
    """Return the outputs and the inputs' gradients, of a loss on the outputs numbered in `used`.

    The loss weighs each element by a fixed number that bf16 holds, or is their plain sum.
    """
    outputs = function(**inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator, loss = torch.Generator().manual_seed(0), 0
    for output in outputs if used is None else [outputs[index] for index in used]:
        weights = torch.randn(output.shape, generator=generator).bfloat16().to(output)
        loss = loss + (output.sum() if summed else (output * weights).sum())
    gradients = torch.autograd.grad(loss, list(inputs.values()), materialize_grads=True)
    named = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    return named | {f"gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}


def assert_all_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert tensor.shape == expected[name].shape, name
        assert diff(tensor.cpu(), expected[name].cpu()) < tolerance, name


def assert_matches_float64(function, reference, inputs, device="cpu", **loss):
    actual = results_and_gradients(function, leaves(inputs, lambda tensor: tensor.to(device)), **loss)
    expected = results_and_gradients(reference, leaves(inputs, torch.Tensor.double), **loss)
    assert_all_close(actual, expected, max(TOLERANCES[tensor.dtype] for tensor in inputs.values()))
    assert all(actual[f"gradient of {name}"].dtype == tensor.dtype for name, tensor in inputs.items())
