"""Writes the generated parts of the docs: the README's table of back ends, and the operator reference.

Run it as `.venv/bin/python scripts/generate_docs.py`. A test fails while either is stale.
"""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation import cases
from cann_ops_tilelang.evaluation.case import Operator

ROOT = Path(__file__).parents[1]

EVIDENCE = {"CPU": "ran on hardware", "Ascend 950": "simulator only", "CUDA": "compiled and simulated"}
"""Where each back end's kernels have passed the case list."""

FAMILIES = {"Engram": ops.engram, "Hyper-connections": ops.mhc, "Quantization": ops.quant}

REFERENCE_HEAD = """\
<!-- Written by scripts/generate_docs.py from the docstrings. -->

# Operator reference

Each function is in `cann_ops_tilelang`, and in its family's package. [Operators](operators.md) has the rules that hold
for all, and [Quantization](quantization.md) the formats and the layouts of scales. A `QuantTensor` is a tuple
`(data, sf)`.
"""

_TABLE = re.compile(r"(?<=<!-- Written by scripts/generate_docs.py -->\n).*?(?=<!-- End -->)", re.DOTALL)
_BACKWARD = {"_forward": "_backward", "_fwd": "_bwd"}


def pages() -> dict[Path, str]:
    """Return the text that each page with a generated part should have."""
    readme, count = _TABLE.subn(lambda _: support_table(), (ROOT / "README.md").read_text(encoding="utf-8"))
    if count != 1:
        raise ValueError(f"README.md needs one pair of comments around its table, as in {_TABLE.pattern}")
    return {ROOT / "README.md": readme, ROOT / "docs/reference.md": reference()}


def support_table() -> str:
    """Return a row for each operator of the case list. A backward shares its forward's, if their cells are equal."""
    rows = {operator.name: ([_link(operator.name)], _cells(operator)) for operator in cases.operators()}
    for name, (links, cells) in list(rows.items()):
        for forward, backward in _BACKWARD.items():
            twin = name.removesuffix(forward) + backward
            if twin in rows and rows[twin][1] == cells:
                links.append(_link(twin, backward))
                del rows[twin]
    lines = [["Operator", *EVIDENCE], ["---"] * (1 + len(EVIDENCE))]
    lines += [[", ".join(links), *cells] for links, cells in rows.values()]
    return "\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"


def reference() -> str:
    """Return the page of every public function of the families."""
    parts = [REFERENCE_HEAD.rstrip()]
    for title, family in FAMILIES.items():
        public = {name: each for name in family.__all__ if inspect.isfunction(each := getattr(family, name))}
        names = dict.fromkeys(name for name in (*cases.OPERATORS, *public) if name in public)  # forward before backward
        parts.append(f"## {title}")
        for name in names:
            parts += [f"### `{name}`", f"```python\n{_signature(public[name])}\n```", *_blocks(public[name])]
    return "\n\n".join(parts) + "\n"


def _link(name: str, text: str = "") -> str:
    return f"[`{text or name}`](docs/reference.md#{name})"


def _cells(operator: Operator) -> list[str]:
    """The tests hold every back end to the portable cases, and only the CPU to the others."""
    is_portable = any(variant.portable for variant in operator.checks)
    return [evidence if is_portable or backend == "CPU" else "no kernel" for backend, evidence in EVIDENCE.items()]


def _signature(function: Callable[..., object]) -> str:
    text = f"{function.__name__}{inspect.signature(function)}".replace("torch.Tensor", "Tensor")
    if function.__name__ in ops.quant.__all__ and not function.__name__.startswith("dynamic_mx"):
        text = text.replace("tuple[Tensor, Tensor]", "QuantTensor")
    # Lines break only between parameters.
    unbreakable = re.sub(r"(?<!,) |, (?=[^\[]*\])", lambda space: space[0].replace(" ", "\0"), text)
    return textwrap.fill(unbreakable, 100, subsequent_indent="    ", break_long_words=False).replace("\0", " ")


def _blocks(function: Callable[..., object]) -> list[str]:
    """Return a docstring's paragraphs as Markdown. Its prose and its indented formulas are that already."""
    blocks = []
    for paragraph in inspect.cleandoc(function.__doc__).split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading in ("Args:", "Raises:"):
            entries = (entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)))
            items = "\n".join(f"- `{name}`: {' '.join(text.split())}" for name, text in entries)
            blocks.append(items if heading == "Args:" else f"**Raises**\n\n{items}")
        elif heading == "Returns:":
            blocks.append(f"**Returns** {textwrap.dedent(body)}")
        else:
            blocks.append(paragraph)
    return blocks


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
