"""The kernel of the expansion. The copy engines do it all: a token is loaded once, and stored for each slot."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend import VECTOR_BYTES
from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T
from cann_ops_tilelang.runtime import Call

MOST_ROW_BYTES = 48 << 10

_STAGES = 3


def expand(call: Call, *, x: Tensor, token_topk_to_pos: Tensor, pos_to_expert: Tensor, expanded: Tensor) -> None:
    source, target = (ascend.flat(each).view(torch.uint8) for each in (x, expanded))
    width = x.shape[1] * x.itemsize
    maps = token_topk_to_pos.contiguous(), pos_to_expert.contiguous()
    copy_rows()(source.view(-1, width), *maps, target.view(-1, width), min(call.cores, len(expanded)))


@ascend.kernel
def copy_rows() -> A.PrimFunc:
    tokens, topk, rows, width = (T.dynamic(name) for name in ("tokens", "topk", "rows", "width"))

    @T.prim_func
    def copy_rows(
        x: T.Tensor((tokens, width), "uint8"),
        token_topk_to_pos: T.Tensor((tokens, topk), "int32"),
        pos_to_expert: T.Tensor((rows,), "int32"),
        expanded: T.Tensor((rows, width), "uint8"),
        cores: T.int32,
    ) -> None:
        with T.Kernel(cores) as core:
            T.assume(width <= MOST_ROW_BYTES)
            x_ub, zeros_ub = T.alloc_shared((MOST_ROW_BYTES,), "uint8"), T.alloc_shared((MOST_ROW_BYTES,), "uint8")
            T.annotate_buffer_versions({x_ub: _STAGES, zeros_ub: 1})
            with T.SimdVF():
                for d in T.serial(0, width, VECTOR_BYTES):
                    S.vsts(zeros_ub[d], S.vdup(0, "uint8"), dist="NORM_B8")

            for t in T.Persistent([tokens], cores, core, group_size=1, num_stages=_STAGES):
                T.copy(x[t, :], x_ub[:width], l2_cache_ctrl=A.READ_ONCE)
                for k in T.serial(topk):
                    T.assume_no_conflict(expanded, cross=True)
                    row = A.computed_once(token_topk_to_pos[t, k])
                    if row >= 0 and row < rows:
                        T.copy(x_ub[:width], expanded[row, :])
            for p in T.Persistent([rows], cores, core, group_size=1):
                T.assume_no_conflict(expanded)
                if pos_to_expert[p] < 0:
                    T.copy(zeros_ub[:width], expanded[p, :])

    return copy_rows
