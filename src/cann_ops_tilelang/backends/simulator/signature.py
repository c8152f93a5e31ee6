"""A kernel's parameters as plain data, and the binding of a call's arguments to them. Binding needs no TileLang."""

import json
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

# A number, the name of a symbol, or `[operation, *operands]`.
Expression = int | float | str | list[Any]

_Kernel = TypeVar("_Kernel")

_OPERATIONS: dict[str, Any] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Div": lambda a, b: a / b if isinstance(a + b, float) else abs(a) // abs(b) * (1 if a * b > 0 else -1),
    "Mod": lambda a, b: abs(a) % abs(b) * (1 if a > 0 else -1),
    "Min": min,
    "Max": max,
    "And": operator.and_,
    "Or": operator.or_,
    **{name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")},
}
_FUNCTIONS: dict[str, Any] = {
    "Not": operator.not_,
    "float": float,
    "int": int,
    "tirx.if_then_else": lambda condition, a, b: a if condition else b,
    "tirx.shift_left": operator.lshift,
    "tirx.shift_right": operator.rshift,
    "tirx.bitwise_and": operator.and_,
    "tirx.bitwise_or": operator.or_,
    "tirx.bitwise_xor": operator.xor,
}
_LINE_DIRECTIVE = re.compile(r'\s*#line (\d+) "(.*)"')
PACKED = "float4_e2m1fn", "int4", "uint4"  # TileLang counts their elements, PyTorch their bytes
_TORCH_DTYPES = {
    "handle": (torch.int64,),
    "bool": (torch.bool, torch.int8, torch.uint8),
    "custom[tfloat32]": (torch.float32,),
    "float8_e4m3": (torch.float8_e4m3fn,),
    "float4_e2m1fn": (torch.float4_e2m1fn_x2, torch.int8, torch.uint8),
    "int4": (torch.int8, torch.uint8),
    "uint4": (torch.uint8, torch.int8),
}


@dataclass(frozen=True)
class Parameter:
    """A tensor, or a scalar if `shape` is `None`. A tensor without `strides` is contiguous."""

    name: str
    dtype: str
    shape: list[Expression] | None = None
    strides: list[Expression] | None = None

    @property
    def torch_dtypes(self) -> tuple[torch.dtype, ...]:
        """The dtypes that an argument may have."""
        return _TORCH_DTYPES.get(self.dtype) or (getattr(torch, self.dtype),)


@dataclass(frozen=True)
class Generated:
    """A kernel's generated source, and how it is called."""

    name: str
    source: str
    parameters: list[Parameter]
    entry: str  # the generated function
    entry_parameters: list[Parameter]  # only those in use, with the symbolic sizes, in its own order


@dataclass(frozen=True)
class Lowering(Generic[_Kernel]):
    """All that TileLang makes of one function."""

    kernels: list[_Kernel]
    artifact: Any
    origins: dict[int, tuple[str, int]]
    """For the lines of the generated source, the file and line that each comes from, where that is known."""

    def only_kernel(self) -> _Kernel:
        if len(self.kernels) != 1:
            raise NotImplementedError(f"the function must hold exactly one T.Kernel, got {len(self.kernels)}")
        return self.kernels[0]


ORIGINS = {"tl.emit_line_directives": 2}
"""The pass config that fills a lowering's `origins`."""


