"""Every small width and count of experts, and those around the tiles. One kernel takes them all, or a few do."""

import pytest

from cann_ops_tilelang.evaluation import cases, checking
from cann_ops_tilelang.evaluation.case import Case, within_limits

pytestmark = pytest.mark.sweep

EXPERTS = [*range(1, 70), 127, 128, 129, 160, 255, 257, 384, 448, 511, 513, 1025, 2049, 4096]
WIDTHS = [*range(1, 70), 127, 128, 129, 255, 257, 1026, 2056, 4104, 7168, 12032]


def faults_of(name, device, **parameters):
    case = Case(cases.OPERATORS[name], within_limits(**parameters))
    return [f"{case.id}: {fault}" for fault in checking.faults(case.operator, case.arguments(), device)]


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("topk_gate", {"fill": "special"}),
        ("moe_topk_gate", {"scoring": "softmax", "shared": 1, "given": "bias+map"}),
        ("moe_topk_gate_forward", {"given": "mask+image+fixed+random"}),
        ("moe_topk_gate_backward", {"sequences": 1}),
        ("get_fused_mapping", {"alignment": 3, "fill": "uneven"}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_counts_of_experts(name, parameters, device):
    for experts in EXPERTS:
        assert (
            faults_of(name, device, tokens=3, experts=experts, topk=min(experts, 1 + experts % 9), **parameters) == []
        )


def test_sizes_of_groups_and_counts_of_slots(device):
    for size in range(2, 40):
        groups = 2 + size % 7
        assert faults_of("moe_topk_gate", device, tokens=3, experts=groups * size, groups=groups, topk=2) == []
        assert faults_of("normalize_weight", device, tokens=50, topk=size) == []


@pytest.mark.parametrize("name", ["expand_to_fused", "reduce_fused", "reduce_fused_backward"])
def test_widths(name, device):
    for hidden in WIDTHS:
        assert faults_of(name, device, tokens=3, hidden=hidden, experts=4, topk=2, alignment=2, fill="uneven") == []
