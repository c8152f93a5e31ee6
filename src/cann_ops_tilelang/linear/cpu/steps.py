"""How the few-row kernels walk along a weight's rows.

A *step* takes a fixed number of columns. Where that does not divide the width, the last step starts early and ends
with the row. The prepared `x` has zeros for the columns that it repeats, so no load is ever partial. After its
steps, a prepared row has a vector with the factor that its sums lack.
"""

from dataclasses import dataclass

from cann_ops_tilelang.backends.cpu import dialect as V
from cann_ops_tilelang.backends.cpu.language import T
from cann_ops_tilelang.codec.cpu.weights import Matrix, Row

ROWS = 4
"""Of a tile."""


@dataclass(frozen=True)
class Tile:
    """`ROWS` rows of a weight from `top`, and some of an expert's tokens from `token`."""

    weight: Matrix
    top: V.Expr
    steps: V.Expr
    prepared: V.Buffer
    first_prepared: V.Expr
    """Where the expert's first token begins in `prepared`."""
    pitch: V.Expr
    """The distance between two tokens there."""
    token: V.Expr
    sums: V.Buffer
    """A vector for each of the expert's tokens and each of `V.lanes()` rows. Only its even lanes count."""
    lane: V.Expr
    """The place of `top` among those rows."""

    def row(self, r: V.Expr) -> Row:
        """Past the weight's last row, a tile repeats that one."""
        return self.weight.row(V.keep(T.min(self.top + r, self.weight.height - 1)))

    def place(self, t: V.Expr, step: V.Expr, vectors: int) -> V.Expr:
        """Return where a token's step begins in `prepared`."""
        return self.first_prepared + (self.token + t) * self.pitch + step * (vectors * V.lanes())


def step_column(width: V.Expr, step: V.Expr, vectors: int) -> V.Expr:
    """Return a step's first column."""
    columns = vectors * V.lanes()
    return V.keep(T.min(step * columns, width - columns))


@T.macro
def fetch_ahead(tile: Tile, turn: V.Expr, rows: int, vectors: int) -> None:
    """Fetch as much of the next tile as one step of `rows` rows reads. Memory then sees one forward stream."""
    columns, weight = rows * vectors * V.lanes(), tile.weight
    start = (weight.index * weight.height + tile.top + ROWS) * weight.width
    per_element = 2 if weight.format.is_e2m1 else 1
    V.prefetch(weight.codes[V.div(start, per_element) + turn * (columns // per_element)], columns // per_element)
