"""Runs the part of a lowered function that lies outside its kernels: launches, loops, branches and allocations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cann_ops_tilelang.backends.simulator import signature, tir

_TENSOR_MAP, _IM2COL_MAP = "__tvm_tensormap_create_tiled", "__tvm_tensormap_create_im2col"
# They tune the device's cache, which changes no result.
_HINTS = ("__tvm_cuda_stream_set_access_policy_window", "__tvm_cuda_stream_reset_access_policy_window")


def body_of(module: Any) -> Any:
    """Return what a lowered function does once it has checked its arguments, or `None` if that is nothing."""
    from tilelang import tvm

    scopes = []

    def visit(node: Any) -> None:
        if getattr(node, "attr_key", None) == "compute_scope":
            scopes.append(node.body)

    for function in module.functions.values():
        tvm.tirx.stmt_functor.post_order_visit(function.body, visit)
    return scopes[0] if scopes else None


class Host:
    """One call. `values` holds its tensors and numbers by name, and `launch` gets a kernel's name and arguments."""

    def __init__(self, values: dict[str, Any], launch: Callable[[str, Sequence[Any]], None]) -> None:
        self.values = values
        self._launch = launch

    def run(self, statement: Any) -> None:
        match type(statement).__name__:
            case "NoneType" | "DeclBuffer":
                pass
            case "SeqStmt":
                for each in statement.seq:
                    self.run(each)
            case "AttrStmt":
                self.run(statement.body)
            case "IfThenElse":
                self.run(statement.then_case if self._value(statement.condition) else statement.else_case)
            case "For":
                first = self._value(statement.min)
                step = 1 if statement.step is None else self._value(statement.step)
                for index in range(first, first + self._value(statement.extent), step):
                    self.values[statement.loop_var.name] = index
                    self.run(statement.body)
            case "Bind":
                if tir.operation(statement.value) != "tirx.tvm_stack_alloca":  # the room for a tensor map
                    self.values[statement.var.name] = self._value(statement.value)
            case "AllocBuffer":
                buffer = statement.buffer
                scratch = signature.Parameter(buffer.name, str(buffer.dtype), [*map(signature.describe, buffer.shape)])
                self.values[buffer.data.name] = signature.allocate(scratch, self.values)
            case "AssertStmt":
                if not self._value(statement.condition):
                    raise RuntimeError("".join(part.value for part in statement.message_parts))
            case "Evaluate":
                self._evaluate(statement.value)
            case kind:
                raise NotImplementedError(f"the simulator does not model a {kind} outside T.Kernel")

    def _evaluate(self, call: Any) -> None:
        operation = tir.operation(call)
        if operation in ("", "tirx.ret"):
            return
        if operation != "tirx.tvm_call_packed":
            raise NotImplementedError(f"the simulator does not model {operation} outside T.Kernel")
        name, *arguments = call.args
        if name.value == _TENSOR_MAP:
            # The model reads the arguments of cuTensorMapEncodeTiled as they stand.
            fields = (self._value(argument) for argument in arguments[1:])
            numbers = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in fields]
            self.values[arguments[0].name] = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        elif name.value == _IM2COL_MAP:
            raise NotImplementedError("the simulator does not model TMA's im2col mode")
        elif name.value not in _HINTS:
            self._launch(name.value, [self._value(argument) for argument in arguments])

    def _value(self, expression: Any) -> Any:
        if tir.operation(expression) == "tirx.handle_add_byte_offset":
            base, offset = map(self._value, expression.args)
            return (base.data_ptr() if isinstance(base, torch.Tensor) else base) + offset
        return signature.evaluate(signature.describe(expression), self.values)
