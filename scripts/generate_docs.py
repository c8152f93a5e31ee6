"""Writes the generated parts of the docs: the README's table of families, and the operator reference.

Run it as `.venv/bin/python scripts/generate_docs.py`. A test fails while either is stale.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe

import cann_ops_tilelang
from cann_ops_tilelang.evaluation import cases
from cann_ops_tilelang.evaluation.case import Operator
from cann_ops_tilelang.runtime.call import BACKENDS

ROOT = Path(__file__).parents[1]

EVIDENCE = {
    "cpu": ("CPU", "ran on hardware"),
    "ascend": ("Ascend 950", "simulator only"),
    "cuda": ("CUDA", "compiled and simulated"),
}
"""Each back end's heading, and where its kernels have passed the case list."""

REFERENCE_HEAD = """\
<!-- Written by scripts/generate_docs.py from the docstrings and the case list. -->

# Operator reference

Each function is in `cann_ops_tilelang`, and in its family's package. [Operators](operators.md) has the rules that hold
for all, and [Quantization](quantization.md) the formats and the layouts of scales. A `QuantTensor` is a tuple
`(data, sf)`. A valid call beyond a function's limits raises `NotImplementedError` before anything is built."""

_TABLE = re.compile(r"(?<=<!-- Written by scripts/generate_docs.py -->\n).*?(?=<!-- End -->)", re.DOTALL)
_LINE = 100


def pages() -> dict[Path, str]:
    """Return the text that each page with a generated part should have."""
    readme, count = _TABLE.subn(lambda _: family_table(), (ROOT / "README.md").read_text(encoding="utf-8"))
    if count != 1:
        raise ValueError(f"README.md needs one pair of comments around its table, as in {_TABLE.pattern}")
    return {ROOT / "README.md": readme, ROOT / "docs/reference.md": reference()}


def family_table() -> str:
    """Return a row for each family. Its docstring is "Title: what it holds."."""
    lines = [["Family", "For", *(heading for heading, _ in EVIDENCE.values())], ["---"] * (2 + len(EVIDENCE))]
    for family, operators in _families().items():
        title, about = _title(family)
        count = f"{len(operators)} operator{'s' * (len(operators) > 1)}"
        link = f"[{title}](docs/reference.md#{title.lower().replace(' ', '-')}), {count}"
        lines.append([link, about, *(_evidence(operators, backend) for backend in EVIDENCE)])
    return "\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"


def reference() -> str:
    """Return the page of every public function of the families."""
    source = Path(cann_ops_tilelang.__file__).parents[1]
    package = griffe.load(cann_ops_tilelang.__name__, search_paths=[source], docstring_parser="google")
    parts = [REFERENCE_HEAD]
    for family, operators in _families().items():
        parts.append(f"## {_title(family)[0]}")
        exported = getattr(cann_ops_tilelang, family)
        for name in dict.fromkeys([*(operator.name for operator in operators), *exported.__all__]):
            if (module := getattr(exported, name).__module__).startswith(exported.__name__):
                function = package[module.partition(".")[2]].members[name]
                parts += [f"### `{name}`", f"```python\n{_signature(function)}\n```", *_sections(function)]
                parts += _declarations(cases.OPERATORS[name]) if name in cases.OPERATORS else ()
    return "\n\n".join(parts) + "\n"


def _families() -> dict[str, list[Operator]]:
    return {name: [each for each in cases.operators() if each.family == name] for name in sorted(cases.families())}


def _title(family: str) -> tuple[str, str]:
    title, about = getattr(cann_ops_tilelang, family).__doc__.split(": ", 1)
    return title, about[0].upper() + about[1:].rstrip(".")


def _evidence(operators: list[Operator], backend: str) -> str:
    count, evidence = sum(backend in operator.backends for operator in operators), EVIDENCE[backend][1]
    return evidence if count == len(operators) else f"{count} of them, {evidence}" if count else "no kernel"


def _signature(function: griffe.Function) -> str:
    """Break lines only between parameters."""
    words = []
    for parameter in function.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*," not in words:
            words.append("*,")
        words.append(f"{parameter.name}: {parameter.annotation}{f' = {parameter.default}' * bool(parameter.default)},")
    words[0], words[-1] = f"{function.name}({words[0]}", f"{words[-1]}) -> {function.returns}"
    lines = [words[0]]
    for word in words[1:]:
        lines[-1:] = [f"{lines[-1]} {word}"] if len(lines[-1]) + len(word) < _LINE else [lines[-1], f"    {word}"]
    return "\n".join(lines).replace(",) ->", ") ->")


def _sections(function: griffe.Function) -> Iterator[str]:
    """Yield a docstring as Markdown. Its prose and its indented formulas are that already."""
    for section in function.docstring.parse(returns_multiple_items=False, warnings=False):
        if isinstance(section, griffe.DocstringSectionParameters):
            yield "\n".join(f"- `{each.name}`: {' '.join(each.description.split())}" for each in section.value)
        elif isinstance(section, griffe.DocstringSectionRaises):
            items = (f"- `{each.annotation}`: {' '.join(each.description.split())}" for each in section.value)
            yield "**Raises**\n\n" + "\n".join(items)
        elif isinstance(section, griffe.DocstringSectionReturns):
            yield f"**Returns** {section.value[0].description}"
        elif isinstance(section, griffe.DocstringSectionText):
            yield section.value
        else:
            raise ValueError(f"{function.name} has a section of kind {section.kind.value}, which the page cannot show")


def _declarations(operator: Operator) -> Iterator[str]:
    if operator.differentiable:
        yield f"**Differentiable** in {', '.join(f'`{name}`' for name in operator.differentiable)}."
    places: dict[str, list[str]] = {}
    for bound in operator.limits:
        places.setdefault(f"Takes {bound.text}", []).append(BACKENDS[bound.backend])
    places["No kernel"] = [name for backend, name in BACKENDS.items() if backend not in operator.backends]
    items = [f"- {_places(names)}: {text[0].lower()}{text[1:]}." for text, names in places.items() if names]
    if items:
        yield "**Limits**\n\n" + "\n".join(items)


def _places(names: list[str]) -> str:
    return "Everywhere" if len(names) == len(BACKENDS) else f"On {' and '.join(names)}"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
