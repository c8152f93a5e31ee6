"""The part of `torch.ops` in which the operators are registered."""

import torch

NAMESPACE = "cann_ops_tilelang"

# PyTorch records the name of the calling file, and fails on one that is not UTF-8. Evaluated code has no file.
library: torch.library.Library = eval("torch.library.Library(NAMESPACE, 'DEF')")
