"""What is particular to expert routing on Ascend: both of TileLang's targets, and the bytes beside TileKernels."""

import pytest
import torch

import cann_ops_tilelang as ops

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


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("topk_gate", {}),
        ("normalize_weight", {}),
        ("moe_topk_gate_forward", {"shared": 2, "given": "bias+mask+image+map"}),
        ("moe_topk_gate_backward", {"sequences": 1}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_costs_beside_tile_kernels(name, parameters, capsys):
    comparison = checks.Comparison()
    for tokens in (512, 8001):
        arguments = checks.arguments_for(name, tokens=tokens, **parameters)
        arguments = {key: value for key, value in arguments.items() if "groups" not in key}
        comparison.measure(
            name,
            f"{tokens} tokens",
            lambda arguments=arguments: getattr(ops, name)(**arguments),
            lambda peer, arguments=arguments: getattr(peer.moe, name)(**arguments),
        )
    comparison.conclude(capsys)
