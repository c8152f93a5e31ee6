"""The product that patched models use for weights that are not quantized."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from cann_ops_tilelang.linear.plain_linear import plain_linear

from ..gradients import assert_matches_float64

pytestmark = pytest.mark.level(1)


@pytest.mark.parametrize("leading", [(), (2, 0), (1, 3), (2, 401)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_and_gradients_match_float64(leading, dtype):
    shapes = {"input": (*leading, 270), "weight": (133, 270), "bias": (133,)}
    inputs = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    assert_matches_float64(
        lambda input, weight, bias: plain_linear(input, weight, bias), torch.nn.functional.linear, inputs
    )


@pytest.mark.parametrize("is_trained", [False, True])
def test_only_a_weight_that_is_trained_keeps_the_input(is_trained):
    x = torch.randn(30, 8, requires_grad=True) + 1
    storage, y = StorageWeakRef(x.untyped_storage()), plain_linear(x, torch.randn(4, 8, requires_grad=is_trained))
    del x
    assert (y.requires_grad, storage.expired()) == (True, not is_trained)
