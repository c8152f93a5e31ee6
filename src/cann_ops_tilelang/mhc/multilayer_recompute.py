"""For activation checkpointing: the residuals and inputs of several sublayers, from their saved mixes and outputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.mhc.ascend import multilayer_recompute as ascend
from cann_ops_tilelang.mhc.cpu import multilayer_recompute as cpu
from cann_ops_tilelang.mhc.cuda import multilayer_recompute as cuda
from cann_ops_tilelang.mhc.post import STREAMS
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator

LAYERS = Limit("layer count", cpu=1024, ascend=1024, cuda=1024)

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)


def mhc_multilayer_recompute(
    initial_residual: Tensor,
    pre_mix_list: list[Tensor],
    layer_output_list: list[Tensor],
    post_mix_list: list[Tensor],
    comb_mix_list: list[Tensor],
    layer_input_list: list[Tensor],
    residual_list: list[Tensor],
) -> None:
    """Write what these calls would, bit for bit, without reading a residual back. R starts as `initial_residual`:

        layer_input_list[l]  = mhc_pre_apply_mix_forward(R, pre_mix_list[l])
        R = residual_list[l] = mhc_post_forward(layer_output_list[l], R, post_mix_list[l], comb_mix_list[l])

    There are L ≥ 1 of the first, and L or L - 1 of the second. In the shapes, `...` is one or more axes of tokens.

    Args:
        initial_residual: `(..., streams, hidden)`, bf16 or fp32. The other activations have its dtype.
        pre_mix_list: Each `(..., streams, 1)` fp32. Every list is a `list`, not a tuple.
        layer_output_list: Each `(..., hidden)`.
        post_mix_list: Each `(..., streams, 1)` fp32.
        comb_mix_list: Each `(..., streams, streams)` fp32, with the source stream first.
        layer_input_list: Each `(..., hidden)`, contiguous.
        residual_list: Each like `initial_residual`, contiguous.
    """
    saved = pre_mix_list, layer_output_list, post_mix_list, comb_mix_list
    _mhc_multilayer_recompute(initial_residual, *saved, layer_input_list, residual_list)


@operator("layer_input_list", "residual_list")
def _mhc_multilayer_recompute(
    call: Call,
    initial_residual: Tensor,
    pre_mix_list: list[Tensor],
    layer_output_list: list[Tensor],
    post_mix_list: list[Tensor],
    comb_mix_list: list[Tensor],
    layer_input_list: list[Tensor],
    residual_list: list[Tensor],
) -> None:
    shape, dtype = initial_residual.shape, initial_residual.dtype
    check.dtype("initial_residual", initial_residual, check.ACTIVATIONS)
    if len(shape) < 3:
        raise ValueError(f"initial_residual must have shape (..., tokens, streams, hidden), got {tuple(shape)}")
    check.not_empty("initial_residual", shape, first_axis=len(shape) - 2)
    *leading, streams, hidden = shape
    inputs, outputs = len(pre_mix_list), len(layer_output_list)
    if not inputs:
        raise ValueError("pre_mix_list must not be empty")
    if (axes := pre_mix_list[0].ndim) != len(shape):
        raise ValueError(f"pre_mix_list[0] must have the {len(shape)} axes of initial_residual, got {axes}")
    if outputs not in (inputs, inputs - 1):
        raise ValueError(f"layer_output_list must have {inputs} or {inputs - 1} tensors, got {outputs}")

    def each(
        name: str,
        tensors: Sequence[Tensor],
        length: int,
        dtype: torch.dtype,
        shape: torch.Size,
        rule: Callable[..., None] = check.tensor,
    ) -> None:
        if len(tensors) != length:
            raise ValueError(f"{name} must have {length} tensors, got {len(tensors)}")
        for index, tensor in enumerate(tensors):
            if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_contiguous():  # a name is dear to make
                rule(f"{name}[{index}]", tensor, (dtype,), shape)

    row, mix, matrix = (torch.Size((*leading, *last)) for last in [(hidden,), (streams, 1), (streams, streams)])
    each("pre_mix_list", pre_mix_list, inputs, torch.float32, mix)
    each("layer_output_list", layer_output_list, outputs, dtype, row)
    each("post_mix_list", post_mix_list, outputs, torch.float32, mix)
    each("comb_mix_list", comb_mix_list, outputs, torch.float32, matrix)
    each("layer_input_list", layer_input_list, inputs, dtype, row, check.output)
    each("residual_list", residual_list, outputs, dtype, shape, check.output)
    STREAMS.require(call, streams)
    LAYERS.require(call, inputs)
    if call.is_real and initial_residual.numel():
        _launch(
            call,
            initial_residual=initial_residual.flatten(0, -3),
            pre_mix_list=pre_mix_list,
            layer_output_list=layer_output_list,
            post_mix_list=post_mix_list,
            comb_mix_list=comb_mix_list,
            layer_input_list=layer_input_list,
            residual_list=residual_list,
        )
