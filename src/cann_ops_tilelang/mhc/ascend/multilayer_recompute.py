"""The kernel that recomputes several layers. A task takes one tile of a token through them all, within UB."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import addresses, ascend
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import T
from cann_ops_tilelang.mhc.ascend import linear as L
from cann_ops_tilelang.mhc.ascend import stream_tiling as tiling
from cann_ops_tilelang.mhc.ascend.post import by_destination
from cann_ops_tilelang.mhc.ascend.tiling import even_tiles
from cann_ops_tilelang.runtime import Call

_LISTS = ("pre_mix", "layer_output", "post_mix", "comb_mix", "layer_input", "residual")
_SLOTS = (0, 1)
_INITIAL = len(_SLOTS)  # where the slots of initial residuals start, after those of computed ones

# Each flag passes a slot from one pipe to another.
_LOADED, _CONSUMED, _COMPUTED, _STORED = "MTE2_V", "V_MTE2", "V_MTE3", "MTE3_V"

_PASS_CONFIGS = {
    "tl.enable_auto_schedule": False,
    "tl.disable_loop_unswitching": True,  # it fails on a tensor made from an address
}


def forward(
    call: Call,
    *,
    initial_residual: Tensor,
    pre_mix_list: list[Tensor],
    layer_output_list: list[Tensor],
    post_mix_list: list[Tensor],
    comb_mix_list: list[Tensor],
    layer_input_list: list[Tensor],
    residual_list: list[Tensor],
) -> None:
    tokens, streams, hidden = shape = initial_residual.shape
    tiles, columns = even_tiles(hidden, tiling.recompute_width(initial_residual.dtype, streams))
    kernel, cores = recompute(initial_residual.dtype, streams), min(call.cores, tokens * tiles)
    given = pre_mix_list, layer_output_list, post_mix_list, comb_mix_list, layer_input_list, residual_list
    for first in range(0, len(layer_input_list), tiling.RECOMPUTE_LAYERS):
        group = slice(first, first + tiling.RECOMPUTE_LAYERS)
        start = residual_list[first - 1].view(shape) if first else initial_residual.contiguous()
        # A copy made here may be freed once the launch is queued, since its memory is reused in the stream's order.
        lists = [[tensor.contiguous() for tensor in tensors[group]] for tensors in given]
        sizes = len(layer_input_list[group]), len(residual_list[group]), tiles, columns, cores
        pointers = (pointer for tensors in lists for pointer in addresses.of(tensors, tiling.RECOMPUTE_LAYERS))
        kernel(start, *sizes, *pointers, indirect=[tensor for tensors in lists for tensor in tensors])


@ascend.kernel
def recompute(dtype: torch.dtype, streams: int) -> A.PrimFunc:
    """There are `layers` inputs, and `outputs` outputs. After `cores` come the addresses, list by list.

    A residual is read a turn after it is written, which TileLang's buffer versions cannot express. So the kernel sets
    its own flags. Turns alternate between two slots, across tasks too, and the pipes never drain before the end.
    """
    tokens, hidden = T.dynamic("tokens"), T.dynamic("hidden")
    element, width = A.element(dtype), tiling.recompute_width(dtype, streams)
    row, mix, matrix = (tokens, hidden), (tokens, streams), (tokens, streams**2)

    @T.prim_func
    def recompute(
        initial_residual: T.Tensor((tokens, streams, hidden), element),
        layers: T.int32,
        outputs: T.int32,
        tiles: T.int32,
        columns: T.int32,
        cores: T.int32,
    ) -> None:
        lists = dict(zip(_LISTS, addresses.parameters(len(_LISTS), tiling.RECOMPUTE_LAYERS), strict=True))
        with T.Kernel(cores) as core:
            residual_ub = T.alloc_shared((2 * len(_SLOTS), streams, width), element)
            output_ub = T.alloc_shared((len(_SLOTS), width), element)
            input_ub = T.alloc_shared((len(_SLOTS), width), element)
            pre_ub = T.alloc_shared((len(_SLOTS), L.room(streams)), "float32")
            post_ub = T.alloc_shared((len(_SLOTS), L.room(streams)), "float32")
            comb_ub = T.alloc_shared((len(_SLOTS), L.room(streams**2)), "float32")
            earlier_turns = T.alloc_var("int32", 0)
            for each in _SLOTS:
                T.ascend_set_flag(_CONSUMED, each)
                T.ascend_set_flag(_STORED, each)

            for task in T.Persistent([tokens * tiles], cores, core, group_size=1):
                t = A.computed_once(T.truncdiv(task, tiles))
                first = A.computed_once(T.truncmod(task, tiles) * columns)
                count = A.computed_once(T.min(columns, hidden - first))
                for layer in T.serial(layers):
                    turn = earlier_turns + layer  # named, or TileLang cannot bound the flags' numbers
                    slot = turn % 2
                    source = A.computed_once(T.Select(layer == 0, _INITIAL + slot, 1 - slot))
                    pre_mix = addresses.tensor(lists["pre_mix"], layer, mix, "float32")
                    layer_output = addresses.tensor(lists["layer_output"], layer, row, element)
                    post_mix = addresses.tensor(lists["post_mix"], layer, mix, "float32")
                    comb_mix = addresses.tensor(lists["comb_mix"], layer, matrix, "float32")
                    layer_input = addresses.tensor(lists["layer_input"], layer, row, element)
                    residual = addresses.tensor(lists["residual"], layer, initial_residual.shape, element)

                    T.ascend_wait_flag(_CONSUMED, slot)
                    if layer == 0:
                        T.copy(
                            initial_residual[t, :, first : first + count],
                            residual_ub[_INITIAL + slot, :, :count],
                            l2_cache_ctrl=A.READ_ONCE,
                        )
                    T.copy(pre_mix[t, :], pre_ub[slot, :streams])
                    if layer < outputs:
                        T.copy(post_mix[t, :], post_ub[slot, :streams])
                        T.copy(comb_mix[t, :], comb_ub[slot, : streams**2])
                        T.copy(
                            layer_output[t, first : first + count], output_ub[slot, :count], l2_cache_ctrl=A.READ_ONCE
                        )
                    T.ascend_set_flag(_LOADED, slot)

                    T.ascend_wait_flag(_LOADED, slot)
                    T.ascend_wait_flag(_STORED, slot)
                    pre, sources = L.elements(pre_ub[slot, 0], streams), L.rows(residual_ub, source)
                    if layer < outputs:
                        with T.SimdVF():
                            targets = [input_ub[slot, 0], *L.rows(residual_ub, slot)]
                            weights = [pre, *by_destination(post_ub[slot, 0], comb_ub[slot, 0], streams)]
                            L.combine(targets, weights, [output_ub[slot, 0], *sources], count)
                    else:
                        with T.SimdVF():
                            L.combine([input_ub[slot, 0]], [pre], sources, count)
                    T.ascend_set_flag(_CONSUMED, slot)
                    T.ascend_set_flag(_COMPUTED, slot)

                    T.ascend_wait_flag(_COMPUTED, slot)
                    T.copy(input_ub[slot, :count], layer_input[t, first : first + count])
                    if layer < outputs:
                        T.copy(residual_ub[slot, :, :count], residual[t, :, first : first + count])
                    T.ascend_set_flag(_STORED, slot)
                earlier_turns += layers

            for each in _SLOTS:
                T.ascend_wait_flag(_CONSUMED, each)
                T.ascend_wait_flag(_STORED, each)

    return recompute.with_attr("tilelang_pass_configs", _PASS_CONFIGS)
