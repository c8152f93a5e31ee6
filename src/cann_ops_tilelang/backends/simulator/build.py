"""Builds a simulator's model once, and each kernel as a small library that calls into it."""

import ctypes
import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from cann_ops_tilelang.backends import cache, compiler
from cann_ops_tilelang.backends.definition import tilelang_version
from cann_ops_tilelang.backends.sources import folder_digest

_SHARED = Path(__file__).parent
_LIBRARY = "library.so"

_FLAGS = ("-std=c++20", "-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-fno-exceptions", "-U_FORTIFY_SOURCE")
_MODEL_FLAGS = (*_FLAGS, "-O3", "-fno-math-errno", "-fno-trapping-math", "-fno-semantic-interposition")
# A kernel spends its time in the model, so optimising it would only lengthen the build.
_KERNEL_FLAGS = (*_FLAGS, "-O0", "-w", "-fvisibility=hidden")


@dataclass(frozen=True)
class Model:
    """A simulated device. Its folder has the headers that kernels see in `include`, and their code in `model`."""

    backend: str
    folder: Path

    @functools.cache  # noqa: B019 - there is one model for each back end
    def library(self) -> ctypes.CDLL:
        """Load the model. The kernels that are loaded after it can see its symbols."""
        sources = self.folder / "model"
        # One translation unit parses the standard headers once.
        source = "".join(f'#include "{file.name}"\n' for file in sorted(sources.glob("*.cc")))
        with self._fetch("model", folder_digest(sources, "*"), source, _MODEL_FLAGS, [sources]) as entry:
            return compiler.load_library(entry / _LIBRARY, ctypes.RTLD_GLOBAL)

    def load_kernel(self, name: str, source: str, templates: Sequence[Path] = ()) -> ctypes.CDLL:
        """Return the library built from instrumented source, which may use these folders of TileLang's headers."""
        self.library()
        with self._fetch(f"sim-{name}", tilelang_version(), source, _KERNEL_FLAGS, templates) as entry:
            return compiler.load_library(entry / _LIBRARY)

    def _fetch(
        self, name: str, version: str, source: str, flags: Sequence[str], folders: Sequence[Path]
    ) -> AbstractContextManager[Path]:
        cxx, include = compiler.find(), self.folder / "include"

        def build(folder: Path) -> None:
            file = folder / "source.cc"
            file.write_text(source, encoding="utf-8")
            searched = (f"-I{path}" for path in (include, _SHARED, *folders))
            cxx.build_library([file], folder / _LIBRARY, [*flags, *searched])

        headers = folder_digest(include, "**/*"), folder_digest(_SHARED, "*.h")
        key = {"source": source, "compiler": cxx, "flags": flags, "headers": headers, "version of folders": version}
        return cache.fetch(f"{self.backend}-{name}", key, build)
