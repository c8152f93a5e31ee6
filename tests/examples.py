"""Counting a call in a simulator, to set an operator beside one of TileLang's examples."""

from typing import NamedTuple

import cann_ops_tilelang as ops


class Counts(NamedTuple):
    bytes: float
    products: float
    """The `mma.sync` instructions, or the Cube's multiply-adds."""


def counted(backend, function, *arguments):
    """Return the results of a call, and the counts of all its launches."""
    with ops.simulate(backend) as record:
        results = function(*arguments)
    counts = [item for launch in record.launches for item in launch.counts.items()]
    moved = sum(count for key, count in counts if key.endswith(("_read_bytes", "_written_bytes")))
    products = "multiply_adds" if backend == "ascend" else "matrix_instructions"
    return results, Counts(moved, sum(count for key, count in counts if key == products))


def conclude(job, ours, theirs, most_bytes, most_products, capsys):
    """Print a row for the docs, and bound our counts as multiples of theirs. `None` says that they have none."""
    cells = (f"{own:,.0f} | {f'{own / other:.2f}' if other else ''}" for own, other in zip(ours, theirs, strict=True))
    with capsys.disabled():
        print(f"\n| {job} | {' | '.join(cells)} |")
    assert ours.bytes <= most_bytes * theirs.bytes
    assert theirs.products == 0 if most_products is None else ours.products <= most_products * theirs.products
