"""What is particular to expert routing on Ascend: both of TileLang's targets, and the bytes beside TileKernels."""

import pytest
import torch

from ..backends.ascend import kernel_checks as checks

pytestmark = pytest.mark.sweep

KERNELS = [
    *(("indices", name) for name in ("sort_slots", "route_tokens", "route_backward", "divide_by_sums")),
    ("expansion", "copy_rows"),
    ("reduction", "sum_rows", torch.bfloat16, True),
    ("reduction", "sum_rows", torch.float32, False),
    ("reduction", "sum_rows_backward", torch.float32),
]


@checks.each_target
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: "-".join(map(str, kernel[1:])))
def test_every_kernel_lowers_within_ub(kernel, target):
    module, *definition = kernel
    checks.assert_lowers_within_ub(target, f"moe.ascend.{module}", *definition)


def test_costs_beside_tile_kernels(capsys):
    comparison = checks.Comparison()
    for tokens in (512, 8001):
        comparison.measure_case("topk_gate", "moe.topk_gate", f"{tokens} tokens", 72, tokens=tokens)
    comparison.conclude(capsys)
