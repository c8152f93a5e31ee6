"""The expert-major layout of rows, which SwiGLU, the expansion of tokens and the grouped product share.

`psum_num_tokens_per_expert[e]` is the row after expert e's last. An expert begins where the one before it ends,
rounded up to the alignment. The rows between are *gaps*, and those after the last expert's gap are the *tail*.
"""

from functools import partial

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.runtime import check
from cann_ops_tilelang.runtime.call import Call

_NAME = "psum_num_tokens_per_expert"


def require_layout(call: Call, ends: Tensor, rows: int, alignment: int) -> None:
    """Check a contract's `psum_num_tokens_per_expert` before its first launch. Only the CPU reads the values."""
    check.axes(_NAME, ends, (torch.int32,), "experts")
    if call.is_real and call.backend == "cpu":
        cpu.check_values(partial(_require_ordered, rows, alignment), ends)


def spans(ends: Tensor, alignment: int) -> list[range]:
    """Return each expert's rows."""
    stops = ends.tolist()
    return [range(-(-before // alignment) * alignment, stop) for before, stop in zip([0, *stops], stops, strict=False)]


def _require_ordered(rows: int, alignment: int, ends: Tensor) -> None:
    stops = ends.tolist()
    if alignment == 1 and stops and stops[0] >= 0 and stops[-1] <= rows and stops == sorted(stops):
        return  # decoding has hundreds of experts for a few rows, and the loop would take longer than a kernel
    for expert, span in enumerate(spans(ends, alignment)):
        if not span.start <= span.stop <= rows:
            raise ValueError(
                f"{_NAME}[{expert}] must lie between the expert's first row, {span.start} with an alignment of "
                f"{alignment}, and the {rows} rows, got {span.stop}"
            )
