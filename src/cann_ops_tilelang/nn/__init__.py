"""Trainable layers, and the differentiable functions that they are made of."""

from cann_ops_tilelang.nn import functional
from cann_ops_tilelang.nn.engram import EngramGate, NgramEmbedding
from cann_ops_tilelang.nn.functional import *  # noqa: F403
from cann_ops_tilelang.nn.hyper_connection import HyperConnection, HyperHead

__all__ = ["EngramGate", "HyperConnection", "HyperHead", "NgramEmbedding", "functional"]
__all__ += functional.__all__
