"""The mask of image tokens, as an accelerator's kernel takes it."""

import torch
from torch import Tensor

from cann_ops_tilelang.runtime import Call


def mask_bytes(call: Call, image_token_mask: Tensor | None) -> Tensor:
    """Return a byte for each token, or none if there is no mask."""
    if image_token_mask is None:
        return call.empty((0,), torch.uint8)
    return image_token_mask.contiguous().view(torch.uint8)
