"""Looks into TileLang's intermediate representation."""

from typing import Any


def nodes(statement: Any, *kinds: str) -> list[Any]:
    """Return the nodes of these kinds, such as `"For"`, each after those that it holds."""
    from tilelang import tvm

    found: list[Any] = []
    # Unlike `post_order_visit`, this calls back into Python only for those nodes.
    tvm.tirx.stmt_functor.ir_transform(statement, None, found.append, [f"tirx.{kind}" for kind in kinds])
    return found


def operation(expression: Any) -> str:
    """Return the name of a call's operation, or an empty string for anything else."""
    return getattr(getattr(expression, "op", None), "name", "")
