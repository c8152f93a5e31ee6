"""All that a conversion will write, which the headers alone decide."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cann_ops_tilelang.checkpoint.configs import Config
from cann_ops_tilelang.checkpoint.formats import MODELOPT_CONFIG
from cann_ops_tilelang.checkpoint.shards import Layout
from cann_ops_tilelang.checkpoint.source import Source
from cann_ops_tilelang.checkpoint.steps import Encode, Step


@dataclass(frozen=True)
class Plan:
    source: Source
    steps: list[Step]
    configs: dict[str, Config]
    options: dict[str, Any]
    """What the user chose that shapes the bytes."""
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def shards(self) -> dict[str, list[Step]]:
        """A tensor stays in its shard, and its scale goes with it. A shard that held only scales is gone."""
        names = {self.source.folder / name: name for name in self.source.shards}
        steps: dict[str, list[Step]] = {name: [] for name in self.source.shards}
        for step in self.steps:
            steps[names[step.tensor.inputs[0].path]].append(step)
        return {name: own for name, own in steps.items() if own}

    @cached_property
    def is_dequantizing(self) -> bool:
        return not any(isinstance(step, Encode) for step in self.steps)

    @property
    def other_files(self) -> list[str]:
        """Those that are copied. ModelOpt's account of the source's scheme goes with that scheme."""
        return [name for name in self.source.other_files if name != MODELOPT_CONFIG]

    def layout(self, shard: str) -> Layout:
        entries = (entry for step in self.shards[shard] for entry in step.outputs)
        return Layout(self.source.shards[shard].metadata, entries)

    def work(self, shard: str) -> int:
        """Return the bytes of a shard's tensors when they are not quantized."""
        return sum(step.tensor.nbytes for step in self.shards[shard])

    @cached_property
    def target_bytes(self) -> int:
        return sum(entry.nbytes for step in self.steps for entry in step.outputs)

    def index(self) -> Config | None:
        if self.source.index is None:
            return None
        listed = [name for name in self.shards if self.source.shards[name].is_listed]
        entries = [(entry, name) for name in listed for step in self.shards[name] for entry in step.outputs]
        metadata = self.source.index.get("metadata")
        size = sum(entry.nbytes for entry, _ in entries)
        metadata = (metadata if isinstance(metadata, dict) else {}) | {"total_size": size}
        places = dict(sorted((entry.name, name) for entry, name in entries))
        return self.source.index | {"metadata": metadata, "weight_map": places}
