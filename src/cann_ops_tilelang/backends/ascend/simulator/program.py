"""A lowered kernel in the model of Ascend."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cann_ops_tilelang.backends.ascend.lowering import Lowered
from cann_ops_tilelang.backends.ascend.simulator.instrument import instrument
from cann_ops_tilelang.backends.simulator import driver, signature
from cann_ops_tilelang.backends.simulator.build import Model


class Program(driver.Program[Lowered]):
    """It is built with TileLang's own Ascend templates."""

    model = Model("ascend", Path(__file__).parent)
    counted = "gm_read_bytes", "gm_written_bytes", "copies", "vector_instructions", "simt_threads"

    def __init__(self, lowered: Lowered) -> None:
        spec = importlib.util.find_spec("tilelang")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError("the simulator needs the headers of the package tilelang")
        super().__init__(lowered, instrument(lowered.source), [Path(spec.origin).parent / "src"])

    def geometry(self, values: Mapping[str, Any]) -> driver.Geometry:
        lowered = self.lowered
        cores = signature.evaluate(lowered.cores, values)
        if cores < 0:
            raise ValueError(f"{lowered.name} cannot run on {cores} cores")
        buffers = [(ub.name, ub.offset, ub.size, ub.version_size) for ub in lowered.ub_buffers]
        return driver.Geometry([cores], [], lowered.ub_bytes, buffers, {"cores": cores, "ub_bytes": lowered.ub_bytes})