def lower(
    prim_func: Any,
    target: Any,
    pass_configs: Mapping[str, Any],
    complete: Callable[[Generated, Any], _Kernel],
    *instruments: Any,
) -> Lowering[_Kernel]:
    """Lower a function, whose own pass configs go before these. `complete` gets each kernel with its attributes."""
    import tilelang

    name, parameters = str(prim_func.attrs["global_symbol"]), describe_parameters(prim_func)
    own_configs = prim_func.attrs.get("tilelang_pass_configs", {})
    with tilelang.tvm.transform.PassContext(3, config={**pass_configs, **own_configs}, instruments=instruments), target:
        artifact = tilelang.lower(prim_func, target=target)
    names = [parameter.name for parameter in parameters]
    if len(set(names)) < len(names):  # a macro gives its arguments the names of its own parameters
        raise NotImplementedError(f"the parameters of {name} must have different names, got {', '.join(names)}")
    source, origins = _without_directives(artifact.kernel_source, str(Path(tilelang.__file__).parent))
    if not ORIGINS.keys() & set(own_configs):
        artifact.kernel_source = source
    kernels = []
    for function in artifact.device_mod.functions.values():
        entry = str(function.attrs["global_symbol"]), describe_parameters(function)
        kernels.append(complete(Generated(name, source, parameters, *entry), function.attrs))
    return Lowering(kernels, artifact, origins)


def _without_directives(source: str, skipped_folder: str) -> tuple[str, dict[int, tuple[str, int]]]:
    lines: list[str] = []
    origins = {}
    for line in source.splitlines(keepends=True):
        if not (directive := _LINE_DIRECTIVE.match(line)):
            lines.append(line)
        elif not directive[2].startswith((skipped_folder + "/", "<tilelang")):
            origins[len(lines) + 1] = directive[2], int(directive[1])
    return "".join(lines), origins


def read_fields(path: Path) -> dict[str, Any]:
    """Return the fields of a `Generated`, or of a subclass, that was stored as JSON."""
    fields = json.loads(path.read_text())
    lists = "parameters", "entry_parameters"
    return fields | {name: [Parameter(**parameter) for parameter in fields[name]] for name in lists}


def describe_parameters(prim_func: Any) -> list[Parameter]:
    """Return the parameters of a `T.prim_func`, in order."""
    parameters = []
    for variable in prim_func.params:
        buffer = prim_func.buffer_map.get(variable)
        if buffer is None:
            parameters.append(Parameter(variable.name, str(variable.dtype)))
        else:
            shape, strides = ([describe(size) for size in sizes] for sizes in (buffer.shape, buffer.strides))
            parameters.append(Parameter(buffer.data.name, str(buffer.dtype), shape, strides or None))
    return parameters


def describe(expression: Any) -> Expression:
    """Return one of TileLang's scalar expressions as plain data."""
    kind = type(expression).__name__
    if kind in ("int", "IntImm"):
        return int(expression)
    if kind == "FloatImm":
        return expression.value
    if kind in ("Var", "SizeVar"):
        return expression.name
    if kind == "Cast":
        was_float, is_float = ("float" in str(each.dtype) for each in (expression.value, expression))
        value = describe(expression.value)
        return value if was_float == is_float else ["float" if is_float else "int", value]
    if kind in _OPERATIONS:
        return [kind, describe(expression.a), describe(expression.b)]
    if kind == "Not":
        return [kind, describe(expression.a)]
    if kind == "Select":
        operands = expression.condition, expression.true_value, expression.false_value
        return ["tirx.if_then_else", *map(describe, operands)]
    if kind == "Call" and (kind := expression.op.name) in _FUNCTIONS:
        return [kind, *map(describe, expression.args)]
    raise NotImplementedError(f"the simulator does not model {kind} in a size or outside T.Kernel, as in {expression}")


def evaluate(expression: Expression, values: Mapping[str, Any]) -> Any:
    """Return the value of `expression`, given those of its symbols."""
    if isinstance(expression, int | float):
        return expression
    if isinstance(expression, str):
        if expression not in values:
            raise ValueError(f"no argument gives the value of {expression}")
        return values[expression]
    operation, *operands = expression
    return (_OPERATIONS.get(operation) or _FUNCTIONS[operation])(*(evaluate(each, values) for each in operands))


