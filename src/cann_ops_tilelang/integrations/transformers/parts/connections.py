"""Hyper-connections. Unlike the other parts, they raise for a dtype that the kernels lack."""

from typing import Any

from torch import Tensor

from cann_ops_tilelang.integrations.transformers.parts.base import Part, is_bare
from cann_ops_tilelang.nn import functional


class Connections(Part):
    """A decoder layer is one too, since it does the final mixes itself."""

    role = "hyper-connections"


class HyperConnection(Connections):
    def forward(self, hidden_streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if is_watched(self.input_norm):
            return super().forward(hidden_streams)
        options = {"sinkhorn_iters": self.hc_sinkhorn_iters, "eps": self.hc_eps, "norm_eps": eps_of(self.input_norm)}
        return functional.mhc_pre(hidden_streams, self.fn, self.scale, self.base, **options)


class HyperHead(Connections):
    def forward(self, x: Tensor) -> Tensor:
        if is_watched(self.input_norm):
            return super().forward(x)
        norm_eps = eps_of(self.input_norm)
        return functional.mhc_head(x, self.hc_fn, self.hc_scale, self.hc_base, eps=self.eps, norm_eps=norm_eps)


def is_watched(norm: Any) -> bool:
    """Tell whether a connection's norm must be called, and not left to the kernels."""
    return not (type(norm).__name__.endswith("UnweightedRMSNorm") and is_bare(norm, type(norm)))


def eps_of(norm: Any) -> float:
    """Return a norm's epsilon, under either of its names."""
    return norm.eps if "eps" in norm.__dict__ else norm.variance_epsilon
