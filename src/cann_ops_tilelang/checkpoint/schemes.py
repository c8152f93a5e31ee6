"""The stored forms of a quantized weight."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import quant
from cann_ops_tilelang.quant.cast_back import OUTPUT_DTYPES

MX_BLOCK = 32
_OUTPUT_NAMES = {dtype: name for name, dtype in OUTPUT_DTYPES.items()}


@dataclass(frozen=True)
class Fp8Block:
    """DeepSeek's: e4m3 codes, and a scale for each block."""

    block: tuple[int, int]

    per_byte = 1
    code_dtype, scale_dtype = "F8_E4M3", "F32"
    code_suffix, scale_suffix = "", "_scale_inv"

    def encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return quant.per_block_cast(weight, "e4m3", self.block)

    def decode(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """The scales are floats or E8M0 bytes. The cast's own bytes would not do, since there 0 means zero."""
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        return quant.cast_back((codes, scales.float()), _OUTPUT_NAMES[dtype], self.block)

    def config(self, skipped: list[str], endings: list[str]) -> dict[str, Any]:
        """transformers renames the modules of this list itself."""
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(self.block),
            "modules_to_not_convert": skipped,
        }


@dataclass(frozen=True)
class Mx:
    """That of compressed-tensors: codes of 8 or 4 bits, and an E8M0 byte for each 32 of a row."""

    bits: int

    block = 1, MX_BLOCK
    scale_dtype, scale_suffix = "U8", "_scale"

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def code_dtype(self) -> str:
        return "F8_E4M3" if self.bits == 8 else "U8"

    @property
    def code_suffix(self) -> str:
        return "" if self.bits == 8 else "_packed"

    def encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Both rules lose less than OCP's, under which a block's largest values may saturate by a quarter."""
        if self.bits == 8:
            codes, pairs = quant.dynamic_mx_quant(weight, dst_type=self._element, scale_alg=1)
        else:
            codes, pairs = quant.dynamic_mx_quant(weight, dst_type=self._element, scale_alg=2, dst_type_max=7.0)
        return codes, pairs.flatten(1)[:, : -(-weight.shape[1] // MX_BLOCK)]

    def decode(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        if scales.shape[1] % 2:
            scales = torch.nn.functional.pad(scales, (0, 1))
        return quant.dynamic_mx_dequant(codes, scales.unflatten(1, (-1, 2)), src_type=self._element, out_dtype=dtype)

    def config(self, skipped: list[str], endings: list[str]) -> dict[str, Any]:
        """Only the weights are quantized, which runs on any hardware."""
        name = "mxfp8-quantized" if self.bits == 8 else "mxfp4-pack-quantized"
        weights = {"num_bits": self.bits, **MX_WEIGHTS, "dynamic": False, "scale_dtype": "torch.uint8"}
        return {
            "quant_method": "compressed-tensors",
            "format": name,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "format": name, "weights": weights}},
            "ignore": [*skipped, *(rf"re:(.*\.)?{re.escape(ending)}$" for ending in endings)],
        }

    @property
    def _element(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.bits == 8 else torch.float4_e2m1fn_x2


Scheme = Fp8Block | Mx

MX_WEIGHTS = {"type": "float", "strategy": "group", "group_size": MX_BLOCK, "symmetric": True}
"""How a config of compressed-tensors describes MX weights, beside their bits."""


def scheme_named(name: str, block: int | None) -> Scheme:
    """Check the user's choice."""
    if name not in ("fp8-block", "mxfp8", "mxfp4"):
        raise ValueError(f"scheme must be 'fp8-block', 'mxfp8' or 'mxfp4', got {name!r}")
    if block is not None and type(block) is not int:
        raise TypeError(f"block must be an int, got {block!r}")
    if name != "fp8-block":
        if block not in (None, MX_BLOCK):
            raise ValueError(f"block must be {MX_BLOCK} for {name}, got {block}")
        return Mx(8 if name == "mxfp8" else 4)
    if block is not None and not 0 < block < 2**31:
        raise ValueError(f"block must be positive and below 2**31, got {block}")
    return Fp8Block((block or 128, block or 128))


def scale_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the grid of a matrix or a stack of them. Blocks at the edges may be partial."""
    *stack, rows, columns = shape
    return *stack, -(-rows // scheme.block[0]), -(-columns // scheme.block[1])
