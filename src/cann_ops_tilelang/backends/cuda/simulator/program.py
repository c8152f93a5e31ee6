"""A lowered kernel in the model of a GPU."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cann_ops_tilelang.backends.cuda.lowering import Lowered
from cann_ops_tilelang.backends.cuda.simulator.instrument import instrument
from cann_ops_tilelang.backends.simulator import driver, signature
from cann_ops_tilelang.backends.simulator.build import Model

SHARED_BYTES = 227 * 1024
"""What a block can have on an H100."""

_LARGEST_GRID = 2**31 - 1, 65535, 65535
_MOST_THREADS = 1024


class Program(driver.Program[Lowered]):
    """The model stands in for both TileLang's templates and the toolkit's headers."""

    model = Model("cuda", Path(__file__).parent)
    unit = "block"
    counted = "global_read_bytes", "global_written_bytes", "global_accesses", "matrix_instructions"

    def __init__(self, lowered: Lowered) -> None:
        if isinstance(lowered.shared_bytes, int):
            lowered.require_shared_memory(SHARED_BYTES)
        super().__init__(lowered, instrument(lowered.source, lowered.shared_buffers))

    def geometry(self, values: Mapping[str, Any]) -> driver.Geometry:
        lowered = self.lowered
        grid, threads = (
            [signature.evaluate(size, values) for size in each] for each in (lowered.grid, lowered.threads)
        )
        fits = all(0 < size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True))
        if not (fits and 0 < math.prod(threads) <= _MOST_THREADS):
            raise ValueError(f"{lowered.name} cannot run as a grid of {grid} blocks of {threads} threads")
        shared_bytes = lowered.require_shared_memory(SHARED_BYTES, values)
        counts = {"blocks": math.prod(grid), "threads": math.prod(threads), "shared_bytes": shared_bytes}
        buffers = [driver.Region("shared", 0, shared_bytes)] if shared_bytes else []
        return driver.Geometry(grid, threads, shared_bytes, buffers, counts)
