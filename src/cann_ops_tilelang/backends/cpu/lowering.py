"""From a TileLang kernel to a C++ file and the description of its arguments. Only a cache miss imports this."""

import itertools
import re
from typing import Any

import tilelang
from tvm import tirx

from cann_ops_tilelang.backends.cpu import dialect
from cann_ops_tilelang.backends.cpu.signature import Signature
from cann_ops_tilelang.backends.definition import Definition

_PASSES = {
    # The solver spends up to seconds on a kernel, and at best removes a comparison.
    "arith.z3_rlimit": 1,
    "tirx.disable_vectorize": True,
    "tl.if_stmt_binding_inline_replayable_binds": False,
    "tl.disable_loop_unswitching": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_buffer_init_check": True,  # it cannot see what the dialect's stores write
    # The compiler leaves some of these loops, and their arrays then live on the stack in all the others too.
    "tl.UnrollLoop": {"explicit_unroll": True},
}

# These find nothing to do in the dialect's kernels, and would take most of the lowering's time to find that.
_IDLE_PASSES = (
    "tl.LegalizeNegativeIndex",  # no kernel counts an index from the end
    "tl.AddWrapperForSingleBufStore",  # nor has it fragments, reducers or loops for TileLang to vectorize
    "tl.LayoutInference",
    "tl.ReducerPlanAndMaterialize",
    "tl.DecoupleTypeCast",
    "tl.LegalizeVectorizedLoop",
    "tirx.RemoveNoOp",  # the C++ compiler does both
    "s_tir.HoistIfThenElse",
)

_C_LINKAGE = '#ifdef __cplusplus\nextern "C"\n#endif\n'
# The generator declares every helper again with C linkage, which overloads and templates cannot have.
_DECLARATION = re.compile(_C_LINKAGE + r".*\);\n")

_ARRAY = re.compile(r"^ +(?P<type>\w[\w ]*) (?P<name>\w+)\[(?P<length>\d+)\];$", re.MULTILINE)
_VECTOR_TYPES = "float2", "int32_t2", "int16_t2", "int8_t2"
_WIDE_TYPES = "double", "int64_t", "uint64_t"
_STACK_BYTES = 16 << 10  # a thread's whole stack may be as small as 64 KiB
# Without the `asm`, the compiler looks the address up again inside loops, by a call that spills every vector.
_THREAD_LOCAL = r"""  alignas(64) static thread_local \g<type> \g<name>_storage[\g<length>];
  \g<type>* \g<name> = \g<name>_storage;
  asm volatile("" : "+r"(\g<name>));"""

_ENTRY = """
__attribute__((flatten)) static void run(const tl::Argument* arguments, int64_t task) {{
  {kernel}({arguments});
}}

extern "C" __attribute__((visibility("default"))) void launch(const tl::Request* request) {{
  tl::launch<run>(request);
}}
"""


@tilelang.tvm.instrument.pass_instrument
class _WithoutIdlePasses:
    """Leaves out `_IDLE_PASSES`, and the runs of the simplifier that its last one makes up for."""

    def __init__(self) -> None:
        self._simplifications = itertools.count(1)

    def should_run(self, module: Any, info: Any) -> bool:
        if info.name == "tl.Simplify":
            return next(self._simplifications) not in (2, 3, 4)
        return info.name not in _IDLE_PASSES


def lower(definition: Definition, lanes: int) -> tuple[str, Signature]:
    """Return the source of a kernel, whose first parameter is the index of its task, and how to call it."""
    with dialect.tracing(lanes):
        function = definition.trace()
    context = tilelang.tvm.transform.PassContext(config=_PASSES, instruments=[_WithoutIdlePasses()])
    with context, tilelang.tvm.target.Target("c"):
        lowered = tilelang.lower(function, target="c", target_host="c")
    (kernel,) = lowered.device_mod.functions.values()

    # The generated function sorts its parameters by name, and drops those that it does not use.
    used = [parameter.name for parameter in kernel.params]
    signature, names = _describe(function, used)
    if len(set(names)) < len(names):  # TileLang renames a parameter that a kernel binds to another Python name
        raise ValueError(f"the parameters of {definition.function} need distinct names, got {names}")
    task = function.params[0].name
    arguments = ", ".join("task" if name == task else f"arguments[{names.index(name)}]" for name in used)
    entry = _ENTRY.format(kernel=kernel.attrs["global_symbol"], arguments=arguments)
    # A kernel that other files could call would be compiled twice: by itself, and inside `run`.
    source = _DECLARATION.sub("", lowered.kernel_source).replace(_C_LINKAGE, "static ")
    return _spare_stack(source, lanes) + entry, signature


def _spare_stack(source: str, lanes: int) -> str:
    """Leave the smallest local arrays on the stack, and make the others thread-local, which puts them on the heap."""

    def most_bytes(array: re.Match[str]) -> int:
        return int(array["length"]) * (
            4 * lanes if array["type"] in _VECTOR_TYPES else 8 if array["type"] in _WIDE_TYPES else 4
        )

    arrays = sorted(_ARRAY.finditer(source), key=most_bytes)
    totals = itertools.accumulate(map(most_bytes, arrays))
    moved = {array.start() for array, total in zip(arrays, totals, strict=True) if total > _STACK_BYTES}
    return _ARRAY.sub(lambda array: array.expand(_THREAD_LOCAL) if array.start() in moved else array[0], source)


def _describe(function: Any, used: list[str]) -> tuple[Signature, list[str]]:
    """Return the signature, and the name of each value in the order that it packs them."""
    names, kinds = [], []
    sizes: dict[str, tuple[int, int]] = {}
    strides: dict[str, tuple[int, int]] = {}
    for position, parameter in enumerate(function.params[1:]):
        tensor = function.buffer_map.get(parameter)
        if tensor is None:
            names.append(parameter.name)
            kinds.append("real" if parameter.dtype == "float32" else "integer")
            continue
        own_sizes = {size.name: axis for axis, size in enumerate(tensor.shape) if isinstance(size, tirx.Var)}
        own_strides = {
            stride.name: axis
            for axis, stride in enumerate(tensor.strides)
            if isinstance(stride, tirx.Var) and stride.name not in own_sizes
        }
        names.append(tensor.data.name)
        kinds.append("strided" if own_strides else "dense")
        for found, own in ((sizes, own_sizes), (strides, own_strides)):
            found |= {name: (position, axis) for name, axis in own.items() if name in used and name not in found}
    return Signature(kinds, list(sizes.values()), list(strides.values())), [*names, *sizes, *strides]
