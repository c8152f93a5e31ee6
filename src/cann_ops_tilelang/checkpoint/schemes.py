"""What the user asks for, and the encodings that it stands for."""

from dataclasses import dataclass
from typing import Any

from cann_ops_tilelang.checkpoint.encodings import Encoding, Fp8Block, Fp8Rows, Mx, Nvfp4
from cann_ops_tilelang.runtime import check

FP8_SCHEMES = ("fp8-block", "deepseek-v4")
SCHEMES = ("fp8-block", "mxfp8", "mxfp4", "nvfp4", "nvfp4-mixed", "deepseek-v4")
BLOCKS = (128, 64, 32)
"""The sides that the default block may have. The kernels of GPUs take no smaller one."""


@dataclass(frozen=True)
class Scheme:
    name: str
    block: int | None = None
    """Of the FP8 schemes. With `None` it is still to be chosen."""
    scale_fmt: str = "float"
    expert_dtype: str = "fp8"

    @property
    def is_fp8(self) -> bool:
        """Whether loaders know it as `quant_method: fp8`. The others are those of compressed-tensors."""
        return self.name in FP8_SCHEMES

    @property
    def dense(self) -> Encoding:
        side = self.block or BLOCKS[0]
        if self.is_fp8:
            scale_dtype = "F8_E8M0" if self.expert_dtype == "fp4" else "F32"
            return Fp8Block((side, side), self.scale_fmt == "ue8m0", self.name == "deepseek-v4", scale_dtype)
        return Nvfp4() if self.name.startswith("nvfp4") else Mx(8 if self.name == "mxfp8" else 4)

    def experts(self, are_merged: bool) -> Encoding:
        """Return the encoding of routed experts.

        Where transformers merges them into one tensor, it takes MXFP8's exponents for factors and drops NVFP4's scale
        for the tensor. They then get the encoding of the same width that it does read.
        """
        if self.expert_dtype == "fp4":
            return Mx(4, is_v4=True)
        if self.is_fp8 or not are_merged:
            return self.dense
        return FP8_EXPERTS if self.dense.bits == 8 else Mx(4)

    def options(self) -> dict[str, Any]:
        """Identify it in the job of an unfinished conversion, whose wording is a stored format."""
        side = self.block or BLOCKS[0]
        if self.name == "fp8-block" and self.scale_fmt == "float":
            return {"scheme": f"Fp8Block(block=({side}, {side}))"}
        if self.name.startswith("mx"):
            return {"scheme": f"Mx(bits={self.dense.bits})"}
        return {"scheme": self.name, "block": side, "scale_fmt": self.scale_fmt, "expert_dtype": self.expert_dtype}


FP8_EXPERTS = Fp8Rows(has_fp8_inputs=True)
"""vLLM's kernels for experts in FP8 take their inputs in it too."""


def scheme_named(name: str, block: int | None, scale_fmt: str | None, expert_dtype: str | None) -> Scheme:
    """Check the user's choice."""
    check.one_of("scheme", name, SCHEMES)
    if block is not None and type(block) is not int:
        raise TypeError(f"block must be an int, got {block!r}")
    if expert_dtype is not None and name != "deepseek-v4":
        raise ValueError(f"expert_dtype is an option of deepseek-v4, and not of {name}")
    if name not in FP8_SCHEMES:
        if scale_fmt is not None:
            raise ValueError(f"scale_fmt is an option of fp8-block, and not of {name}")
        if block not in (None, width := Scheme(name).dense.block[1]):
            raise ValueError(f"block must be {width} for {name}, got {block}")
        return Scheme(name)
    if block is not None and not 0 < block < 2**31:
        raise ValueError(f"block must be positive and below 2**31, got {block}")
    is_v4 = name == "deepseek-v4"
    scale_fmts, expert_dtypes = (("ue8m0",), ("fp4", "fp8")) if is_v4 else (("float", "ue8m0"), ("fp8",))
    scale_fmt = scale_fmts[0] if scale_fmt is None else scale_fmt
    expert_dtype = expert_dtypes[0] if expert_dtype is None else expert_dtype
    check.one_of("scale_fmt", scale_fmt, scale_fmts)
    check.one_of("expert_dtype", expert_dtype, expert_dtypes)
    return Scheme(name, block, scale_fmt, expert_dtype)
