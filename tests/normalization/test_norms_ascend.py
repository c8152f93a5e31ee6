"""The norms' bytes beside those of TileKernels 2.1. Its fused cast needs a mutex that the simulator does not model."""

import pytest

from cann_ops_tilelang.evaluation import cases, compare, peer

from ..backends.ascend import kernel_checks as checks

HIDDEN = 4096
SUMMED_BY_PYTORCH = {"norm_forward": 0, "norm_backward": checks.ALL_CORES * HIDDEN * 4 + HIDDEN * 2}


@pytest.mark.sweep
@pytest.mark.parametrize("name", SUMMED_BY_PYTORCH)
def test_bytes_beside_tile_kernels(name, capsys):
    pytest.importorskip("tile_kernels")
    operator, arguments = cases.OPERATORS[name], checks.arguments_for(name, tokens=384, hidden=HIDDEN)
    with checks.simulate_on(checks.ALL_CORES) as our_record:
        ours = operator.function(**arguments)
    with checks.simulate_tile_kernels(checks.ALL_CORES) as their_record:
        theirs = peer.twin_of(operator)(**arguments)
    assert all(compare.diff(*pair) < 1e-7 for pair in zip(ours, theirs, strict=True))
    row = checks.Row(name, f"384x{HIDDEN}", checks.ALL_CORES, checks.Cost.of(our_record), checks.Cost.of(their_record))
    with capsys.disabled():
        print(f"\n{row}")
    assert row.ours.gm_bytes + SUMMED_BY_PYTORCH[name] <= checks.MOST_BYTES * row.theirs.gm_bytes
