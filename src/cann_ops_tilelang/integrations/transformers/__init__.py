"""Hugging Face transformers: loading a model whose weights stay quantized, and patching one to use our kernels."""

# A pickled model names its patched classes as those of this module.
from cann_ops_tilelang.integrations.transformers.deepseek_v4 import (
    DeepseekV4DecoderLayer,  # noqa: F401
    DeepseekV4HyperConnection,  # noqa: F401
    DeepseekV4HyperHead,  # noqa: F401
    patch,
)
from cann_ops_tilelang.integrations.transformers.loading import load

__all__ = ["load", "patch"]
