"""For the tests that call an operator of the case list on arguments of their own choosing."""

import pytest

from cann_ops_tilelang.evaluation import cases
from cann_ops_tilelang.evaluation.case import Case, everywhere, map_tensors


def arguments_for(name, device="cpu", **parameters):
    """Return an operator's seeded arguments."""
    arguments = Case(cases.OPERATORS[name], everywhere(**parameters)).arguments()
    return map_tensors(lambda _, tensor: tensor.to(device), arguments)


def needs_further_kernels(test):
    """Leave a test to level 2 in the simulators."""
    for backend in ("ascend-sim", "cuda-sim"):
        test = pytest.mark.level(2, backend=backend)(test)
    return test
