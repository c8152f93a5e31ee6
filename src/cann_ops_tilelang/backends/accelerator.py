"""What the kernels of Ascend and CUDA share: TileLang's JIT on the device, and the simulator on the CPU."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import cache, dry_run, locks, toolchain
from cann_ops_tilelang.backends.definition import Definition
from cann_ops_tilelang.backends.simulator import jit
from cann_ops_tilelang.backends.simulator.driver import Program

_Parameters = ParamSpec("_Parameters")
_Kernel = TypeVar("_Kernel", bound="Kernel")


class Kernel(ABC):
    """One of the library's kernels. It is lowered and built at its first call."""

    device_type: ClassVar[str]

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._program: Program[Any] | None = None

    def __call__(self, *arguments: Any, indirect: Sequence[Tensor] = ()) -> None:
        """Run the kernel on the device of its tensors.

        Args:
            arguments: Tensors (outputs too), `None` for unused tensors, and scalars, in the order of the parameters.
            indirect: The tensors that the kernel reaches through their addresses. The simulator treats every other
                address as out of bounds.
        """
        if dry_run.state.wanted is not None:
            dry_run.state.wanted.append(self.definition)
            return
        for argument in arguments:
            if isinstance(argument, Tensor):
                self._run(argument.device, arguments, indirect)
                return
        raise TypeError(f"{self.definition.function} needs at least one tensor argument")

    def prepare(self, device: torch.device) -> None:
        """Build or load all that a call on `device` needs."""
        if device.type == self.device_type:
            self._on_device(device)
        else:
            self._simulated()

    def _run(self, device: torch.device, arguments: Sequence[Any], indirect: Sequence[Tensor]) -> None:
        if device.type == self.device_type:
            self._launch(device, arguments)
        else:
            self._simulated().run(arguments, indirect)

    def _simulated(self) -> Program[Any]:
        if self._program is None:
            self._program = self._new_program()
        return self._program

    def _compile_once(self, key: Hashable, compile_kernel: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        toolchain.load()
        with locks.tilelang:
            if key not in self._compiled:
                self._compiled[key] = compile_kernel()
            return self._compiled[key]

    def _jit(self, prim_func: Any, target: Any, **options: Any) -> Callable[..., Any]:
        """Do what `tilelang.compile` does, but only from TileLang's cache where nothing may be built."""
        import tilelang

        is_capturing = self._is_capturing()
        if config.is_compilation_allowed() and not is_capturing:
            with jit.bypassed():
                return tilelang.compile(prim_func, target=target, **options)
        found = _cached_by_tilelang(prim_func, target, **options)
        if found is None and is_capturing:
            raise RuntimeError(
                f"the kernel {self.definition} cannot be built while a graph is being captured; "
                "make the same call once before the capture, or run `ops-tilelang warmup`"
            )
        if found is None:
            place = f"TileLang's cache {tilelang.env.TILELANG_CACHE_DIR}"
            raise cache.CompilationRefused.of(f"{self.definition} for {self.device_type}", place)
        return found

    def _is_capturing(self) -> bool:
        device = getattr(torch, self.device_type, None)  # a kernel can be compiled on a machine without one
        return device is not None and device.is_available() and device.is_current_stream_capturing()

    @abstractmethod
    def _new_program(self) -> Program[Any]:
        """Build the kernel for the simulator."""

    @abstractmethod
    def _on_device(self, device: torch.device) -> Callable[..., Any]:
        """Return the kernel as the JIT compiled it for `device`."""

    @abstractmethod
    def _launch(self, device: torch.device, arguments: Sequence[Any]) -> None:
        """Queue a run on the device's current stream."""

    @classmethod
    def of(cls: type[_Kernel], factory: Callable[_Parameters, Any]) -> Callable[_Parameters, _Kernel]:
        """Decorate a function that returns a `T.prim_func`, so that it returns that as a kernel."""

        @functools.lru_cache(maxsize=None, typed=True)
        @functools.wraps(factory)
        def load(*arguments: Any, **keywords: Any) -> _Kernel:
            return cls(Definition.of(factory, *arguments, **keywords))

        return cast(Callable[_Parameters, _Kernel], load)


def _cached_by_tilelang(
    prim_func: Any, target: Any, execution_backend: str | None = None, pass_configs: dict[str, Any] | None = None
) -> Callable[..., Any] | None:
    """Take the steps of `tilelang.compile` up to its look-up, for which it has no public function."""
    import tilelang
    from tilelang.cache import _resolve_cache_dispatch
    from tilelang.jit import _merge_func_compile_args
    from tilelang.transform.pass_config import normalize_pass_configs

    if not tilelang.env.is_cache_enabled():
        return None
    out_idx, pass_configs, flags = _merge_func_compile_args(prim_func, None, pass_configs, None)
    kernels, context, _ = _resolve_cache_dispatch(target, None, execution_backend, False)
    options = {"out_idx": out_idx, "pass_configs": normalize_pass_configs(pass_configs), "compile_flags": flags}
    return kernels.lookup(func=prim_func, backend_context=context, **options)[1]
