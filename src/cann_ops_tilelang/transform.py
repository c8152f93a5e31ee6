"""The place where TileKernels has `apply_rotary`, which belongs to the family `attention`."""

from cann_ops_tilelang.attention.rope import apply_rotary

__all__ = ["apply_rotary"]
