"""TileLang operators for DeepSeek-style models: the Engram gate, hyper-connections and quantization."""

from cann_ops_tilelang import checkpoint, config, engram, mhc, nn, quant
from cann_ops_tilelang.backends.cpu.memory import release_memory
from cann_ops_tilelang.backends.simulation import simulate
from cann_ops_tilelang.engram import *  # noqa: F403
from cann_ops_tilelang.mhc import *  # noqa: F403
from cann_ops_tilelang.quant import *  # noqa: F403
from cann_ops_tilelang.runtime.user_kernels import simulate_kernel

__all__ = ["checkpoint", "config", "nn", "release_memory", "simulate", "simulate_kernel"]
__all__ += engram.__all__
__all__ += mhc.__all__
__all__ += quant.__all__
