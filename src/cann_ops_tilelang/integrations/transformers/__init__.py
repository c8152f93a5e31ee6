"""Hugging Face transformers: patching a model to use our kernels, and loading one whose weights stay quantized."""

from cann_ops_tilelang.integrations.transformers.loading import load

# Pickled models name these classes as those of this module.
from cann_ops_tilelang.integrations.transformers.models.deepseek_v4 import (
    DeepseekV4DecoderLayer,  # noqa: F401
    DeepseekV4HyperConnection,  # noqa: F401
    DeepseekV4HyperHead,  # noqa: F401
)
from cann_ops_tilelang.integrations.transformers.patching import patch, unpatch
from cann_ops_tilelang.integrations.transformers.reporting import Report, report

__all__ = ["Report", "load", "patch", "report", "unpatch"]
