"""Every differentiable operator gives autograd its reference's gradients. What it does not have, it refuses."""

import pytest
import torch
from torch.autograd import forward_ad

from cann_ops_tilelang.evaluation import benchmark, cases, compare
from cann_ops_tilelang.evaluation.case import Case, map_tensors, tensors
from cann_ops_tilelang.testing.params import for_operator

each_operator = pytest.mark.parametrize("operator", list(map(for_operator, cases.operators())))
each_differentiable = pytest.mark.parametrize(
    "operator", [for_operator(operator) for operator in cases.operators() if operator.differentiable]
)


def arguments_of(operator):
    return benchmark.with_tokens(Case(operator, operator.benchmarks[0]), 3).arguments()


def first_float(results):
    return next(result for result in results if result.is_floating_point())


def with_gradients(arguments):
    return map_tensors(lambda _, tensor: tensor.requires_grad_(tensor.is_floating_point()), arguments)


@each_operator
def test_results_are_in_the_graph_exactly_where_that_is_declared(operator):
    arguments = arguments_of(operator)
    inputs = with_gradients({name: value for name, value in arguments.items() if not operator.changes(name)})
    results = [
        each for each in operator.outputs(arguments, operator.function(**arguments)).values() if each is not None
    ]
    assert any(result.requires_grad for result in results) == bool(operator.differentiable)
    if operator.differentiable:
        leaves = {name: tensor for name, tensor in tensors(inputs) if tensor.requires_grad}
        grads = torch.autograd.grad(first_float(results).float().sum(), list(leaves.values()), allow_unused=True)
        assert [name for name, grad in zip(leaves, grads, strict=True) if grad is not None] == operator.differentiable


@each_differentiable
def test_gradients_are_the_references(operator):
    def gradients(function):
        arguments = with_gradients(arguments_of(operator))
        result = first_float(operator.outputs(arguments, function(**arguments)).values())
        grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result.dtype)
        return torch.autograd.grad(result, [arguments[name] for name in operator.differentiable], grad)

    for actual, expected in zip(gradients(operator.function), gradients(operator.reference), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert compare.diff(actual, expected) < 1e-7


@each_differentiable
def test_a_second_derivative_raises(operator):
    arguments = with_gradients(arguments_of(operator))
    leaf = arguments[operator.differentiable[0]]
    result = first_float(operator.outputs(arguments, operator.function(**arguments)).values())
    (slope,) = torch.autograd.grad(result.float().square().sum(), leaf, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{operator.name} has no second derivative"):
        slope.float().square().sum().backward()


@each_operator
def test_a_tangent_raises(operator):
    arguments = arguments_of(operator)
    floats = [name for name, tensor in tensors(arguments) if tensor.is_floating_point()]
    for dual in floats[:1] + floats[-1:]:
        with forward_ad.dual_level():
            passed = map_tensors(
                lambda name, each, dual=dual: forward_ad.make_dual(each, each.clone()) if name == dual else each,
                arguments,
            )
            with pytest.raises(NotImplementedError, match="has no forward-mode derivative"):
                operator.function(**passed)
