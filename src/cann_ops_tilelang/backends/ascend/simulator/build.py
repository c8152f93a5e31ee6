"""Builds the model once, and each kernel as a small library that calls into it."""

import ctypes
import functools
import importlib.util
from pathlib import Path

from cann_ops_tilelang.backends import cache, compiler, simulator
from cann_ops_tilelang.backends.definition import source_digest, tilelang_version

_INCLUDE = Path(__file__).parent / "include"
_MODEL = Path(__file__).parent / "model"
_SHARED = Path(simulator.__file__).parent
_LIBRARY = "library.so"

_FLAGS = ("-std=c++20", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-fno-exceptions")
_MODEL_FLAGS = (*_FLAGS, "-O3", "-fno-math-errno", "-fno-trapping-math", "-fno-semantic-interposition")
# A kernel spends its time in the model, so optimising it would only lengthen the build.
_KERNEL_FLAGS = (*_FLAGS, "-O0", "-w", "-fvisibility=hidden")


@functools.cache
def load_model() -> ctypes.CDLL:
    """Return the model, whose symbols the kernels loaded after it can see."""
    # One translation unit parses the standard headers once.
    source = "".join(f'#include "{file.name}"\n' for file in sorted(_MODEL.glob("*.cc")))
    key = {"model": source_digest(_MODEL, "*"), "shared": source_digest(_SHARED, "*.h")}
    return ctypes.CDLL(_build("ascend-model", key, source, _MODEL_FLAGS, [_MODEL, _SHARED]), ctypes.RTLD_GLOBAL)


def load_kernel(name: str, source: str) -> ctypes.CDLL:
    """Return the library built from instrumented source. It uses TileLang's own Ascend templates."""
    load_model()
    spec = importlib.util.find_spec("tilelang")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("the simulator needs the headers of the package tilelang")
    templates = Path(spec.origin).parent / "src"
    key = {"tilelang": tilelang_version()}
    return ctypes.CDLL(_build(f"ascend-sim-{name}", key, source, _KERNEL_FLAGS, [templates]))


def _build(name: str, key: dict[str, str], source: str, flags: tuple[str, ...], folders: list[Path]) -> str:
    cxx = compiler.find()

    def build(folder: Path) -> None:
        file = folder / "source.cc"
        file.write_text(source)
        cxx.build_library([file], folder / _LIBRARY, [*flags, *(f"-I{path}" for path in (_INCLUDE, *folders))])

    inputs = {"source": source, "compiler": cxx, "flags": flags, "headers": source_digest(_INCLUDE, "**/*")}
    return str(cache.fetch(name, {**key, **inputs}, build) / _LIBRARY)
