import pytest
import torch
from torch.utils._pytree import tree_map_only


@pytest.fixture
def run(device):
    """Calls an operator on each back end in turn, with arguments and a result on the CPU."""

    def run(function, *arguments, **keywords):
        arguments, keywords = tree_map_only(torch.Tensor, lambda each: each.to(device), (arguments, keywords))
        return function(*arguments, **keywords).cpu()

    return run
