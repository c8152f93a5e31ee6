"""The codes and scales of a matrix or a stack of them, and how they appear in a state dict."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.nn.quantized import formats
from cann_ops_tilelang.nn.quantized.formats import Format
from cann_ops_tilelang.runtime import check

FIELDS = ("codes", "scales", "tensor_scale")

_BYTES = (torch.uint8, torch.int8, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)


class Key(NamedTuple):
    """One tensor of a checkpoint, and its place in a `QuantizedWeight`."""

    name: str
    """Within the layer."""
    field: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    matrix: int | None = None
    """With `None` it has all the matrices."""
    part: int = 0


class QuantizedWeight(torch.nn.Module):
    """Holds `(N, K)` or `(experts, N, K)` weights as the products take them.

    A matrix may consist of `parts`, one above the other, that were quantized apart, such as gate and up. The layer that
    owns it, a `QuantizedLayer`, puts its `keys` into the state dict.
    """

    codes: Tensor
    scales: Tensor
    tensor_scale: Tensor | None
    divisor: Tensor | None
    """What `tensor_scale` is the reciprocal of. That is rounded, so this is kept for the state dict."""

    def __init__(self, shape: Sequence[int], fmt: Format, parts: int = 1, device: Any = None) -> None:
        super().__init__()
        *stack, rows, columns = self.shape = tuple(shape)
        self.format, self.parts, self.keys = fmt, parts, list[Key]()
        height, part_rows = fmt.block[0], rows // parts
        # No block may span two parts. Where the last of a part is partial, all are cut into lower ones.
        held = height if parts == 1 else part_rows if height >= part_rows else math.gcd(height, part_rows)
        self.block, self._repeats = (held, fmt.block[1]), -(-min(height, part_rows) // held)
        sizes = {
            "codes": ((rows, columns // 2), torch.uint8) if fmt.is_packed else ((rows, columns), torch.float8_e4m3fn),
            "scales": ((-(-rows // held), -(-columns // fmt.block[1])), fmt.scale_dtype),
            "tensor_scale": ((parts,), torch.float32) if fmt.scheme == "nvfp4" else None,
            "divisor": ((parts,), torch.float32) if fmt.divides else None,
        }
        for name, size in sizes.items():
            tensor = None if size is None else torch.empty(*stack, *size[0], dtype=size[1], device=device)
            self.register_buffer(name, tensor, persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Make the weights zero, under scales of one."""
        for name, tensor in self.named_buffers():
            tensor.fill_(0 if name == "codes" else 127 if tensor.dtype == torch.uint8 else 1)

    def name_keys(self, prefix: Callable[[int, int], str]) -> None:
        """Give each part of each matrix the converter's names, after `prefix(matrix, part)`."""
        *stack, rows, columns = self.shape
        rows, (height, width) = rows // self.parts, self.format.block
        shapes = (rows, self.codes.shape[-1]), (-(-rows // height), -(-columns // width)), (1,)
        dtypes = self.codes.dtype, self.scales.dtype, torch.float32
        self.keys = [
            Key(prefix(matrix, part) + leaf, field, dtype, shape, matrix, part)
            for matrix in range(math.prod(stack))
            for part in range(self.parts)
            for leaf, field, dtype, shape in zip(self.format.leaves, FIELDS, dtypes, shapes, strict=False)
        ]

    def quantize(self, name: str, weight: Tensor) -> None:
        """Fill it from plain weights of its shape, a matrix at a time. It has the keys of `name_keys`."""
        check.tensor(name, weight, formats.DTYPE_NAMES, self.shape)
        keys = iter(self.keys)
        for matrix in weight.detach().reshape(-1, *self.shape[-2:]):
            least, most = map(float, matrix.aminmax())
            if not math.isfinite(most - least):
                raise ValueError(f"{name} must be finite, got values from {least} to {most}")
            for part in matrix.chunk(self.parts):
                for tensor in formats.encode(part, self.format, max(-least, most)):
                    self.write(next(keys), tensor)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        check.one_of("dtype", dtype, formats.DTYPE_NAMES)
        if len(self.shape) == 2:
            return self._decoded(self.codes, self.scales, self.tensor_scale, dtype)
        result = self.codes.new_empty(self.shape, dtype=dtype)
        for number, matrix in enumerate(result):
            factor = None if self.tensor_scale is None else self.tensor_scale[number]
            matrix.copy_(self._decoded(self.codes[number], self.scales[number], factor, dtype))
        return result

    def _decoded(self, codes: Tensor, scales: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
        if factor is not None:
            scales = (scales.float().view(self.parts, -1) * factor[:, None]).view(scales.shape)
        return formats.decode(codes, scales, self.block, dtype)

    def place(self, key: Key) -> Tensor:
        """Return the memory of a key, as `(matrices, rows, columns)`."""
        tensor = self.get_buffer("divisor" if key.field == "tensor_scale" and self.format.divides else key.field)
        columns = 1 if key.field == "tensor_scale" else tensor.shape[-1]
        matrices = tensor.view(math.prod(self.shape[:-2]), self.parts, -1, columns)[:, key.part]
        return matrices if key.matrix is None else matrices[key.matrix : key.matrix + 1]

    def read(self, key: Key) -> Tensor:
        """Return a tensor as the checkpoint has it. That is a view, unless the scales are held in another form."""
        place = self.place(key)
        if key.field == "scales":
            place = place[:, :: self._repeats]
        if place.numel() != math.prod(key.shape):  # one scale serves the whole stack
            place = place[:1]
        is_bytes = place.dtype == torch.uint8
        return (place.view(key.dtype) if is_bytes else place.to(key.dtype)).reshape(key.shape).contiguous()

    def write(self, key: Key, tensor: Tensor) -> None:
        place = self.place(key)
        repeats = self._repeats if key.field == "scales" else 1
        tensor = tensor.view(torch.uint8) if place.dtype == torch.uint8 else tensor
        tensor = tensor.reshape(-1, -(-place.shape[1] // repeats), place.shape[2])
        place.copy_(tensor if repeats == 1 else tensor.repeat_interleave(repeats, 1)[:, : place.shape[1]])
        if key.field == "tensor_scale" and self.divisor is not None:
            torch.reciprocal(self.divisor, out=self.tensor_scale)

    def extra_repr(self) -> str:
        return f"scheme={self.format.scheme!r}, block={self.format.block}"

    def __getstate__(self) -> dict[str, Any]:
        """`pickle` cannot read a tensor of FP8 back."""
        buffers = {name: None if each is None else each.view(torch.uint8) for name, each in self._buffers.items()}
        dtypes = {name: each.dtype for name, each in self.named_buffers()}
        return super().__getstate__() | {"_buffers": buffers, "dtypes": dtypes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_buffers"] |= {name: state["_buffers"][name].view(dtype) for name, dtype in state.pop("dtypes").items()}
        super().__setstate__(state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        """Follow a move to another device or to shared memory, but no cast."""
        for name, tensor in list(self.named_buffers()):
            probe = fn(tensor.new_empty(0, dtype=torch.uint8))  # casts pass integers by, but for `Module.type`
            is_moved = probe.dtype == torch.uint8
            moved = fn(tensor.view(torch.uint8)).view(tensor.dtype) if is_moved else tensor.to(probe.device)
            self._buffers[name] = moved
        return self


class QuantizedLayer(torch.nn.Module):
    """A module whose state dict has the keys of its `QuantizedWeight` children."""

    def stored_keys(self) -> Iterator[tuple[QuantizedWeight, Key]]:
        weights = (each for each in self.children() if isinstance(each, QuantizedWeight))
        return ((weight, key) for weight in weights for key in weight.keys)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update((prefix + key.name, weight.read(key)) for weight, key in self.stored_keys())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Codes mean nothing without their scales, so a layer takes all of them or none."""
        own = {prefix + key.name: (weight, key) for weight, key in self.stored_keys()}
        missing = [name for name in own if name not in state_dict]
        faults = [_fault(name, state_dict[name], *own[name]) for name in own if name in state_dict]
        faults = list(filter(None, faults))
        if missing and len(missing) < len(own):
            faults.append(f"{missing[0]} is missing, and a layer's codes and scales only load together")
        is_assigned = local_metadata.get("assign_to_params_buffers", False)
        if not (missing or is_assigned) and any(weight.codes.is_meta for weight, _ in own.values()):
            faults.append(f"{next(iter(own))} is on the meta device; pass assign=True, or call to_empty first")
        missing_keys.extend(missing)
        error_msgs.extend(faults)
        if faults:
            return
        for name, (weight, key) in () if missing else own.items():
            if is_assigned and weight.codes.device != state_dict[name].device:
                weight.to_empty(device=state_dict[name].device)
            weight.write(key, state_dict[name].detach())
        others = {name: value for name, value in state_dict.items() if name not in own}
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)


def _fault(name: str, value: Any, weight: QuantizedWeight, key: Key) -> str:
    if not isinstance(value, Tensor):
        return f"{name} must be a tensor, got {type(value).__name__}"
    kind = next((kind for kind in (_BYTES, formats.DTYPE_NAMES) if key.dtype in kind), (key.dtype,))
    if value.dtype not in kind:
        advice = "; plain weights must be quantized first" if value.dtype in formats.DTYPE_NAMES else ""
        return f"{name} must have dtype {key.dtype} in {weight.format.scheme}, got {value.dtype}{advice}"
    if value.shape != key.shape and not value.numel() == math.prod(key.shape) == 1:
        height, width = weight.format.block
        return f"{name} must have shape {key.shape} with blocks of {height} x {width}, got {tuple(value.shape)}"
    return ""
