"""Sends `tilelang.jit` and `tilelang.compile` to a simulator, for the threads that are in a `simulate` block.

TileLang has no hook for this, so a few of its names are replaced while any block is open. Each replacement calls the
original for every other thread.
"""

import dataclasses
import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from cann_ops_tilelang import config
from cann_ops_tilelang.backends import locks

_open_blocks = 0
_undo = ExitStack()
_twins: dict[tuple[int, str], Any] = {}


@contextmanager
def redirected() -> Iterator[None]:
    """Keep the replacements in place during this block. It does not import TileLang."""
    global _open_blocks
    with locks.tilelang:
        if not _open_blocks:
            if hasattr(sys.modules.get("tilelang"), "webgpu"):  # the last of its imports
                _replace_names()
            else:
                sys.meta_path.insert(0, _AfterImport)
                _undo.callback(sys.meta_path.remove, _AfterImport)
        _open_blocks += 1
    try:
        yield
    finally:
        with locks.tilelang:
            _open_blocks -= 1
            if not _open_blocks:
                _undo.close()


@contextmanager
def bypassed() -> Iterator[None]:
    """Let this thread compile for a real device."""
    simulated, config.thread_state.simulated = config.thread_state.simulated, None
    try:
        yield
    finally:
        config.thread_state.simulated = simulated


class _AfterImport(SourceFileLoader):
    """Finds and loads TileLang if it is first imported inside a block."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "tilelang" or not (spec := PathFinder.find_spec(name, path)):
            return None
        spec.loader = cls(name, str(spec.origin))
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        with locks.tilelang:
            if _open_blocks:
                _replace_names()


def _replace_names() -> None:
    def replace(owner: Any, name: str, value: Any) -> None:
        _undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def redirect(owner: Any, name: str, simulated: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def choose(*arguments: Any, **keywords: Any) -> Any:
            if backend := config.thread_state.simulated:
                return simulated(backend, original, *arguments, **keywords)
            return original(*arguments, **keywords)

        replace(owner, name, choose)

    jit = sys.modules["tilelang.jit"]
    redirect(jit, "cached", _compile)
    redirect(jit.JITImpl, "__call__", _on_twin)
    redirect(jit.JITImpl, "compile", _on_twin)
    tuner = sys.modules["tilelang.autotuner.tuner"]
    redirect(tuner.AutoTuneImpl, "__call__", _untuned)
    redirect(tuner.AutoTuner, "run", _first_result)
    redirect(sys.modules["tilelang.backend.target"], "auto_detect_target", lambda backend, _: _target(backend))
    redirect(sys.modules["tilelang.cuda.target"], "_detect_torch_cuda_arch", _architecture)
    redirect(sys.modules["tilelang.language.eager.builder"].Builder, "set_fileline", _unless_tilelangs)
    # Without a device or a toolkit, TileLang would drop `T.device_assert`.
    replace(importlib.import_module("tilelang.cuda.debug"), "_IS_CUDA_AVAILABLE", True)
    replace(importlib.import_module("tilelang.ascend.debug"), "_IS_ASCEND_AVAILABLE", True)


def _launcher(backend: str) -> Any:
    return importlib.import_module(f"cann_ops_tilelang.backends.{backend}.launch")


def _target(backend: str) -> Any:
    return _launcher(backend).simulated_target()


def _architecture(backend: str, original: Callable[[], str | None]) -> str | None:
    return str(_target(backend).attrs["arch"]) if backend == "cuda" else original()


def _unless_tilelangs(backend: str, set_line: Callable[..., None], builder: Any, file: str, *place: Any) -> None:
    """Let what TileLang's own macros write, such as `T.gemm`, keep the user's line, so that a fault can show it."""
    if not file.startswith(sys.modules["tilelang"].__path__[0] + "/"):
        set_line(builder, file, *place)


def _on_twin(backend: str, method: Callable[..., Any], function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call a copy of a function under `tilelang.jit`, so that its own caches hold only the device's kernels."""
    key = id(function), backend
    if key not in _twins and not hasattr(function, "is_simulated"):
        twin = dataclasses.replace(function, func=dataclasses.replace(function.func))
        twin.is_simulated = True
        _twins[key] = twin
        weakref.finalize(function, _twins.pop, key, None)
    return method(_twins.get(key, function), *arguments, **keywords)


def _untuned(backend: str, original: Callable[..., Any], tuned: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """A simulator has no times to compare, so take the first configuration, unless the call names its own."""
    function, wants_kernel = tuned.jit_impl, keywords.pop("__return_kernel", False)
    first = dict((tuned.configs(*arguments, **keywords) if callable(tuned.configs) else tuned.configs)[0])
    pass_configs = first.pop("pass_configs", None)
    given = {*function.signature.bind_partial(*arguments).arguments, *keywords}  # a keyword may also name a size
    if given.isdisjoint(first):
        keywords |= first
        if pass_configs:
            function = dataclasses.replace(function, pass_configs={**(function.pass_configs or {}), **pass_configs})
    return (function.compile if wants_kernel else function)(*arguments, **keywords)


def _first_result(backend: str, original: Callable[..., Any], tuner: Any, /, *_: Any, **__: Any) -> Any:
    """The same for an `AutoTuner` that is used directly. Its result has no latency."""
    module = sys.modules["tilelang.autotuner.tuner"]
    first = dict(tuner.configs[0])
    pass_configs = first.pop("pass_configs", None)
    kernel = tuner._default_compile(**first, **{module._PASS_CONFIGS_KEY: pass_configs})
    return module.AutotuneResult(config=first, libcode=kernel.get_kernel_source(), func=kernel.prim_func, kernel=kernel)


def _compile(backend: str, original: Callable[..., Any], func: Any, out_idx: Any, **options: Any) -> Any:
    import tilelang
    from tilelang.backend.target import determine_target

    target = determine_target(options["target"] or tilelang.env.get_default_target(), return_object=True)
    if target.kind.name in ("c", "llvm"):
        return original(func, out_idx, **options)
    if target.kind.name != backend:
        raise ValueError(f'a kernel for the target {target.kind.name} cannot run inside simulate("{backend}")')
    pass_configs = tilelang.transform.pass_config.normalize_pass_configs(options["pass_configs"])
    function = _launcher(backend).simulated_function(
        func.with_attr("tilelang_pass_configs", pass_configs), out_idx, target
    )
    settings = {"pass_configs": pass_configs, "compile_flags": options["compile_flags"]}
    kernel = tilelang.JITKernel(func, out_idx, target=function.lowering.artifact.target, from_database=True, **settings)
    kernel.artifact, kernel.adapter, kernel.torch_function = function.lowering.artifact, _Adapter(function), function
    return kernel


class _Adapter:
    """What a `JITKernel` and its profiler ask of the object that launches."""

    def __init__(self, function: Any) -> None:
        self.func, self.result_idx, self.params = function, function.out_idx, function.lowering.artifact.params

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.func(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the simulator takes the place of TileLang's launcher, and has no {name}")

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self.func.lowering.artifact.kernel_source

    def get_host_source(self) -> str:
        return self.func.lowering.artifact.host_mod.script()
