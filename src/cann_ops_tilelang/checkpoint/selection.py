"""Choosing the weights to quantize, and the encoding of each, so that loaders read the result correctly."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from typing import TYPE_CHECKING

from cann_ops_tilelang.checkpoint import configs, mixing, names
from cann_ops_tilelang.checkpoint.configs import Config
from cann_ops_tilelang.checkpoint.encodings import Encoding
from cann_ops_tilelang.checkpoint.schemes import BLOCKS, Scheme
from cann_ops_tilelang.checkpoint.shards import FLOATS, Entry

if TYPE_CHECKING:
    from cann_ops_tilelang.checkpoint.architecture import Architecture

# The linear layers of these are `Conv1D`, whose weight is [K, N].
_TRANSPOSED_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer")
_COVERAGE = 0.98
"""A larger block is faster, and worth leaving the odd small weight, such as DeepSeek-V3's of 576 rows."""
_SKIPPED = "they are skipped"


class Refusal(ValueError):
    """A model that would not load in the chosen scheme, though it may in another."""


@dataclass(frozen=True)
class Selection:
    scheme: Scheme
    """With its block chosen."""
    encodings: dict[str, Encoding]
    kept: dict[str, str]
    """The linear layers and experts that stay, with the reason."""
    experts: Encoding | None
    """What the loader of compressed-tensors must take the experts to be, if it has to know."""


