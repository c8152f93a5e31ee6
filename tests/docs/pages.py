"""The Markdown pages, parsed."""

import functools
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md")),
]


@functools.cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page, *languages):
    """Return each code block in these languages, with the paragraph before it."""
    parsed = tokens(page)
    return [
        (token.content, parsed[index - 2].content)
        for index, token in enumerate(parsed)
        if token.type == "fence" and token.info in languages
    ]


def table(page, *headings):
    """Return the rows of the table with these headings. A cell is the list of what it has as code."""
    rows = []
    for token in tokens(page):
        if token.type in ("table_open", "tr_open"):
            rows = [] if token.type == "table_open" else [*rows, []]
        elif token.type == "inline" and rows:
            rows[-1].append(token)
        elif token.type == "table_close" and tuple(cell.content for cell in rows[0]) == headings:
            return [[[c.content for c in cell.children if c.type == "code_inline"] for cell in row] for row in rows[1:]]
    raise LookupError(f"{page} has no table of {headings}")
