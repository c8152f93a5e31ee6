"""On CUDA a norm's options are arguments of one kernel, so they can all be checked for the cost of one build."""

import pytest

from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.evaluation.case import Case, everywhere
from cann_ops_tilelang.testing.params import for_case

CALLS = [
    ("norm_fn", {"rms": False, "bias": True, "down_cast_before_norm": False, "zero_row": True}),
    ("norm_fn", {"x2": True, "x_scale": 0.7, "residual": False, "out_scale": 1.5, "batches": 2}),
    ("norm_fn", {"group": 32, "scales": "round-col", "batches": 2, "return_origin_out": True}),
    ("norm_forward", {"weight": False, "layout": "spaced"}),
    ("norm_backward", {"weight": False, "residual": False}),
    ("norm_backward", {"adds_to": "fp32", "out_scale": 0.3, "layout": "transposed"}),
]
CASES = [Case(cases.OPERATORS[name], everywhere(tokens=5, hidden=4064, **options)) for name, options in CALLS]


@pytest.mark.parametrize(("case", "device"), [for_case(case, "cuda-sim") for case in CASES], indirect=["device"])
def test_every_option(case, device, monkeypatch):
    monkeypatch.setattr("cann_ops_tilelang.config._settings.ai_cores", 1)  # a block of the backward takes several rows
    assert checking.case_faults(case, device) == []
