"""Which layers' weights a model reads without calling the layer, as in `F.linear(x, self.dt_proj.weight)`.

The source is read and not run. That covers every branch, also those of decoding and of a GPU's fused kernels.
"""

import ast
import functools
import inspect
import re
import sys
from collections.abc import Iterator

from torch import nn

_NOT_IN_A_STEP = re.compile(r"__init__|_?(init|reset|tie|resize)_")
_HARMLESS = ("device", "shape", "size", "ndim", "is_cuda", "requires_grad")
_ANY_PATH, _INDEX = r"(?:.*\.)?", r"[^.]+"

_Uses = dict[str, bool]
"""Patterns of paths below a module, and whether more than the weight's dtype is read."""


def find_uses(model: nn.Module) -> dict[str, bool]:
    """Return the modules whose weight is read from outside, and whether more than its dtype is."""
    found: dict[str, bool] = {}
    for name, module in model.named_modules():
        for kind in type(module).__mro__:
            if kind is nn.Module or not issubclass(kind, nn.Module) or not module._modules:
                continue
            for pattern, is_value in _uses_in(kind.__module__).get(kind.__name__, {}).items():
                for path, _ in module.named_modules():
                    if path and re.fullmatch(pattern, path):
                        whole = f"{name}.{path}" if name else path
                        found[whole] = found.get(whole, False) or is_value
    return found


@functools.cache
def _uses_in(module_name: str) -> dict[str, _Uses]:
    """Return the uses in each class of a file. Those in a function count for the classes that name it."""
    tree = ast.parse(inspect.getsource(sys.modules[module_name]))
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    classes: dict[str, _Uses] = {}
    for kind in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        methods = [
            each for each in kind.body if isinstance(each, ast.FunctionDef) and not _NOT_IN_A_STEP.match(each.name)
        ]
        named = {node.id for method in methods for node in ast.walk(method) if isinstance(node, ast.Name)}
        uses = classes[kind.name] = {}
        for function in (*methods, *(functions[name] for name in named if name in functions)):
            for pattern, is_value in _uses_of(function):
                uses[pattern] = uses.get(pattern, False) or is_value
    return classes


def _uses_of(function: ast.FunctionDef) -> Iterator[tuple[str, bool]]:
    nodes = list(ast.walk(function))
    asked = {node.value: node.attr for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr == "weight" and asked.get(node) not in _HARMLESS:
            root, path = _path(node.value)
            if path:
                patterns = [("" if root == "self" else _ANY_PATH) + r"\.".join(path)]
            else:
                patterns = [] if root == "self" else list(_aliased(root, nodes))
            yield from ((pattern, asked.get(node) != "dtype") for pattern in patterns)


def _aliased(variable: str, nodes: list[ast.AST]) -> Iterator[str]:
    """Yield the modules for which a variable may stand: those that are assigned to it, or that it loops over."""
    for node in nodes:
        if isinstance(node, ast.Assign):
            target, value = node.targets[0], node.value
        elif isinstance(node, ast.For | ast.comprehension):
            target, value = node.target, node.iter
        else:
            continue
        if any(isinstance(each, ast.Name) and each.id == variable for each in ast.walk(target)):
            for root, path in map(_path, ast.walk(value)):
                if root == "self" and path:
                    yield r"\.".join(path) + rf"(\.{_INDEX})?"


def _path(node: ast.AST) -> tuple[str, list[str]]:
    """Split `self.layers[0].proj` into its variable and the patterns of the steps from there."""
    if isinstance(node, ast.Attribute | ast.Subscript):
        root, path = _path(node.value)
        return root, [*path, node.attr if isinstance(node, ast.Attribute) else _INDEX]
    return (node.id if isinstance(node, ast.Name) else ""), []