class Model:
    """A plain model's tensors, and what is known of those who will load them."""

    def __init__(self, config: Config, tensors: Mapping[str, Entry], unlisted: set[str]) -> None:
        self.config, self.tensors = config, tensors
        self.architecture: Architecture | None = None
        self.is_native = isinstance(config.get("model_type"), str)
        """Whether transformers has the architecture. Where it cannot be asked, it may."""
        if self.is_native and _has_transformers():
            from transformers import CONFIG_MAPPING

            self.is_native = config["model_type"] in CONFIG_MAPPING
            if self.is_native:
                from cann_ops_tilelang.checkpoint import architecture  # which takes seconds to import

                self.architecture = architecture.build(config, tensors)
        self.is_for_transformers = self.is_native or "auto_map" in config

        found = names.candidates(tensors.values())
        floats = [name for name, tensor in tensors.items() if tensor.dtype in FLOATS]
        if self.architecture:
            places, stacks = self.architecture.places, list(filter(self.architecture.is_stack_of_experts, floats))
            self._own = [
                name for name in found + stacks if name in places and self.architecture.is_in_the_main_model(name)
            ]
            self._further = [name for name in found if name not in places]
        else:
            stacks = [name for name in floats if names.is_stack_of_experts(tensors[name])]
            found = names.surely_linear(found, tensors, config, is_strict=self.is_for_transformers)
            self._own = [name for name in found + stacks if name not in unlisted]
            self._further = [name for name in found if name in unlisted]

    def modules(self, name: str) -> set[str]:
        """Return the names of a weight's module: that in the files, and that in transformers."""
        place = self.architecture.places.get(name) if self.architecture else None
        return {names.module_of(name), *([place.module] if place else [])}

    def expert_names(self, name: str) -> tuple[str, ...]:
        """Return the names of each expert's matrices, if this is a stack that loaders also take apart."""
        is_stack = len(self.tensors[name].shape) == 3
        return self.architecture.expert_names(self.tensors[name]) if self.architecture and is_stack else ()

    def select(self, scheme: Scheme, skipped: set[str]) -> Selection:
        self._require_possible(scheme)
        obstacles = {name: _SKIPPED if name in skipped else self._obstacle(name, scheme) for name in self._own}
        further = names.continuing(self._further, [name for name in self._own if not self._obstacle(name, scheme)])
        obstacles |= {name: _SKIPPED if name in skipped else "" for name in further}
        scheme, kept = self._with_block(scheme, obstacles) if scheme.is_fp8 else (scheme, self._kept(scheme, obstacles))
        encodings = {name: self._encoding(name, scheme) for name in obstacles if name not in kept}
        if not encodings:
            causes = [f"{name} and others stay, since {cause}" for cause, name in _examples(kept).items()]
            raise Refusal("; ".join(["it has no weight of a linear layer left to quantize", *causes]))
        if scheme.name == "nvfp4-mixed":
            encodings = self._mixed(encodings)
        return Selection(scheme, encodings, kept, None if scheme.is_fp8 else self._experts(scheme, encodings, kept))

    def _mixed(self, encodings: dict[str, Encoding]) -> dict[str, Encoding]:
        """compressed-tensors decodes FP8 with a scale for each row to the dtype that this scale is loaded in."""
        mixed = mixing.promoted(encodings, self.tensors)
        for name in mixed:
            if mixed[name].bits == 8 and self.architecture and self.architecture.is_always_fp32(name, "_scale"):
                raise Refusal(f"transformers would load {name}_scale in fp32, and then decode that layer alone to fp32")
        return mixed

    def _require_possible(self, scheme: Scheme) -> None:
        kinds = configs.model_types(self.config)
        is_transposed = not self.architecture and any(
            names.is_transposed(name, self.tensors) for name in self._own if len(self.tensors[name].shape) == 2
        )
        if is_transposed or (kinds and kinds[0] in _TRANSPOSED_MODELS):
            raise Refusal(f"it is a {' '.join([*kinds[:1], 'model'])}, whose weights are transposed")
        if scheme.name == "deepseek-v4" and kinds and not is_deepseek_v4(self.config):
            raise Refusal(f"it is a {kinds[0]} model, and loaders read this layout only for DeepSeek-V4")
        if names.mislead(self.config, scheme.is_fp8) and not _has_transformers():
            raise Refusal(
                "the names of its weights do not tell which can be quantized, but transformers can; "
                "run `pip install 'transformers>=5.27'`"
            )
        if self.architecture and (cause := self.architecture.refusal(scheme)):
            raise Refusal(cause)

    def _obstacle(self, name: str, scheme: Scheme) -> str:
        if self.architecture:
            return self.architecture.obstacle(name, scheme)
        if name.endswith(".wo_a.weight") and not scheme.is_fp8:
            return "they are several matrices each, which loaders quantize only in DeepSeek's formats"
        is_stack = len(self.tensors[name].shape) == 3
        return "only the model's own code can tell how its experts are stacked" if is_stack else ""

    def _is_merged(self, name: str) -> bool:
        """Tell whether a weight is an expert's, and transformers loads a layer's experts into one tensor."""
        if not names.experts_of(name):
            return False
        if self.architecture and name in self.architecture.places:
            return self.architecture.places[name].is_merged or bool(self.expert_names(name))
        return self.is_native

    def _encoding(self, name: str, scheme: Scheme) -> Encoding:
        return scheme.experts(self._is_merged(name)) if names.experts_of(name) else scheme.dense

    def _kept(self, scheme: Scheme, obstacles: dict[str, str], may_be_partial: bool = False) -> dict[str, str]:
        """Add to the weights with an obstacle those that blocks do not divide, and what is fused with either."""
        kept = {name: cause for name, cause in obstacles.items() if cause}
        for name in obstacles:
            *_, rows, columns = self.tensors[name].shape
            parts = len(self.expert_names(name)) or (self.architecture.groups_in(name) if self.architecture else 1)
            encoding = self._encoding(name, scheme)
            height, width = encoding.block
            # vLLM lays the scales of fused weights end to end, so their blocks can never be partial.
            is_free = may_be_partial and encoding.bits == 8 and _fused(name) == names.module_of(name)
            if (rows % (parts * height) or columns % width) and not is_free:
                kept.setdefault(name, f"blocks of {height} x {width} do not divide them")
        others = [name for name, tensor in self.tensors.items() if name not in obstacles and names.is_matrix(tensor)]
        broken = {_fused(name): cause for name, cause in kept.items()}
        broken |= {_fused(name): "" for name in others if _fused(name) not in broken}
        for name in obstacles:
            if (cause := broken.get(_fused(name))) is not None:
                kept.setdefault(name, "loaders fuse them with weights that stay" + (cause and f", as {cause}"))
        return kept

    def _with_block(self, scheme: Scheme, obstacles: dict[str, str]) -> tuple[Scheme, dict[str, str]]:
        """Choose the largest block that divides nearly all weights, or check the user's."""

        def covered(kept: dict[str, str]) -> int:
            return sum(math.prod(self.tensors[name].shape) for name in obstacles if name not in kept)

        kept = {side: self._kept(replace(scheme, block=side), obstacles) for side in BLOCKS}
        enough = _COVERAGE * covered(kept[BLOCKS[-1]])
        best = next(side for side in BLOCKS if covered(kept[side]) >= enough)
        chosen = replace(scheme, block=scheme.block or best)
        # Only transformers misreads partial blocks.
        own = self._kept(chosen, obstacles, may_be_partial=not self.is_for_transformers)
        if covered(own) < enough:
            name = next(name for name in own if name not in kept[best] and "fuse" not in own[name])
            raise Refusal(
                f"blocks of {chosen.block} do not divide {name} {list(self.tensors[name].shape)}, and loaders misread "
                f"partial blocks"
            )
        return chosen, own

    def _experts(self, scheme: Scheme, encodings: dict[str, Encoding], kept: dict[str, str]) -> Encoding | None:
        """The loader reads all that it merges or splits by one encoding. Under one of 4 bits it drops plain ones."""
        merged = [encoding for name, encoding in encodings.items() if self._is_merged(name)]
        plain = [
            name
            for name in self.tensors
            if name not in encodings
            and (self.architecture.is_converted(name) if self.architecture else self._is_merged(name) and name in kept)
        ]
        if plain and merged and merged[0].bits == 4:
            cause = f", which stays since {kept[plain[0]]}" if plain[0] in kept else ", which stays"
            raise Refusal(f"beside experts of 4 bits, transformers would not load {plain[0]}{cause}")
        if merged:
            return merged[0]
        return Scheme("mxfp8").experts(True) if plain and scheme.dense.bits == 4 else None


def _has_transformers() -> bool:
    """Its loader's rules are taken from its internals, which older versions lack."""
    try:
        version = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return False
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= (5, 27)


def is_deepseek_v4(config: Config) -> bool:
    return any(kind.startswith("deepseek_v4") for kind in configs.model_types(config))


def _fused(name: str) -> str:
    """Name the group of weights that is quantized or kept whole."""
    return names.experts_of(name) or names.fused_module(name)


def _examples(kept: dict[str, str]) -> dict[str, str]:
    """Return the first weight that stays for each cause."""
    examples = defaultdict(list)
    for name, cause in kept.items():
        examples[cause].append(name)
    return {cause: own[0] for cause, own in examples.items()}