def bind(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> dict[str, Any]:
    """Check `arguments` and return the value of every parameter and symbol by name."""
    if len(arguments) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise TypeError(f"expected {len(parameters)} arguments ({names}), got {len(arguments)}")
    values = {}
    sizes: list[tuple[str, Expression, int]] = []
    for parameter, argument in zip(parameters, arguments, strict=True):
        values[parameter.name] = argument
        if parameter.shape is None:
            _check_scalar(parameter, argument)
        elif argument is not None:
            sizes += _tensor_sizes(parameter, argument)

    # A size of `None` or of an axis with one element binds a symbol only if nothing else does.
    for _, expression, actual in sizes:
        if isinstance(expression, str):
            values.setdefault(expression, actual)
    for _, expression, actual in sizes:
        _solve(expression, actual, values)
    for parameter in parameters:
        for expression in (*(parameter.shape or ()), *(parameter.strides or ())):
            if isinstance(expression, str):
                values.setdefault(expression, 0)

    for what, expression, actual in sizes:
        expected = evaluate(expression, values)
        if actual != expected:
            raise ValueError(f"{what} must be {expected}, got {actual}")
    return values


def allocate(parameter: Parameter, values: Mapping[str, Any]) -> torch.Tensor:
    """Return a contiguous tensor for an output. Its bytes are 0xff, so that unwritten floats are NaN."""
    shape = [evaluate(size, values) for size in parameter.shape or ()]
    if parameter.dtype in PACKED:
        shape[-1] = (shape[-1] + 1) // 2
    tensor = torch.empty(shape, dtype=parameter.torch_dtypes[0], device="cpu")
    tensor.view(-1).view(torch.uint8).fill_(0xFF)
    return tensor


def _check_scalar(parameter: Parameter, argument: Any) -> None:
    if parameter.dtype == "handle" and (argument is None or isinstance(argument, torch.Tensor)):
        return
    is_float = "float" in parameter.dtype
    if not isinstance(argument, (int, float) if is_float else int):
        raise TypeError(f"{parameter.name} must be a scalar of type {parameter.dtype}, got {type(argument).__name__}")
    if "int" in parameter.dtype:
        limits = torch.iinfo(parameter.torch_dtypes[0])
        if not limits.min <= argument <= limits.max:
            raise ValueError(f"{parameter.name} must fit in {parameter.dtype}, got {argument}")


def _tensor_sizes(parameter: Parameter, tensor: Any) -> list[tuple[str, Expression, int]]:
    """Check what needs no symbols, and return a description, the declared and the actual value of each size."""
    name, declared = parameter.name, parameter.shape or []
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor or None, got {type(tensor).__name__}")
    if tensor.dtype not in parameter.torch_dtypes:
        raise TypeError(f"{name} must have dtype {parameter.torch_dtypes[0]}, got {tensor.dtype}")
    if tensor.device.type != "cpu":
        raise ValueError(f"{name} must be on the CPU to be simulated, got {tensor.device}")
    if tensor.dim() != len(declared):
        raise ValueError(f"{name} must have {len(declared)} dimensions, got shape {tuple(tensor.shape)}")
    if parameter.strides is None and not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")

    shape, strides = list(tensor.shape), list(tensor.stride())
    if parameter.dtype in PACKED:
        shape[-1] *= 2
        strides[:-1] = [2 * stride for stride in strides[:-1]]
    sizes = [(f"{name}.shape[{axis}]", size, shape[axis]) for axis, size in enumerate(declared)]
    for axis, stride in enumerate(parameter.strides or ()):
        if tensor.numel() and shape[axis] > 1:
            sizes.append((f"{name}.stride({axis})", stride, strides[axis]))
    return sizes


def _solve(expression: Expression, actual: int, values: dict[str, Any]) -> None:
    """Bind the symbol in a size such as `4 * n + 1`."""
    match expression:
        case str():
            values.setdefault(expression, actual)
        case ["Mul", inner, int(factor)] | ["Mul", int(factor), inner]:
            _solve(inner, actual // factor, values)
        case ["Add", inner, int(term)] | ["Add", int(term), inner]:
            _solve(inner, actual - term, values)
