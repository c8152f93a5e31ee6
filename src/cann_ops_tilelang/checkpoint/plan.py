"""All that a conversion will write, which the headers alone decide."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cann_ops_tilelang.checkpoint.shards import Layout
from cann_ops_tilelang.checkpoint.source import Source
from cann_ops_tilelang.checkpoint.steps import Step

QUANTIZATION = "quantization_config"


@dataclass(frozen=True)
class Plan:
    source: Source
    steps: Mapping[str, Step]
    """By the name of their main tensor. A scale that is read has none of its own."""
    config: dict[str, Any]
    options: dict[str, Any]
    """All else that shapes the bytes."""
    skipped: list[str]
    warnings: list[str]

    @cached_property
    def shards(self) -> dict[str, list[Step]]:
        """A tensor stays in its shard, and its scale goes with it. A shard that held only scales is gone."""
        steps = {
            name: [self.steps[tensor.name] for tensor in shard.tensors if tensor.name in self.steps]
            for name, shard in self.source.shards.items()
        }
        return {name: own for name, own in steps.items() if own}

    def layout(self, shard: str) -> Layout:
        entries = (entry for step in self.shards[shard] for entry in step.outputs)
        return Layout(self.source.shards[shard].metadata, entries)

    def work(self, shard: str) -> int:
        """Return the bytes of a shard's main tensors."""
        return sum(step.tensor.nbytes for step in self.shards[shard])

    @cached_property
    def target_bytes(self) -> int:
        return sum(entry.nbytes for step in self.steps.values() for entry in step.outputs)

    def index(self) -> dict[str, Any] | None:
        if self.source.index is None:
            return None
        places = {entry.name: name for name, steps in self.shards.items() for step in steps for entry in step.outputs}
        metadata = self.source.index.get("metadata")
        metadata = (metadata if isinstance(metadata, dict) else {}) | {"total_size": self.target_bytes}
        return self.source.index | {"metadata": metadata, "weight_map": dict(sorted(places.items()))}


def sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a config, and that of its language model if it has one apart."""
    yield config
    if isinstance(config.get("text_config"), dict):
        yield config["text_config"]


def quantization_of(config: dict[str, Any]) -> Any:
    """Return a config's account of its quantization, or `None`."""
    return next((section[QUANTIZATION] for section in sections(config) if section.get(QUANTIZATION)), None)
