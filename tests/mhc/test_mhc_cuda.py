"""What mHC's CUDA kernels promise beyond their references."""

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.evaluation.case import map_tensors
from cann_ops_tilelang.testing.params import for_backend

from ..calls import arguments_for

on_cuda = pytest.mark.parametrize("device", list(map(for_backend, ["cuda-sim", "cuda"])), indirect=True)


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


def project(arguments, tokens, device):
    """Return each token's logits, its sum of squares and its gradient."""
    own = {
        name: (each if name.startswith("fn") else each[tokens]).to(device, copy=True)
        for name, each in arguments.items()
    }
    out_mul, sqrsum = (torch.empty_like(own[name])[None] for name in ("out_mul_grad", "sqrsum_grad"))
    ops.mhc_gemm_with_sqrsum_forward(own["x"], own["fn"], out_mul, sqrsum)
    ops.mhc_gemm_with_sqrsum_backward(**own)
    return out_mul[0, :, 0], sqrsum[0], own["x_grad"]


@on_cuda
def test_a_tokens_projection_and_its_gradient_have_the_same_bits_in_any_batch(device, assert_same):
    arguments = arguments_for("mhc_gemm_with_sqrsum_backward", tokens=70, width=2304)
    whole = project(arguments, slice(None), device)
    for tokens in (slice(27, 62), slice(69, 70)):
        assert_same(project(arguments, tokens, device), [result[tokens] for result in whole])


@on_cuda
def test_the_projection_keeps_every_bit_of_its_weights(device, assert_same):
    arguments = arguments_for("mhc_gemm_with_sqrsum_backward", tokens=32, width=2304)
    columns = torch.arange(32) * 73
    arguments["x"] = torch.nn.functional.one_hot(columns, 2304).bfloat16()
    assert_same(project(arguments, slice(None), device)[0], arguments["fn"].T[columns])


@on_cuda
@pytest.mark.parametrize("name", ["mhc_gemm_with_sqrsum_forward", "mhc_gemm_with_sqrsum_backward"])
@pytest.mark.parametrize(("width", "logits"), [(8, 1), (1096, 15), (40008, 3), (256, 25)])
@pytest.mark.level(1)
def test_the_projection_at_the_edges_of_its_tiles(name, width, logits, device):
    arguments = arguments_for(name, tokens=67, width=width, logits=logits)
    assert checking.faults(cases.OPERATORS[name], arguments, device) == []
