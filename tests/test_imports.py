"""Imports run one way, as docs/architecture.md says."""

import ast
import functools
import importlib.util
import inspect
import sys
from pathlib import Path

import pytest

import cann_ops_tilelang
from cann_ops_tilelang.backends import sources
from cann_ops_tilelang.evaluation import cases

PACKAGE = Path(cann_ops_tilelang.__file__).parent
LAYERS = [
    {"__init__", "__main__"},
    {"cli", "testing"},
    {"integrations"},
    {"checkpoint", "evaluation", "nn", "transform"},
    cases.families(),
    {"codec"},
    {"runtime"},
    {"backends"},
    {"config"},
]
DEPTHS = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
BACKENDS = {"cpu", "ascend", "cuda"}


def imports_in(source, module):
    """Yield the line and the name of each import from the package, also of those in functions. Names are tuples."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name(
                "." * node.level + (node.module or ""), ".".join((PACKAGE.name, *module[:-1]))
            )
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, *parts in (name.split(".") for name in names):
            if package == PACKAGE.name:
                yield node.lineno, tuple(parts or ["__init__"])


def is_of_cases(module):
    return module[0] in cases.families() and module[1:2] in [("cases",), ("case_arguments",), ("case_variants",)]


def points_up_or_across(module, imported):
    """A name that is in no layer comes from the package's own `__init__`, which is above all."""
    if is_of_cases(module):  # they are the tools', and use their types
        return imported[0] not in (module[0], "evaluation") and DEPTHS.get(imported[0], 0) <= DEPTHS[module[0]]
    if is_of_cases(imported):
        return module[0] != "evaluation"
    return imported[0] != module[0] and DEPTHS.get(imported[0], 0) <= DEPTHS[module[0]]


def mixes_backends(module, imported):
    own, other = BACKENDS.intersection(module), BACKENDS.intersection(imported)
    return bool(own and other - own)


def contract_knows_hardware(module, imported):
    """A contract names its family's launchers, and nothing of a back end itself."""
    is_contract = module[0] in cases.families() and BACKENDS.isdisjoint(module) and not is_of_cases(module)
    return is_contract and imported[0] != module[0] and not BACKENDS.isdisjoint(imported)


def takes_everything(module, imported):
    return imported[-1] == "*"


@functools.cache
def all_imports():
    modules = {path: path.relative_to(PACKAGE).with_suffix("").parts for path in PACKAGE.rglob("*.py")}
    return [
        (f"{path.relative_to(PACKAGE)}:{line} imports {'.'.join(imported)}", module, imported)
        for path, module in modules.items()
        for line, imported in imports_in(path.read_bytes(), module)
    ]


@pytest.mark.parametrize("is_wrong", [points_up_or_across, mixes_backends, contract_knows_hardware, takes_everything])
def test_no_import(is_wrong):
    assert len(all_imports()) > 500
    assert [place for place, module, imported in all_imports() if is_wrong(module, imported)] == []


@pytest.mark.parametrize(
    ("module", "source", "is_wrong"),
    [
        ("backends.cache", "def f(): from cann_ops_tilelang.runtime import check", points_up_or_across),
        ("nn.engram", "from cann_ops_tilelang import evaluation", points_up_or_across),
        ("cli.info", "from cann_ops_tilelang import simulate", points_up_or_across),
        ("cli.info", "import cann_ops_tilelang as ops", points_up_or_across),
        ("mhc.post", "from ..quant import layout", points_up_or_across),
        ("mhc.post", "from cann_ops_tilelang.backends import cpu", contract_knows_hardware),
        ("mhc.post", "from cann_ops_tilelang.mhc import cases", points_up_or_across),
        ("mhc.cases", "from cann_ops_tilelang.quant import reference", points_up_or_across),
        ("nn.engram", "from cann_ops_tilelang.engram import *", takes_everything),
        ("mhc.cuda.head", "import cann_ops_tilelang.mhc.cpu.head", mixes_backends),
    ],
)
def test_each_way_to_write_a_wrong_import_is_seen(module, source, is_wrong):
    parts = tuple(module.split("."))
    ((_, imported),) = imports_in(source, parts)
    assert is_wrong(parts, imported)


def test_no_kernel_depends_on_a_contract():
    """So an edit to a contract builds nothing again."""
    contracts = {Path(inspect.getfile(operator.function)) for operator in cases.operators()}
    kernels = [name for name in list(sys.modules) if BACKENDS.intersection(name.split(".")[2:3])]
    kernels = [name for name in kernels if name.startswith(f"{PACKAGE.name}.")]
    assert len(kernels) > 50
    assert {name for name in kernels if contracts & sources.files_of(name)} == set()


def test_the_package_has_all_its_names_and_leaves_tilelang_alone(python):
    code = (
        "import sys, cann_ops_tilelang as ops; ops.nn.reference.mhc_pre; print({'tilelang', 'tvm'} & set(sys.modules))"
    )
    assert python("-c", code).stdout == "set()\n"
