"""Registration of a contract as an operator of `torch.ops.cann_ops_tilelang`."""

import inspect
import numbers
from collections.abc import Callable
from functools import partial
from types import NoneType
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor

from cann_ops_tilelang.backends.cpu.replay import Replayer
from cann_ops_tilelang.runtime.call import Call, FakeCall, choose_backend, override
from cann_ops_tilelang.runtime.overlap import are_apart, refuse_overlap

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

NAMESPACE = "cann_ops_tilelang"
# `torch.library.custom_op` would add ten times as much to each call as this does.
library = torch.library.Library(NAMESPACE, "DEF")


def _is_int(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def _is_real(value: object) -> bool:
    return isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool)


def _is_int_list(value: object) -> bool:
    return isinstance(value, (tuple, list)) and all([type(item) is int or _is_int(item) for item in value])


def _is_tensor_list(value: object) -> bool:
    return isinstance(value, list) and all([isinstance(item, Tensor) for item in value])


class _Type(NamedTuple):
    schema: str
    description: str
    usual: type | None
    """A type that is accepted without a call of `accepts`."""
    accepts: Callable[[object], bool]


_TYPES: dict[object, _Type] = {
    Tensor: _Type("Tensor", "a tensor", Tensor, lambda value: isinstance(value, Tensor)),
    Tensor | None: _Type("Tensor?", "a tensor or None", NoneType, lambda value: isinstance(value, Tensor)),
    list[Tensor]: _Type("Tensor[]", "a list of tensors", None, _is_tensor_list),
    bool: _Type("bool", "a bool", bool, lambda value: isinstance(value, bool)),
    int: _Type("SymInt", "an int", int, _is_int),
    int | None: _Type("SymInt?", "an int or None", NoneType, _is_int),
    float: _Type("float", "a real number", float, _is_real),
    str: _Type("str", "a string", str, lambda value: isinstance(value, str)),
    tuple[int, int]: _Type("SymInt[]", "a pair of ints", None, _is_int_list),
    tuple[int, int] | None: _Type("SymInt[]?", "a pair of ints or None", NoneType, _is_int_list),
    torch.dtype: _Type("ScalarType", "a torch.dtype", None, lambda value: isinstance(value, torch.dtype)),
}


def operator(
    *writes: str, needs_cores: bool = False
) -> Callable[[Callable[Concatenate[Call, _Arguments], _Result]], Callable[_Arguments, _Result]]:
    """Register a contract `_name(call, tensor, ...)`, which writes the arguments named, as the operator `name`.

    The contract checks its arguments, allocates with `call.empty` and runs `call.launch`, so it is its own fake. Its
    annotations give the schema, to which the back end and its core count are appended. The function returned is for
    the public function to call, with positional arguments. Results carry no gradient.

    A call whose first tensor is empty does not consult the core count, unless the operator `needs_cores` for a shape
    or a check.
    """

    def register(contract: Callable[..., _Result]) -> Callable[..., _Result]:
        name = contract.__name__.removeprefix("_")
        family = contract.__module__.rpartition(".")[0]
        signature = inspect.signature(contract)
        types = {key: _TYPES[parameter.annotation] for key, parameter in list(signature.parameters.items())[1:]}
        positions = {key: position for position, key in enumerate(types)}
        tensors = {key: position for key, position in positions.items() if types[key].schema.startswith("Tensor")}
        lists = [position for key, position in positions.items() if "[]" in types[key].schema]
        is_replayable = not set(lists) & set(tensors.values())

        def run(kind: type[Call], *arguments: Any) -> _Result:
            *own, backend, cores = arguments
            return contract(kind(family, backend, cores, _common_device(tensors, arguments)), *own)

        replayer = Replayer(partial(run, Call), list(tensors.values()), lists)
        written = {key: tensors[key] for key in writes}

        def real(*arguments: Any) -> _Result:
            if written and not are_apart(_listed(tensors, arguments)):
                refuse_overlap(_named(written, arguments), _named(tensors, arguments))
            is_plain_cpu = is_replayable and arguments[-2] == "cpu" and override.allocator is None
            result = replayer.run(arguments) if is_plain_cpu else run(Call, *arguments)
            if written:
                torch.autograd.graph.increment_version(_listed(written, arguments))
            return result

        library.define(_schema(name, types, writes, signature.return_annotation), tags=torch.Tag.pt2_compliant_tag)
        library.impl(name, real, "CompositeExplicitAutograd")
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"{NAMESPACE}::{name}", partial(run, FakeCall), lib=library)
        return _caller(getattr(getattr(torch.ops, NAMESPACE), name).default, types, needs_cores)

    return register


def _caller(registered: Callable[..., _Result], types: dict[str, _Type], needs_cores: bool) -> Callable[..., _Result]:
    rules, usual = tuple(types.items()), tuple(kind.usual for kind in types.values())

    def call(*arguments: Any) -> _Result:
        # Here, because the dispatcher would convert between bool, int and float. Each rule that is read costs a
        # compiled function some guards.
        for position, value in enumerate(arguments):
            if type(value) is not usual[position] and not rules[position][1].accepts(value):
                name, kind = rules[position]
                has_no_text = isinstance(value, Tensor) or torch.compiler.is_compiling()  # it may be symbolic
                shown = type(value).__name__ if has_no_text else repr(value)[:60]
                raise TypeError(f"{name} must be {kind.description}, got {shown}")
        return registered(*arguments, *choose_backend(arguments[0], needs_cores))

    return call


def _schema(name: str, types: dict[str, _Type], writes: tuple[str, ...], returned: Any) -> str:
    parameters = [
        f"{kind.schema.replace('Tensor', f'Tensor({key}!)') if key in writes else kind.schema} {key}"
        for key, kind in types.items()
    ]
    results = () if returned is None else get_args(returned) or (returned,)
    outputs = ", ".join(_TYPES[result].schema for result in results)
    return f"{name}({', '.join(parameters)}, str backend, int cores) -> ({outputs})"


def _listed(positions: dict[str, int], arguments: tuple[Any, ...]) -> list[Tensor]:
    """Return the tensors at these positions, those in lists too."""
    tensors = []
    for position in positions.values():
        value = arguments[position]
        if type(value) is list:
            tensors += value
        elif value is not None:
            tensors.append(value)
    return tensors


def _named(positions: dict[str, int], arguments: tuple[Any, ...]) -> dict[str, Tensor]:
    """Return the same under their names, which only a message needs."""
    tensors = {}
    for name, position in positions.items():
        value = arguments[position]
        if type(value) is list:
            tensors.update({f"{name}[{index}]": tensor for index, tensor in enumerate(value)})
        elif value is not None:
            tensors[name] = value
    return tensors


def _common_device(positions: dict[str, int], arguments: tuple[Any, ...]) -> torch.device:
    devices = [tensor.device for tensor in _listed(positions, arguments)]
    for index, device in enumerate(devices):
        if device != devices[0]:
            names = list(_named(positions, arguments))
            raise ValueError(f"{names[index]} must be on the device of {names[0]}, {devices[0]}, got {device}")
    return devices[0]
