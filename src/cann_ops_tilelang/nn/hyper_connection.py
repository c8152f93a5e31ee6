"""The layers of manifold hyper-connections."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from cann_ops_tilelang.mhc import sinkhorn
from cann_ops_tilelang.mhc.differentiable import head
from cann_ops_tilelang.mhc.differentiable.mixes import Options
from cann_ops_tilelang.mhc.logits import logit_count
from cann_ops_tilelang.nn import functional
from cann_ops_tilelang.nn.functional.common import shape_of
from cann_ops_tilelang.runtime import Limit, check

_FIRST_SCALE = 0.01
_SATURATED = 8.0  # a logit whose sigmoid is within 0.04% of one


def _logit(share: float) -> float:
    return min(math.log(share / (1 - share)), _SATURATED) if share < 1 else _SATURATED


@torch.no_grad()
def _assign(parameter: Tensor, values: Tensor) -> None:
    """Set a whole parameter, of which this rank may hold only a shard.

    A write to a slice of a `DTensor` goes to a gathered copy, and its own `normal_` can give each shard the same rows.
    """
    if hasattr(parameter, "placements"):
        from torch.distributed.tensor import distribute_tensor  # slow to import

        sharded: Any = parameter
        values = distribute_tensor(values, sharded.device_mesh, sharded.placements, src_data_rank=None)
    parameter.copy_(values)


class _Projection(nn.Module):
    """The parameters that turn a residual into logits."""

    def __init__(
        self,
        hidden_size: int,
        streams: int,
        logits: int,
        segments: int,
        most_streams: Limit,
        learned_norm: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        check.count("hidden_size", hidden_size)
        check.count("streams", streams)
        self._require(most_streams, streams)
        self.hidden_size, self.streams = hidden_size, streams

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.fn = parameter(logits, streams * hidden_size)
        self.base = parameter(logits)
        self.scale = parameter(segments)
        self.norm_weight = parameter(streams * hidden_size) if learned_norm else None

    def reset_parameters(self) -> None:
        """Start with the mean of the streams as the sublayer's input.

        `fn` is random, or the streams would get equal gradients and stay equal. The small `scale` mutes it.
        """
        fn = torch.empty(self.fn.shape, dtype=self.fn.dtype, device=self.fn.device)
        _assign(self.fn, fn.normal_(std=fn.shape[1] ** -0.5))
        nn.init.constant_(self.base, _logit(1 / self.streams))
        nn.init.constant_(self.scale, _FIRST_SCALE)
        if self.norm_weight is not None:
            nn.init.ones_(self.norm_weight)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, streams={self.streams}"

    def _require(self, limit: Limit, value: int) -> None:
        """Refuse what no back end takes. The layer may still move to any of them."""
        if value > (most := max(limit.cpu, limit.ascend, limit.cuda)):
            raise NotImplementedError(f"{type(self).__name__} takes a {limit.what} of at most {most}, got {value}")

    def _inputs(self, residual: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if shape_of("residual", residual)[-2:] != (self.streams, self.hidden_size):
            expected = f"(..., {self.streams}, {self.hidden_size})"
            raise ValueError(f"residual must have shape {expected}, got {tuple(residual.shape)}")
        return residual, self.fn, self.scale, self.base


class HyperConnection(_Projection):
    """The connection around one sublayer of an mHC model, in place of `x + sublayer(x)`:

        post, comb, layer_input = connection(residual)
        residual = connection.post(sublayer(layer_input), residual, post, comb)

    The residual is `(..., streams, hidden_size)`, in bf16 or fp32. `functional.mhc_mixes` has the formulas and the
    scalars, whose defaults are DeepSeek-V4's. Freshly built, it nearly adds the sublayer's output to every stream.

    Args:
        learned_norm: Give the RMSNorm before the projection a weight, the parameter `norm_weight`.
    """

    def __init__(
        self,
        hidden_size: int,
        streams: int = 4,
        *,
        sinkhorn_iters: int = 20,
        post_mult: float = 2.0,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        learned_norm: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, streams, logit_count(streams), 3, sinkhorn.STREAMS, learned_norm, device, dtype)
        Options(sinkhorn_iters, post_mult, eps, norm_eps).checked()
        self._require(sinkhorn.ROUNDS, sinkhorn_iters)
        self.sinkhorn_iters, self.post_mult, self.eps, self.norm_eps = sinkhorn_iters, post_mult, eps, norm_eps
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Also start with `post` at one and `comb` near the identity."""
        super().reset_parameters()
        streams = range(self.streams)
        pre, post = [_logit(1 / self.streams)] * self.streams, [_logit(1 / self.post_mult)] * self.streams
        comb = [0.0 if source == target else -_SATURATED for source in streams for target in streams]
        _assign(self.base, torch.tensor([*pre, *post, *comb], dtype=self.base.dtype, device=self.base.device))

    def forward(self, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `(post, comb, layer_input)`."""
        return functional.mhc_pre(*self._inputs(residual), **self._options())

    def mixes(self, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `(pre, post, comb)`, for a model that applies `pre` elsewhere."""
        return functional.mhc_mixes(*self._inputs(residual), **self._options())

    apply_mix = staticmethod(functional.mhc_apply_mix)
    post = staticmethod(functional.mhc_post)

    def _options(self) -> dict[str, Any]:
        names = "norm_weight", "sinkhorn_iters", "post_mult", "eps", "norm_eps"
        return {name: getattr(self, name) for name in names}


class HyperHead(_Projection):
    """The end of an mHC model: `(..., streams, hidden_size)` collapses to `(..., hidden_size)`.

    The arguments are those of `HyperConnection`. Freshly built, it nearly takes the mean of the streams.
    """

    def __init__(
        self,
        hidden_size: int,
        streams: int = 4,
        *,
        eps: float = 1e-6,
        norm_eps: float = 1e-6,
        learned_norm: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, streams, streams, 1, head.STREAMS, learned_norm, device, dtype)
        check.not_negative("eps", eps)
        check.not_negative("norm_eps", norm_eps)
        self.eps, self.norm_eps = eps, norm_eps
        self.reset_parameters()

    def forward(self, residual: Tensor) -> Tensor:
        inputs = self._inputs(residual)
        return functional.mhc_head(*inputs, norm_weight=self.norm_weight, eps=self.eps, norm_eps=self.norm_eps)
