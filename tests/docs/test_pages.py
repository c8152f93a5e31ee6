"""What the pages state is current."""

import ast
import dataclasses
import importlib.util
import inspect
import itertools
import os
import re
import runpy
from operator import attrgetter
from pathlib import Path

import pytest

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation import cases

from .pages import PAGES, ROOT, table, tokens


def script(name):
    for tool in ("griffe", "ruff"):
        pytest.importorskip(tool)
    return runpy.run_path(str(ROOT / "scripts" / name))


@pytest.mark.parametrize(("name", "function"), [("generate_docs.py", "pages"), ("generate_exports.py", "files")])
def test_the_generated_parts_are_current(name, function):
    stale = [str(path) for path, text in script(name)[function]().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, f"run scripts/{name}"


def test_the_table_claims_no_kernel_that_is_not_declared(monkeypatch):
    name = "engram_hash"
    monkeypatch.setitem(cases.OPERATORS, name, dataclasses.replace(cases.OPERATORS[name], backends=["cpu", "cuda"]))
    (row,) = (
        line for line in script("generate_docs.py")["family_table"]().splitlines() if line.startswith("| [Engram]")
    )
    others = sum(operator.family == "engram" for operator in cases.operators()) - 1
    assert f"| ran on hardware | {others} of them, simulator only |" in row


def anchors(page):
    headings = (text.content for start, text in itertools.pairwise(tokens(page)) if start.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def is_broken(link):
        file, _, anchor = link.partition("#")
        target = os.path.normpath(Path(page).parent / file) if file else page
        return not (ROOT / target).exists() or (anchor and anchor not in anchors(target))

    inline = (child.attrs for token in tokens(page) for child in token.children or ())
    links = (attributes.get("href") or attributes.get("src") for attributes in inline)
    assert [link for link in links if link and "://" not in link and is_broken(link)] == []


def exports_of_tile_kernels(folder):
    """Yield each function of a package with its parameters, from the source, since an import takes long."""
    imports = (
        node for node in ast.parse((folder / "__init__.py").read_bytes()).body if isinstance(node, ast.ImportFrom)
    )
    for statement in imports:
        for node in ast.parse((folder / f"{statement.module}.py").read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.name in [alias.name for alias in statement.names]:
                yield node.name, [argument.arg for argument in node.args.args]


@pytest.mark.sweep
def test_the_guide_has_every_difference_from_tile_kernels():
    if (spec := importlib.util.find_spec("tile_kernels")) is None:
        pytest.skip("needs TileKernels, which the task `sweep` installs")
    page = "docs/migrating.md"
    rows = {name: rest for (name,), *rest in table(page, "TileKernels", "Here", "Only there", "Only here")}
    for _, names in table(page, "Package", "Unchanged"):
        rows |= {name: ([re.sub("_bwd$", "_backward", re.sub("_fwd$", "_forward", name))], [], []) for name in names}
    missing = {packages[0]: set(names) for packages, names, _ in table(page, "Package", "Missing", "Use")}
    for package in ("engram", "mhc", "moe", "quant", "rand", "transform"):
        theirs = dict(exports_of_tile_kernels(Path(spec.origin).parent / package))
        assert missing.get(package, set()) <= theirs.keys()
        for name in theirs.keys() - missing.get(package, set()):
            (here,), only_there, only_here = rows.pop(name)
            ours = inspect.signature(attrgetter(here if "." in here else f"{package}.{here}")(ops)).parameters
            given = theirs[name] or theirs[here]  # an alias passes on whatever it gets
            keywords = [each for each in ours if ours[each].kind is inspect.Parameter.KEYWORD_ONLY]
            assert [each for each in given if each not in ours] == only_there, name
            assert [each for each in ours if each not in given] == only_here, name
            assert only_there or [each for each in given if each not in keywords] + keywords == list(ours), name
    assert not rows
