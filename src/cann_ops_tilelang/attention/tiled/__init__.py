"""What Ascend and CUDA share: padding the operands to whole tiles, the order of the launches, and choosing keys."""
