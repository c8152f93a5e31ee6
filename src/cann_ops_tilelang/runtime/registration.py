"""Registration of a contract as an operator of `torch.ops.cann_ops_tilelang`."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cann_ops_tilelang.backends.cpu.replay import Replayer
from cann_ops_tilelang.backends.extents import are_apart, extent
from cann_ops_tilelang.runtime.call import Call, FakeCall, choose_backend
from cann_ops_tilelang.runtime.derivatives import AutogradKernel, Gradient, hide_from_dynamo
from cann_ops_tilelang.runtime.namespace import NAMESPACE, library
from cann_ops_tilelang.runtime.overlap import refuse_overlap
from cann_ops_tilelang.runtime.parameters import PAIRS, RULES, TENSORS, Rule, common_device, listed, named
from cann_ops_tilelang.runtime.shortcut import MISSED, Shortcut

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Formula = TypeVar("_Formula", bound=Callable[..., Any])


_autograd_kernels: dict[Callable[..., Any], AutogradKernel] = {}


def operator(
    *writes: str, needs_cores: bool = False
) -> Callable[[Callable[Concatenate[Call, _Arguments], _Result]], Callable[_Arguments, _Result]]:
    """Register a contract `_name(call, tensor, ...)`, which writes the arguments named, as the operator `name`.

    The contract checks its arguments, allocates with `call.empty` and runs its `Launchers`, so it is its own fake. Its
    annotations give the schema, to which the back end and its core count are appended. The function returned is for
    the public function to call, with positional arguments. Its results are outside autograd, but for `gradient_of`.

    A call whose first tensor is empty does not consult the core count, unless the operator `needs_cores` for a shape
    or a check.
    """

    def register(contract: Callable[..., _Result]) -> Callable[..., _Result]:
        name = contract.__name__.removeprefix("_")
        signature = inspect.signature(contract)
        types = {key: parameter.annotation for key, parameter in list(signature.parameters.items())[1:]}
        positions = {key: position for position, key in enumerate(types)}
        tensors = {key: position for key, position in positions.items() if types[key] in TENSORS}
        written = {key: tensors[key] for key in writes}
        is_replayable = list[Tensor] not in types.values()

        def run(kind: type[Call], *arguments: Any) -> _Result:
            *own, backend, cores = arguments
            return contract(kind(name, backend, cores, common_device(tensors, arguments)), *own)

        def check_overlap(arguments: Sequence[Any]) -> None:
            every = listed(tensors, arguments)
            # Tensors that lie apart are usual, and far cheaper to tell than those that interleave.
            if not are_apart([each.data_ptr() for each in every], map(extent, every)):
                refuse_overlap(named(written, arguments), named(tensors, arguments))

        pairs = [position for key, position in positions.items() if types[key] in PAIRS]
        replayer = Replayer(partial(run, Call), list(tensors.values()), pairs, check_overlap if written else None)

        @hide_from_dynamo
        def real(*arguments: Any) -> _Result:
            if is_replayable and arguments[-2] == "cpu":
                result = replayer.run(arguments)
            else:
                if written:
                    check_overlap(arguments)
                result = run(Call, *arguments)
            if written:
                torch.autograd.graph.increment_version(listed(written, arguments))
            return result

        # `torch.library.custom_op` would add ten times as much to each call as these steps do.
        library.define(_schema(name, types, writes, signature.return_annotation), tags=torch.Tag.pt2_compliant_tag)
        registered = getattr(getattr(torch.ops, NAMESPACE), name).default
        autograd = AutogradKernel(registered, real, positions, tensors)
        library.impl(name, real, "CompositeExplicitAutograd")
        library.impl(name, autograd.run, "Autograd", with_keyset=True)
        torch.library.register_fake(f"{NAMESPACE}::{name}", partial(run, FakeCall), lib=library)
        rules = {key: RULES[kind] for key, kind in types.items()}
        shortcut = Shortcut(replayer, list(written.values()), autograd, list(rules.values())) if is_replayable else None
        caller = _caller(registered, rules, needs_cores, shortcut)
        _autograd_kernels[caller] = autograd
        return caller

    return register


def gradient_of(forward: Callable[..., Any], *results: str) -> Callable[[_Formula], _Formula]:
    """Register a formula as the gradient of an `@operator` that writes no argument. `results` names what that returns.

    The formula's positional parameters are the gradients of the first results. Any further results are statistics,
    which have no gradient. Its keyword-only parameters name the arguments and results that are saved for it; a result
    that a call did not return is `None`. It returns a gradient or `None` for each tensor argument, in their order.

    It runs on the forward's back end, and is traced by `torch.compile`. Differentiating it again raises.
    """

    def register(formula: _Formula) -> _Formula:
        kernel = _autograd_kernels[forward]
        kernel.gradient = Gradient(kernel, formula, results)
        return formula

    return register


def _caller(
    registered: Any, named_rules: dict[str, Rule], needs_cores: bool, shortcut: Shortcut | None
) -> Callable[..., Any]:
    rules, usual = tuple(named_rules.items()), tuple(rule.usual for rule in named_rules.values())
    direct = registered.op  # which saves an eager call one Python frame

    def call(*arguments: Any) -> Any:
        if not is_dynamo_compiling() and shortcut and (result := shortcut.run(arguments)) is not MISSED:
            return result
        # Each rule that is read costs a compiled function some guards.
        for position, value in enumerate(arguments):
            if type(value) is not usual[position] and not rules[position][1].accepts(value):
                name, rule = rules[position]
                has_no_text = isinstance(value, Tensor) or torch.compiler.is_compiling()  # it may be symbolic
                shown = type(value).__name__ if has_no_text else repr(value)[:60]
                raise TypeError(f"{name} must be {rule.description}, got {shown}")
        first = arguments[0] if type(arguments[0]) is not list else arguments[0][0]
        return (registered if is_dynamo_compiling() else direct)(*arguments, *choose_backend(first, needs_cores))

    return call


def _schema(name: str, types: dict[str, Any], writes: tuple[str, ...], returned: Any) -> str:
    def prototype() -> None: ...

    parameters = [
        inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=PAIRS.get(kind, kind))
        for key, kind in (types | {"backend": str, "cores": int}).items()
    ]
    vars(prototype)["__signature__"] = inspect.Signature(parameters, return_annotation=returned)
    return torch.library.infer_schema(prototype, mutates_args=writes, op_name=name)
