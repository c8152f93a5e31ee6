"""The ways to store one quantized weight."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang import quant
from cann_ops_tilelang.checkpoint import weights
from cann_ops_tilelang.checkpoint.shards import Entry
from cann_ops_tilelang.checkpoint.weights import MX_BLOCK, NVFP4_BLOCK, ROW_PART, Block, grid


class Measure(NamedTuple):
    """What a cast of some rows must know of their whole weight, if it has a scale for the tensor."""

    maximum: float = 0.0
    """The largest magnitude under that scale."""
    importance: Tensor | None = None


class Encoding:
    """The tensors of a weight are its codes, the scales of its blocks, and perhaps one more scale."""

    bits: int
    block: Block
    has_tensor_scale = False

    @property
    def last_step(self) -> float:
        """The largest code below a power of two, as a share of it."""
        return 0.875 if self.bits == 8 else 0.75

    def entries(self, weight: Entry) -> tuple[Entry, ...]:
        raise NotImplementedError

    def encode(self, rows: Tensor, measure: Measure) -> tuple[Tensor, ...]:
        """Quantize whole blocks."""
        raise NotImplementedError

    def decode(self, stored: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
        return weights.decode(stored[0], stored[1], self.block, dtype)

    def group(self) -> dict[str, Any]:
        """Describe it as one of the `config_groups` of compressed-tensors. Only weights are quantized."""
        raise NotImplementedError

    def _codes(self, weight: Entry, packed_name: str, packed_dtype: str) -> Entry:
        rows, columns = weight.shape
        if self.bits == 8:
            return Entry.of(weight.name, "F8_E4M3", weight.shape)
        return Entry.of(packed_name, packed_dtype, (rows, columns // 2))

    def _group(self, name: str, strategy: str, size: dict[str, int], scale: dict[str, str]) -> dict[str, Any]:
        kind = {"num_bits": self.bits, "type": "float", "strategy": strategy}
        return {"format": name, "weights": kind | size | {"symmetric": True, "dynamic": False} | scale}


def _v4_scale(weight: Entry) -> str:
    return weight.name.removesuffix("weight") + "scale"


@dataclass(frozen=True)
class Fp8Block(Encoding):
    """DeepSeek's: e4m3 codes, and a scale for each block."""

    block: Block
    has_powers_of_two: bool = False
    is_v4: bool = False
    scale_dtype: str = "F32"

    bits = 8

    def entries(self, weight: Entry) -> tuple[Entry, ...]:
        name = _v4_scale(weight) if self.is_v4 else f"{weight.name}_scale_inv"
        return self._codes(weight, "", ""), Entry.of(name, self.scale_dtype, grid(weight.shape, self.block))

    def encode(self, rows: Tensor, measure: Measure) -> tuple[Tensor, ...]:
        codes, scales = quant.per_block_cast(rows, "e4m3", self.block, round_sf=self.has_powers_of_two)
        return codes, scales if self.scale_dtype == "F32" else scales.to(torch.float8_e8m0fnu).view(torch.uint8)


@dataclass(frozen=True)
class Fp8Rows(Encoding):
    """e4m3 codes, and a scale for each row. It is a power of two, since transformers rounds it to the model's dtype."""

    has_fp8_inputs: bool = False

    bits, block = 8, (1, 1)  # no width is partial

    def entries(self, weight: Entry) -> tuple[Entry, ...]:
        return self._codes(weight, "", ""), Entry.of(f"{weight.name}_scale", "F32", (weight.shape[0], 1))

    def encode(self, rows: Tensor, measure: Measure) -> tuple[Tensor, ...]:
        scales = quant.per_block_cast_with_sf_only(rows, "e4m3", ROW_PART, round_sf=True).amax(1, keepdim=True)
        spread = weights.spread(scales, *rows.shape)
        return quant.per_block_cast_with_precomputed_sf(rows, "e4m3", ROW_PART, spread, round_sf=True), scales

    def decode(self, stored: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
        codes, scales = stored
        return weights.decode(codes, weights.spread(scales, *codes.shape), ROW_PART, dtype)

    def group(self) -> dict[str, Any]:
        inputs = {"num_bits": 8, "type": "float", "strategy": "token", "symmetric": True, "dynamic": True}
        group = self._group("float-quantized", "channel", {}, {})
        return group | {"input_activations": inputs} if self.has_fp8_inputs else group


@dataclass(frozen=True)
class Mx(Encoding):
    """Codes of 8 or 4 bits, and an E8M0 byte for each 32 of a row, as compressed-tensors or DeepSeek-V4 names them."""

    bits: int
    is_v4: bool = False

    block = MX_BLOCK

    def entries(self, weight: Entry) -> tuple[Entry, ...]:
        shape = grid(weight.shape, self.block)
        if self.is_v4:
            return self._codes(weight, weight.name, "I8"), Entry.of(_v4_scale(weight), "F8_E8M0", shape)
        return self._codes(weight, f"{weight.name}_packed", "U8"), Entry.of(f"{weight.name}_scale", "U8", shape)

    def encode(self, rows: Tensor, measure: Measure) -> tuple[Tensor, ...]:
        """Both rules lose less than OCP's, under which a block's largest values may saturate by a quarter."""
        if self.bits == 8:
            codes, pairs = quant.dynamic_mx_quant(rows, dst_type=torch.float8_e4m3fn, scale_alg=1)
        else:
            codes, pairs = quant.dynamic_mx_quant(rows, dst_type=torch.float4_e2m1fn_x2, scale_alg=2, dst_type_max=7.0)
        return codes, pairs.flatten(1)[:, : grid(rows.shape, self.block)[1]]

    def group(self) -> dict[str, Any]:
        name = "mxfp8-quantized" if self.bits == 8 else "mxfp4-pack-quantized"
        return self._group(name, "group", {"group_size": self.block[1]}, {"scale_dtype": "torch.uint8"})


@dataclass(frozen=True)
class Nvfp4(Encoding):
    """That of compressed-tensors: e2m1 codes, an e4m3 scale for each 16 of a row, and a divisor for the tensor."""

    bits, block, has_tensor_scale = 4, NVFP4_BLOCK, True

    def entries(self, weight: Entry) -> tuple[Entry, ...]:
        return (
            self._codes(weight, f"{weight.name}_packed", "U8"),
            Entry.of(f"{weight.name}_scale", "F8_E4M3", grid(weight.shape, self.block)),
            Entry.of(f"{weight.name}_global_scale", "F32", (1,)),
        )

    def encode(self, rows: Tensor, measure: Measure) -> tuple[Tensor, ...]:
        tensor_scale = quant.nvfp4_tensor_scale(torch.tensor(measure.maximum, dtype=torch.float32, device="cpu"))
        codes, scales = quant.nvfp4_cast(rows, tensor_scale, importance=measure.importance)
        return codes, scales, tensor_scale.reciprocal().view(1)  # which is exact, for a power of two

    def decode(self, stored: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
        codes, scales, divisor = stored
        return quant.nvfp4_cast_back((codes, scales), weights.OUTPUT_NAMES[dtype], divisor[0].reciprocal())

    def group(self) -> dict[str, Any]:
        scale = {"scale_dtype": "torch.float8_e4m3fn"}
        return self._group("nvfp4-pack-quantized", "tensor_group", {"group_size": self.block[1]}, scale)
