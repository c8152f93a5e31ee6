"""The functions that mix the streams themselves."""

import torch
from torch import Tensor

from cann_ops_tilelang.mhc import expand
from cann_ops_tilelang.mhc.differentiable import streams as operators
from cann_ops_tilelang.nn.functional.common import converted, needs_gradient, shape_of, streams_of
from cann_ops_tilelang.runtime import check


def mhc_expand(x: Tensor, streams: int = 4) -> Tensor:
    """Return the first residual: `x`, which is `(..., hidden)` in bf16 or fp32, copied to `(..., streams, hidden)`."""
    check.count("streams", streams)
    shape_of("x", x, check.ACTIVATIONS)
    if needs_gradient(x):
        expand.BACKWARD_STREAMS.require_for(x, "mhc_expand", streams)
    return operators.mhc_expand(x, streams)


def mhc_apply_mix(residual: Tensor, pre: Tensor) -> Tensor:
    """Return a sublayer's input, `Σ_m pre[..., m] * residual[..., m, :]`.

    Args:
        residual: `(..., streams, hidden)`, bf16 or fp32. The result has its dtype.
        pre: `(..., streams)`.
    """
    leading, streams, _ = streams_of("residual", residual)
    return operators.mhc_apply_mix(residual, converted("pre", pre, torch.float32, (*leading, streams)))


def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Return the next residual. The *first* stream index of `comb` is the source, so this is `comb.mT @ residual`:

        result[..., j, :] = post[..., j] * x + Σ_i comb[..., i, j] * residual[..., i, :]

    Args:
        x: `(..., hidden)`, the sublayer's output. It is converted to the dtype of `residual`.
        residual: `(..., streams, hidden)`, bf16 or fp32. The result is like it.
        post: `(..., streams)`.
        comb: `(..., streams, streams)`.
    """
    leading, streams, hidden = streams_of("residual", residual)
    return operators.mhc_post(
        converted("x", x, residual.dtype, (*leading, hidden)),
        residual,
        converted("post", post, torch.float32, (*leading, streams)),
        converted("comb", comb, torch.float32, (*leading, streams, streams)),
    )
