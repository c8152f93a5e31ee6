"""What the case list is made of."""

import dataclasses
import itertools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from cann_ops_tilelang.runtime.call import BACKENDS, Limit

Arguments = dict[str, Any]
Parameters = Mapping[str, Any]
Layout = Literal["dense", "spaced", "transposed"]
Freedom = Literal["none", "dtype", "rank", "last size"]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# `diff` is a mean, in which one wrong element can hide. None may be further off than this share of its own size plus
# the tensor's typical size.
OUTLIER = 2.0**-7


@dataclass(frozen=True)
class Variant:
    """One way to call an operator."""

    parameters: Mapping[str, Any]
    """For the operator's `arguments` function."""
    layout: Layout = "dense"
    """How the inputs lie in memory: contiguous, with gaps between rows and an offset, or with the axes reversed."""
    portable: bool = True
    """Whether every back end takes it. If not, the operator's `limits` say which refuse it."""
    is_smoke_test: bool = False
    """Whether the default tests run it on every back end. On the CPU they add the variants that share its options."""


def everywhere(layout: Layout = "dense", **parameters: Any) -> Variant:
    """Return a variant that every back end takes."""
    return Variant(parameters, layout)


def within_limits(layout: Layout = "dense", **parameters: Any) -> Variant:
    """Return a variant that a back end takes unless one of the operator's `limits` says otherwise."""
    return Variant(parameters, layout, portable=False)


def smoke(variant: Variant) -> Variant:
    """Mark a variant as a smoke test. Those of one operator should share a kernel, and one be ragged."""
    return dataclasses.replace(variant, is_smoke_test=True)


@dataclass(frozen=True)
class Bound:
    """Valid calls that a back end refuses. The tests require that it refuses these, and no others."""

    backend: str
    text: str
    """What the back end takes, for the reference: "a stream count of at most 16"."""
    refuses: Callable[..., bool]
    """Takes a variant's parameters as keywords."""
    edge: tuple[Parameters, Parameters] | None = None
    """The parameters of the last call that is taken, and of the first that is refused."""


def at_most(parameter: str, limit: Limit, **others: Any) -> list[Bound]:
    """Return each back end's bound on a parameter. `others` complete the parameters of a small call."""

    def on(backend: str) -> Bound:
        most = limit.on(backend)
        edge = others | {parameter: most}, others | {parameter: most + 1}
        return Bound(backend, f"a {limit.what} of at most {most}", lambda **given: given.get(parameter, 0) > most, edge)

    return list(map(on, BACKENDS))


@dataclass(frozen=True)
class Model:
    """What chooses the kernels of a model."""

    widths: Sequence[int]
    streams: Sequence[int] = (4,)
    dtypes: Sequence[str] = ("bf16",)
    casts: Sequence[Mapping[str, Parameters]] = ()
    """For each way to quantize, the parameters of each operator that takes part, but for the shape and the dtype."""
    sinkhorn_iters: Sequence[int] = (20,)
    ngrams: Sequence[tuple[int, int]] = ((3, 8),)
    """The longest n-gram, and the tables for each length."""

    @property
    def activations(self) -> list[str]:
        """Those of `dtypes` that a residual can have."""
        return [dtype for dtype in self.dtypes if dtype != "fp16"]


FEW_TOKENS = 1, 3
"""For a warm-up. One row has strides of its own."""
MANY_TOKENS = 4096
"""For a warm-up. They can need a second kernel, which adds up the cores' partial sums."""


