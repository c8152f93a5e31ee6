"""The gate on CUDA: how its rows are cut, and its backward, whose blocks each sum over many tokens."""

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import config
from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.evaluation.case import Case, everywhere
from cann_ops_tilelang.testing.params import for_case

BACKWARD = cases.OPERATORS["engram_gate_bwd"]


@pytest.mark.parametrize(
    ("case", "device"),
    [
        for_case(Case(cases.OPERATORS["engram_gate_fwd"], everywhere(tokens=2, hidden=hidden)), backend, level)
        for hidden, level in ((1536, 0), (2304, 1))
        for backend in ("cuda-sim", "cuda")
    ],
    indirect=["device"],
)
def test_a_row_that_fills_its_threads_in_fewer_chunks_than_were_asked_for(case, device):
    assert checking.case_faults(case, device) == []


def test_a_graph_follows_the_sm_count():
    arguments = Case(BACKWARD, everywhere(tokens=9, hidden=128)).arguments()
    compiled = torch.compile(ops.engram_gate_bwd, fullgraph=True, backend="aot_eager")
    with ops.simulate("cuda") as record:
        assert len(compiled(**arguments)[2]) == config.get_num_ai_cores() == 132
        config.set_num_ai_cores(2)
        assert len(compiled(**arguments)[2]) == 2
        assert checking.faults(BACKWARD, arguments, torch.device("cpu")) == []
    assert [launch.counts["blocks"] for launch in record.launches] == [132, 2, 2]


@pytest.mark.level(1)
def test_sums_that_do_not_fit_in_shared_memory_stay_in_their_partial():
    case = Case(BACKWARD, everywhere(tokens=5, streams=15, hidden=4096))
    with ops.simulate("cuda") as record:
        config.set_num_ai_cores(2)
        assert checking.case_faults(case, torch.device("cpu")) == []
    assert record.launches[0].counts["shared_bytes"] < 1024
