"""The tensors of a quantized checkpoint: one that is in files, or the one that the converter would write."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cpu
from cann_ops_tilelang.checkpoint import configs, conversion, formats
from cann_ops_tilelang.checkpoint.configs import CONFIG, QUANTIZATION, Config
from cann_ops_tilelang.checkpoint.quantizing import plan_quantizing
from cann_ops_tilelang.checkpoint.schemes import Scheme
from cann_ops_tilelang.checkpoint.shards import FLOATS, Entry, Stored, Writer
from cann_ops_tilelang.checkpoint.source import Source
from cann_ops_tilelang.checkpoint.steps import Copy, Decode, Measures, Step
from cann_ops_tilelang.checkpoint.weights import Quantized

_DTYPES = FLOATS | {
    **{"F64": torch.float64, "C64": torch.complex64, "BOOL": torch.bool, "F4": torch.float4_e2m1fn_x2},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_LARGE = 16 << 20


@dataclass(frozen=True)
class Contents:
    config: Config
    tensors: Mapping[str, Stored]
    """As the headers describe them. Their bytes come from `steps`."""
    weights: Mapping[str, Stored | Quantized]
    """The tensors of the plain model, by their names there."""
    steps: Mapping[str, Step]
    """For each of `tensors`, what copies or computes it."""


def contents_of(source: Source, scheme: Scheme | None, skip: Sequence[str]) -> Contents:
    """Describe a model as it is, or as it is in `scheme`. Only headers are read."""
    steps: dict[str, Step] = {name: Copy(tensor) for name, tensor in source.tensors.items()}
    if scheme is not None:
        plan = plan_quantizing(source, scheme, skip)
        steps, tensors = {}, {}
        for step in plan.steps:
            for entry in step.outputs:
                path = step.tensor.inputs[0].path
                steps[entry.name] = step
                tensors[entry.name] = Stored(entry.name, entry.dtype, entry.shape, entry.nbytes, path, offset=-1)
        source = replace(source, configs=plan.configs, tensors=tensors, other_files=plan.other_files)
    config = source.configs[CONFIG]
    if not formats.is_quantized(source):
        if found := next((tensor for tensor in source.tensors.values() if tensor.is_quantized), None):
            raise ValueError(f"{found} is {found.dtype}, but the model's config has no {QUANTIZATION}")
        return Contents(config, source.tensors, source.tensors, steps)
    weights = formats.read_weights(source, "F32")
    if not configs.quantizations(config):  # a saved model does not get ModelOpt's own file
        account = configs.read_object(source.folder / formats.MODELOPT_CONFIG)
        config = config | {QUANTIZATION: account | {"quant_method": "modelopt"}}
    return Contents(config, source.tensors, weights, steps)


def metadata(entry: Entry) -> tuple[torch.dtype, tuple[int, ...]]:
    """Return the dtype and shape of a stored tensor in PyTorch, which counts FP4 in pairs."""
    if entry.dtype not in _DTYPES:
        raise ValueError(f"{entry} is {entry.dtype}, for which PyTorch has no type")
    return _DTYPES[entry.dtype], (*entry.shape[:-1], entry.shape[-1] // 2) if entry.dtype == "F4" else entry.shape


def allocate(dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A large tensor gets huge pages, which are quicker to fill and to read. A small one would waste most of one."""
    is_large = torch.Size(shape).numel() * dtype.itemsize >= _LARGE
    return cpu.empty(shape, dtype) if is_large else torch.empty(shape, dtype=dtype, device="cpu")


@dataclass(frozen=True)
class Held(Stored):
    """A stored tensor whose bytes are in memory."""

    data: Tensor = field(compare=False)

    def read(self, first: int, count: int) -> Tensor:
        return self.data[first : first + count]

    def tensor(self) -> Tensor:
        dtype, shape = metadata(self)
        return self.data.view(dtype).view(shape) if self.nbytes else torch.empty(shape, dtype=dtype, device="cpu")


class _Memory(Writer):
    """Takes what the converter's steps would write to a file."""

    def __init__(self, places: Mapping[str, Tensor]) -> None:
        # Through NumPy, other threads may also fill tensors that were made in inference mode.
        self._places = {name: _bytes(place).numpy() for name, place in places.items()}

    def write(self, entry: Entry, first_byte: int, data: Tensor) -> None:
        if entry.name in self._places:
            self._places[entry.name][first_byte : first_byte + data.nbytes] = _bytes(data.contiguous()).numpy()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


@dataclass(frozen=True)
class Reader:
    """Brings tensors into memory in pieces of a few megabytes. No file is mapped, so none stays resident."""

    contents: Contents
    workers: ThreadPoolExecutor
    measures: Measures = field(default_factory=dict)

    def fill(self, places: Mapping[str, Tensor], advance: Callable[[int], Any] = int) -> None:
        """Write stored tensors into contiguous memory of their size. `advance` is told of the bytes that arrive."""
        steps = list({id(step): step for step in map(self.contents.steps.__getitem__, places)}.values())
        memory, measures = _Memory(places), self.measures
        conversion.measure(steps, self.workers, measures)
        work = [[self.workers.submit(step.run, piece, memory, measures) for piece in step.pieces()] for step in steps]
        for step, futures in zip(steps, work, strict=True):
            for future in futures:
                future.result()
            advance(sum(entry.nbytes for entry in step.outputs if entry.name in places))

    def read(self, names: Iterable[str]) -> dict[str, Held]:
        tensors = [self.contents.tensors[name] for name in names]
        held = {each.name: Held(**vars(each), data=allocate(torch.uint8, (each.nbytes,))) for each in tensors}
        apart = replace(self, measures={})  # transformers calls this from several threads
        apart.fill({name: each.data for name, each in held.items()})
        return held


def decode(weight: Quantized, stored: Mapping[str, Held], dtype: torch.dtype) -> Tensor:
    """Return a plain weight, from its tensors in memory."""
    held: dict[str, Any] = {
        key: replace(stored[tensor.name], shape=tensor.shape)
        for key, tensor in zip(("codes", "scales", "tensor_scale"), weight.inputs, strict=False)
    }
    plain = Entry.of(weight.name, next(name for name, each in FLOATS.items() if each == dtype), weight.shape)
    step, result = Decode(replace(weight, **vars(plain), **held)), allocate(dtype, weight.shape)
    for piece in step.pieces():
        step.run(piece, _Memory({weight.name: result}), {})
    return result
