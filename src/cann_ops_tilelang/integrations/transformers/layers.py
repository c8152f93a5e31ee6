"""Which modules of transformers have a quantized counterpart, and the way from each to the other."""

from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.integrations.transformers.parts import products
from cann_ops_tilelang.linear import grouped_linear
from cann_ops_tilelang.nn import QuantizedExperts, QuantizedLinear
from cann_ops_tilelang.nn.functional.common import autocast
from cann_ops_tilelang.nn.quantized import experts
from cann_ops_tilelang.nn.quantized.weight import QuantizedLayer, QuantizedWeight

_GROUPED = ("DeepseekV4GroupedLinear",)


class QuantizedGroupedLinear(QuantizedLinear):
    """DeepSeek-V4's block-diagonal projection: each group of heads is multiplied by its own run of the rows."""

    n_groups: int

    def forward(self, input: Tensor) -> Tensor:
        groups, weight = self.n_groups, self.quantized
        rows, (height, width), scales = self.out_features // groups, weight.block, weight.scales
        if rows % height:  # a block spans two groups
            scales, height = scales[torch.arange(self.out_features, device=scales.device) // height], 1
        codes, scales = weight.codes.view(groups, rows, -1), scales.view(groups, rows // height, -1)
        factor = None if weight.tensor_scale is None else weight.tensor_scale.repeat(groups)
        return products.by_group(
            autocast(input),
            groups,
            lambda x, ends: grouped_linear(x, codes, ends, scales, block=(height, width), tensor_scale=factor),
        )


def weight_names(module: Any) -> tuple[str, ...]:
    return experts.weight_names(module.has_gate) if hasattr(module, "has_gate") else ("weight",)


def obstacle(module: Any) -> str:
    """Say why a module has no quantized counterpart."""
    kind = type(module)
    if hasattr(module, "has_gate"):
        return experts.obstacle(module)
    if not isinstance(module, torch.nn.Linear):
        return f"a {kind.__name__} has no quantized form"
    has_more = set(module.state_dict()) - {"weight", "bias"}
    if has_more or not (kind.forward is torch.nn.Linear.forward or kind.__name__ in _GROUPED):
        return f"a {kind.__name__} does more than a plain product"
    return ""


def quantized(module: Any, weights: dict[str, QuantizedWeight], dtype: torch.dtype) -> QuantizedLayer:
    """Return the counterpart of a module that has all its tensors but `weights`."""
    layer: Any
    options: dict[str, Any] = {"scheme": "mxfp8", "device": "meta"}  # the weights that it gets have their own
    if isinstance(module, torch.nn.Linear):
        kind = QuantizedGroupedLinear if type(module).__name__ in _GROUPED else QuantizedLinear
        layer = kind(module.in_features, module.out_features, False, **options, dtype=dtype)
        layer.quantized, layer.bias = weights["weight"], module.bias
    else:
        up, down = map(weights.__getitem__, weight_names(module))
        options |= {"activation": torch.nn.Identity(), "gated": module.has_gate}
        layer = QuantizedExperts(down.shape[0], down.shape[1], down.shape[2], **options)
        layer.up, layer.down = up, down
        layer.adopt(module)
    # Models read sizes such as `n_groups` from their layers, and mark those that are initialized.
    for name, value in vars(module).items():
        if name not in weights and (name.endswith("_hooks") or not hasattr(layer, name)):
            vars(layer)[name] = value
    vars(layer)["plain_module"] = module  # it is no child, so it stays out of the state dict
    return layer.train(module.training)


def dequantized(layer: Any, dtype: torch.dtype) -> torch.nn.Module:
    """Return the module that `quantized` replaced, with plain weights."""
    module = layer.plain_module
    weights = layer.dequantize(dtype) if isinstance(layer, QuantizedExperts) else [layer.dequantize(dtype)]
    for name, weight in zip(weight_names(module), weights, strict=True):
        is_transposed = getattr(module, "is_transposed", False)
        setattr(module, name, torch.nn.Parameter(weight.mT.contiguous() if is_transposed else weight))
    for name, bias in layer.named_parameters(recurse=False):
        setattr(module, name, bias)
    return module.train(layer.training)
