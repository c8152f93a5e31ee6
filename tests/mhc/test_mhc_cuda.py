"""What mHC's CUDA kernels promise beyond their references."""

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.evaluation.case import Case, everywhere, map_tensors
from cann_ops_tilelang.testing.params import for_backend

on_cuda = pytest.mark.parametrize("device", list(map(for_backend, ["cuda-sim", "cuda"])), indirect=True)


def arguments_for(name, **parameters):
    return Case(cases.OPERATORS[name], everywhere(**parameters)).arguments()


@on_cuda
def test_recomputing_gives_the_bits_of_the_chain_across_launches_and_in_any_buffer(device, assert_same):
    def off_by_one(_, tensor):
        return torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device=device)[1:].view(tensor.shape).copy_(tensor)

    arguments = map_tensors(off_by_one, arguments_for("mhc_multilayer_recompute", tokens=3, hidden=192, layers=18))
    ops.mhc_multilayer_recompute(**arguments)
    residual, *lists = arguments.values()
    for pre, x, post, comb, layer_input, recomputed in zip(*lists, strict=True):
        collapsed = torch.empty_like(x)
        ops.mhc_pre_apply_mix_forward(residual, pre[..., 0], collapsed)
        residual = ops.mhc_post_forward(x[None], residual[None], post[None], comb[None])[0]
        assert_same((layer_input, recomputed), (collapsed, residual))


@on_cuda
def test_the_head_takes_more_partials_than_there_are_sms(device):
    arguments = arguments_for("mhc_head_compute_mix_backward", tokens=7, partials=300)
    assert checking.faults(cases.OPERATORS["mhc_head_compute_mix_backward"], arguments, device) == []


@pytest.mark.parametrize("name", ["mhc_post_forward", "mhc_pre_big_fuse", "mhc_multilayer_recompute"])
def test_too_many_streams_are_refused(name):
    with ops.simulate("cuda"), pytest.raises(NotImplementedError, match=f"{name} on CUDA .* at most 16, got 17"):
        cases.OPERATORS[name].function(**arguments_for(name, tokens=1, hidden=8, streams=17))
