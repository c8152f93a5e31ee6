"""Writes the names that the package and each family export, from the case list.

Run it as `.venv/bin/python scripts/generate_exports.py`. A test fails while they are stale.
"""

import subprocess
import sys
from pathlib import Path

import cann_ops_tilelang
from cann_ops_tilelang.evaluation import cases

PACKAGE = Path(cann_ops_tilelang.__file__).parent
MARK = "# The rest is written by scripts/generate_exports.py.\n"

MODULES = "checkpoint", "config", "nn", "transform"
HELPERS = {
    "release_memory": "backends.cpu.memory",
    "simulate": "backends.simulation",
    "simulate_kernel": "runtime.user_kernels",
    "QuantTensor": "quant.types",
    "nvfp4_importance": "quant.common",
    "nvfp4_tensor_scale": "quant.common",
    "unpack_from_e2m1fn_x2": "quant.common",
}
"""The public names that are no operators, each with its module. One in a family is exported by that too."""


def files() -> dict[Path, str]:
    """Return the text that each `__init__.py` with generated exports should have."""
    modules = {name: f"{PACKAGE.name}.{module}" for name, module in HELPERS.items()}
    modules |= {operator.name: operator.function.__module__ for operator in cases.operators()}
    texts, sources = {}, dict(modules)
    for family in sorted(cases.families()):
        package = f"{PACKAGE.name}.{family}"
        own = {name: module for name, module in modules.items() if module.startswith(f"{package}.")}
        texts[PACKAGE / family / "__init__.py"] = _exports(own)
        sources |= dict.fromkeys(own, package)
    packages = dict.fromkeys((*MODULES, *cases.families()), PACKAGE.name)
    texts[PACKAGE / "__init__.py"] = _exports(sources | packages)
    return {path: _tidied(path, _head(path) + text) for path, text in texts.items()}


def _exports(modules: dict[str, str]) -> str:
    imports = "".join(f"from {module} import {name}\n" for name, module in modules.items())
    return f"{imports}\n__all__ = {sorted(modules)}\n"


def _head(path: Path) -> str:
    return path.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n"


def _tidied(path: Path, text: str) -> str:
    for command in (["check", "--fix-only", "--select", "I,RUF022"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--quiet", "--stdin-filename", str(path)]
        text = subprocess.check_output(ruff, input=text, encoding="utf-8")
    return text


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