def grid(**choices: Iterable[Any]) -> list[Parameters]:
    """Return the parameters of every combination of the choices."""
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator's entry in the case list."""

    function: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: Callable[..., Arguments]
    """Makes keyword arguments from a variant's parameters, with PyTorch's generator. `dtype` defaults to bf16."""
    checks: Sequence[Variant]
    benchmarks: Sequence[Variant]
    """The first is the one that a quick run takes."""
    warmup: Callable[[Model], Iterable[Parameters]]
    """Gives calls that between them launch every kernel that a model needs, at any token count."""
    device_benchmarks: Sequence[Variant] = ()
    """Further ones that `bench` times on a GPU or an NPU. They would take the CPU and the simulators too long."""
    at_width: Callable[[int], Parameters] | None = None
    """Gives a small call for the sweep of widths, if the rows are not as wide as the model: heads, or experts."""
    backends: Sequence[str] = tuple(BACKENDS)
    """Those that have a kernel."""
    limits: Sequence[Bound] = ()
    backward_of: Callable[..., Any] | None = None
    """The forward's function, if this operator is its backward or a part of that."""
    differentiable: Sequence[str] = ()
    """The arguments to which autograd passes the results' gradients."""
    tile_kernels: str | None = None
    """The name of TileKernels' function for the same call, a rival on a GPU. Its package goes first if that differs."""
    formula: Callable[..., Any] | None = None
    """The rival in benchmarks, where that is not the reference: plain fp32, as a competent user would write it."""
    results: Sequence[str] = ()
    """The names of the tensors returned, or the one name of a list of them."""
    unpack: Callable[[Arguments, Any], dict[str, Any]] | None = None
    """Names the new tensors in what a call returned, where that is nested or depends on the arguments."""
    writes: Sequence[str] = ()
    """The arguments that are overwritten."""
    updates: Sequence[str] = ()
    """The arguments that are read and written."""
    optional_updates: Sequence[str] = ()
    """Likewise, but only some variants pass them, and no benchmark."""
    free: Mapping[str, Collection[Freedom]] = dataclasses.field(default_factory=dict)
    """What about a tensor argument may change alone, and leave the call valid. The tests refuse every other change."""
    row_indices: Sequence[str] = ()
    """The arguments that name rows of another, which has one for each token."""
    partials: Sequence[str] = ()
    """The outputs of which only the sum over axis 0 is defined."""
    tolerance: float | None = None
    """The bound on `compare.diff`, or `None` for equal bytes."""
    multiplies: bool = False
    """Whether an NPU uses the platform's matmul, whose mode may round the operands. Its tolerance is then 1e-6."""
    truncates_sums: bool = False
    """Whether a device's matrix unit may. Over thousands of terms, enough bf16 results then round the other way to
    need the same 1e-6. The simulators round their sums, so they and all fp32 calls keep `tolerance`."""
    rounds_operands: bool = False
    """Whether a matrix unit takes intermediate values of a bf16 call in bf16. See `on_matrix_unit`."""
    outlier: float = OUTLIER
    simulated_tokens: int | None = None
    """The most tokens of a benchmark in a simulator, where each is so much work that the usual number is too many."""
    decodes: bool = False
    """Whether the outputs are decoded values, in which all NaNs count as the same."""
    fuses_cast: bool = False
    """Whether `data` and `sf` are a cast of inexact values, so that a few codes may be the reference's neighbours."""
    streaming: bool = False
    is_replayed: bool = True
    """Whether the CPU repeats a call without its Python. It does not if the call takes lists of tensors."""
    block: Callable[[Arguments, str, Tensor, tuple[int, ...]], tuple[int, ...]] | None = None
    """Gives the block of an element, from the arguments and the output's name, tensor and index."""
    scratch: Callable[[Arguments], int] | None = None
    """Gives the most bytes that a call on the CPU allocates beside its results, where that grows with the tokens."""
    dtype: str = "bf16"
    """That of the main input, where a variant names none."""

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def family(self) -> str:
        """The package that holds the operator, such as `quant`."""
        return self.function.__module__.split(".")[1]

    def on_matrix_unit(self, is_bf16: bool) -> "Operator":
        """Return the entry by which a kernel is judged that is not the CPU's."""
        # A sum of rounded terms errs by a share of those, also where they cancel, and some are far above typical.
        return dataclasses.replace(self, tolerance=1e-5, outlier=2.0**-4) if self.rounds_operands and is_bf16 else self

    def outputs(self, arguments: Arguments, returned: Any) -> dict[str, Tensor | None]:
        """Name everything that a call produced."""
        if isinstance(returned, list):  # its one name stands for all its tensors
            return {f"{self.results[0]}.{index}": result for index, result in enumerate(tree_leaves(returned))}
        results = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
        named: dict[str, Any]
        named = self.unpack(arguments, returned) if self.unpack else dict(zip(self.results, results, strict=True))
        changed = *self.writes, *self.updates, *filter(arguments.__contains__, self.optional_updates)
        return named | dict(tensors({name: arguments[name] for name in changed}))

    def overwrites(self, name: str) -> bool:
        """Tell whether the tensor of this name is written without being read."""
        return name.partition(".")[0] in self.writes

    def changes(self, name: str) -> bool:
        """Tell whether the tensor of this name is written at all."""
        return self.overwrites(name) or name in (*self.updates, *self.optional_updates)


@dataclass(frozen=True)
class Case:
    """A variant of an operator."""

    operator: Operator
    variant: Variant

    @property
    def parameters(self) -> dict[str, Any]:
        """All that tells the case from the operator's others."""
        return {
            **self.variant.parameters,
            **({} if self.variant.layout == "dense" else {"layout": self.variant.layout}),
        }

    @property
    def label(self) -> str:
        return ",".join(fields(self.parameters))

    @property
    def id(self) -> str:
        return f"{self.operator.name}[{self.label}]"

    @property
    def dtype(self) -> str:
        return self.variant.parameters.get("dtype", self.operator.dtype)

    def is_refused_on(self, backend: str) -> bool:
        """Tell whether the operator's entry says that `backend` raises `NotImplementedError`."""
        bounds = (bound for bound in self.operator.limits if bound.backend == backend)
        return backend not in self.operator.backends or any(each.refuses(**self.variant.parameters) for each in bounds)

    def arguments(self, seed: int = 0) -> Arguments:
        """Return CPU arguments that depend on the seed and this case alone."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed((seed + zlib.crc32(self.id.encode())) % 2**63)
            return self.operator.arguments(**self.variant.parameters)


def fields(parameters: Mapping[str, Any]) -> list[str]:
    """Return `name=value` for each parameter that is not `None`."""
    return [f"{name}={_text(value)}" for name, value in parameters.items() if value is not None]


def tensors(arguments: Arguments) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor argument with its name: `x.data` and `x.sf` for a quantized pair, `x.0` and on for a list."""
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            yield name, value
        else:
            yield from _members(name, value).items()


def map_tensors(change: Callable[[str, Tensor], Any], arguments: Arguments) -> Arguments:
    """Return the arguments with `change(name, tensor)` in place of each tensor."""

    def changed(name: str, value: Any) -> Any:
        if members := _members(name, value):
            return type(value)(change(*member) for member in members.items())
        return change(name, value) if isinstance(value, Tensor) else value

    return {name: changed(name, value) for name, value in arguments.items()}


def _members(name: str, value: object) -> dict[str, Tensor]:
    if isinstance(value, list):
        return {f"{name}.{index}": tensor for index, tensor in enumerate(value)}
    if isinstance(value, tuple) and isinstance(value[0], Tensor):
        return {f"{name}.data": value[0], f"{name}.sf": value[1]}
    return {}


def _text(value: object) -> str:
    if isinstance(value, NamedMatrix):
        return value.name
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


@dataclass(frozen=True)
class NamedMatrix:
    """Real values, which the casts take as their `fill` in place of random ones."""

    name: str
    tensor: Tensor
