"""The mixed recipe: NVFP4, but FP8 for the kinds of layer that lose most by four bits, as far as a budget allows."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from cann_ops_tilelang.checkpoint import names
from cann_ops_tilelang.checkpoint.encodings import Encoding, Fp8Rows
from cann_ops_tilelang.checkpoint.shards import Entry

BITS = 5.5
"""For each quantized weight on average, with its scales."""

_ATTENTION = re.compile(r"(attn|attention|mixer)\w*\.")
_OUTPUT = re.compile(r"(down_proj|o_proj|out_proj|c_proj|\bwo(_[ab])?|w2|fc2|4h_to_h|dense)$")


def promoted(encodings: dict[str, Encoding], tensors: Mapping[str, Entry]) -> dict[str, Encoding]:
    """Give FP8 to one fused layer after another. Routed experts are too many for it, and all share one encoding."""
    layers = defaultdict(list)
    for name in encodings:
        if not names.experts_of(name):
            layers[names.fused_module(name)].append(name)
    spare = sum(
        BITS * math.prod(tensors[name].shape) - _bits(tensors[name], encoding) for name, encoding in encodings.items()
    )
    result = dict(encodings)
    last = max(map(_depth, layers), default=0)
    for layer in sorted(layers, key=lambda layer: _rank(layer, last)):
        cost = sum(_bits(tensors[name], Fp8Rows()) - _bits(tensors[name], encodings[name]) for name in layers[layer])
        if cost <= spare:
            spare -= cost
            result |= dict.fromkeys(layers[layer], Fp8Rows())
    return result


def _depth(layer: str) -> int:
    found = re.search(r"\b\d+\b", layer)
    return int(found[0]) if found else 0


def _rank(layer: str, last: int) -> tuple[int, int, int, str]:
    """For their size, these lose most: q, k and v; the first and the last layer; the MLP's output, nearer the ends."""
    is_attention, is_output = bool(_ATTENTION.search(layer.lower())), bool(_OUTPUT.search(layer.lower()))
    distance = min(_depth(layer), last - _depth(layer))
    kinds = is_attention and not is_output, distance == 0, is_output and not is_attention, True
    return kinds.index(True), distance, _depth(layer), layer


def _bits(tensor: Entry, encoding: Encoding) -> int:
    matrix = Entry.of(tensor.name, tensor.dtype, (math.prod(tensor.shape[:-1]), tensor.shape[-1]))
    return 8 * sum(entry.nbytes for entry in encoding.entries(matrix))
