"""What is particular to the kernels that mix the streams on Ascend. The operator tests run the case list there."""

import re

import pytest
import torch

from cann_ops_tilelang import mhc
from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.evaluation import cases, compare
from cann_ops_tilelang.evaluation.case import map_tensors, tensors
from cann_ops_tilelang.mhc.ascend import stream_tiling

from ..backends.ascend import kernel_checks as checks

APPLY, APPLY_BACKWARD = "mhc_pre_apply_mix_forward", "mhc_pre_apply_mix_backward"
POST, POST_BACKWARD = "mhc_post_forward", "mhc_post_backward"
RECOMPUTE = "mhc_multilayer_recompute"
BF16, FP32 = torch.bfloat16, torch.float32

# The module, the kernel and the most streams.
KERNELS = {
    APPLY: ("pre_apply_mix", "apply_forward", 32),
    APPLY_BACKWARD: ("pre_apply_mix", "apply_backward", 32),
    POST: ("post", "post_forward", 16),
    POST_BACKWARD: ("post", "post_backward", 16),
    RECOMPUTE: ("multilayer_recompute", "recompute", 16),
}
each_operator = pytest.mark.parametrize("name", KERNELS)


def widest_tile(name, dtype=BF16, streams=4):
    return getattr(stream_tiling, f"{KERNELS[name][1]}_width")(dtype, streams)


def results(name, arguments, cores):
    """Return the outputs of a call on copies of the arguments, and its launch."""
    arguments = map_tensors(lambda _, tensor: tensor.clone(), arguments)
    returned, launch = checks.run(name, arguments, cores)
    return cases.OPERATORS[name].outputs(arguments, returned), launch


@each_operator
def test_too_many_streams_are_refused_before_anything_is_written(name):
    most = KERNELS[name][2]
    arguments = checks.arguments_for(name, tokens=2, hidden=64, streams=most + 1)
    before = {key: tensor.clone() for key, tensor in tensors(arguments)}
    message = f"{name} on Ascend .* at most {most}, got {most + 1}"
    with checks.simulate_on(2) as record, pytest.raises(NotImplementedError, match=message):
        getattr(mhc, name)(**arguments)
    assert not record.launches
    assert all(torch.equal(tensor, before[key]) for key, tensor in tensors(arguments))


@each_operator
@pytest.mark.parametrize("hidden", [1, 63, 65, 129])
def test_the_edges_of_the_registers(name, hidden):
    checks.assert_matches_reference(name, 2, tokens=9, hidden=hidden)


@each_operator
@pytest.mark.parametrize(("tiles", "beyond"), [(1, 0), (1, 1), (3, 77)])
def test_the_edges_of_the_tiles(name, tiles, beyond):
    checks.assert_matches_reference(name, 2, tokens=3, hidden=tiles * widest_tile(name) + beyond)


@each_operator
@pytest.mark.parametrize(
    ("streams", "dtype"),
    [
        pytest.param(5, "fp32", marks=pytest.mark.level(1), id="uneven-passes"),
        *(pytest.param(streams, "bf16", marks=pytest.mark.sweep) for streams in (6, 7, "most")),
    ],
)
@pytest.mark.level(1)
def test_streams_whose_mixes_exceed_the_registers(name, streams, dtype):
    streams = KERNELS[name][2] if streams == "most" else streams
    checks.assert_matches_reference(name, 2, tokens=5, hidden=4099, streams=streams, dtype=dtype)


@each_operator
def test_one_kernel_gives_a_token_the_same_bits_in_any_batch_on_any_cores(name):
    tokens, axis = 9, 1 if name in (POST, POST_BACKWARD) else 0
    arguments = checks.arguments_for(name, tokens=tokens, hidden=widest_tile(name) + 70)

    def last(count, tensor):
        return tensor.narrow(axis, tokens - count, count)

    expected, first_launch = results(name, arguments, 72)
    for count, cores in [(tokens, 1), (4, 3), (1, 71)]:
        actual, launch = results(name, map_tensors(lambda _, tensor, n=count: last(n, tensor), arguments), cores)
        assert launch.source == first_launch.source
        assert launch.counts["cores"] <= cores
        for key, tensor in actual.items():
            assert torch.equal(compare.bits(tensor), compare.bits(last(count, expected[key]))), key


@pytest.mark.parametrize("name", [APPLY_BACKWARD, POST_BACKWARD])
def test_a_nan_left_in_ub_does_not_reach_the_sums_of_a_later_token(name):
    """The first tile is the longer, so the last register of the second runs over what an earlier token left."""
    arguments = checks.arguments_for(name, tokens=4, hidden=widest_tile(name) + 1)
    gradient = arguments["o_grad"] if name == APPLY_BACKWARD else arguments["d_o"][0]
    gradient[0] = torch.nan
    for key, tensor in results(name, arguments, 1)[0].items():
        by_token = tensor if name == APPLY_BACKWARD else tensor[0]
        assert by_token[0].isnan().all(), key
        assert by_token[1:].isfinite().all(), key


def test_the_input_mix_keeps_infinities_and_nans():
    x = torch.zeros(1, 4, 64, dtype=BF16)
    x[0, 1, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    o = torch.empty(1, 64, dtype=BF16)
    checks.run(APPLY, {"x": x, "mix": torch.ones(1, 4), "o": o})
    torch.testing.assert_close(o, x[:, 1], rtol=0, atol=0, equal_nan=True)


GROUP = stream_tiling.RECOMPUTE_LAYERS


@pytest.mark.parametrize(
    ("layers", "outputs", "parameters"),
    [
        *((layers, layers - fewer, {}) for layers in (1, 2, GROUP, GROUP + 1, 2 * GROUP + 3) for fewer in (0, 1)),
        (3, 2, {"hidden": widest_tile(RECOMPUTE) + 1}),
        pytest.param(4, 3, {"streams": 5, "dtype": "fp32"}, marks=pytest.mark.level(1)),
    ],
    ids=str,
)
def test_the_recomputation_equals_the_chain(layers, outputs, parameters):
    shape = {"tokens": 6, "hidden": 77} | parameters
    arguments = checks.arguments_for(RECOMPUTE, layers=layers, outputs=outputs, **shape)
    arguments = map_tensors(lambda _, tensor: tensor.unflatten(0, (2, 3)), arguments)
    residual, pre, layer_outputs, post, comb, layer_inputs, residuals = arguments.values()
    with checks.simulate_on(2) as record:
        mhc.mhc_multilayer_recompute(**arguments)
        assert len(record.launches) == -(-layers // GROUP)
        for layer, layer_input in enumerate(layer_inputs):
            expected = torch.empty_like(layer_input).flatten(0, 1)
            mhc.mhc_pre_apply_mix_forward(residual.flatten(0, 1), pre[layer].flatten(0, 1)[..., 0], expected)
            assert torch.equal(compare.bits(layer_input.flatten(0, 1)), compare.bits(expected))
            if layer < outputs:
                residual = mhc.mhc_post_forward(layer_outputs[layer], residual, post[layer], comb[layer])
                assert torch.equal(compare.bits(residuals[layer]), compare.bits(residual))


def test_a_replay_of_the_recomputation_needs_only_its_arguments_and_the_callers_tensors(monkeypatch):
    """A captured graph keeps a kernel's arguments and runs no Python, so no table may be built beside them."""
    launches, launch = [], ascend.Kernel.__call__
    arguments = checks.arguments_for(RECOMPUTE, tokens=3, hidden=64, layers=GROUP + 2)
    with monkeypatch.context() as patch, checks.simulate_on(2):
        patch.setattr(ascend.Kernel, "__call__", lambda *captured, **_: launches.append(captured))
        mhc.mhc_multilayer_recompute(**arguments)
    own = [tensor for _, tensor in tensors(arguments)]
    passed = {value.data_ptr() for captured in launches for value in captured if torch.is_tensor(value)}
    assert passed <= {tensor.data_ptr() for tensor in own}

    for tensor in own:
        tensor.uniform_(0, 0.25)
    expected = map_tensors(lambda _, tensor: tensor.clone(), arguments)
    with checks.simulate_on(2):
        mhc.mhc_multilayer_recompute(**expected)
        for captured in launches:
            launch(*captured, indirect=own)
    assert all(map(torch.equal, own, dict(tensors(expected)).values()))


@each_operator
def test_offsets_in_global_memory_have_64_bits(name):
    source = checks.run(name, checks.arguments_for(name, tokens=1, hidden=64))[1].source
    offsets = re.findall(r"\(__gm__ uint8_t\*\)\(\(&\(\w+\[(.*?)\]", source)
    assert offsets
    assert all("(int64_t)" in offset and not re.search(r"(?<!int64_t\))\bhidden\b", offset) for offset in offsets)


@pytest.mark.sweep
@checks.each_target
@each_operator
@pytest.mark.parametrize(
    ("dtype", "streams"), [(BF16, 1), (BF16, 4), (BF16, 8), (BF16, "most"), (FP32, 4), (FP32, "most")], ids=str
)
def test_every_kernel_lowers_within_ub(name, dtype, streams, target):
    """The width is a run-time argument, and the buffers are those of the widest tile."""
    module, function, most = KERNELS[name]
    streams = most if streams == "most" else streams
    checks.assert_lowers_within_ub(target, f"mhc.ascend.{module}", function, dtype, streams)


@pytest.mark.sweep
@each_operator
def test_costs_beside_tile_kernels(name, capsys):
    comparison, peer = checks.Comparison(), name.replace("forward", "fwd").replace("backward", "bwd")
    shapes = [(256, 4, 4096, 72), (144, 4, 5120, 72), (300, 4, 7168, 72), (256, 4, 4096, 16)]
    for tokens, streams, hidden, cores in [*shapes, (144, 2, 2560, 72), (144, 8, 1280, 72)]:
        shape = {"tokens": tokens, "streams": streams, "hidden": hidden}
        if name == RECOMPUTE and streams == 2:  # TileKernels' own kernel then has a misaligned buffer
            continue
        if name == RECOMPUTE:
            # The benchmarks' ten layers, and the count at which a second launch costs most.
            for layers, outputs in [(10, 9), (GROUP + 1, GROUP)]:
                label = f"{tokens // 4}x{streams}x{hidden}, {layers} layers"
                shape |= {"tokens": tokens // 4, "layers": layers, "outputs": outputs}
                comparison.measure_case(name, f"mhc.{peer}", label, cores, **shape)
        else:
            comparison.measure_case(name, f"mhc.{peer}", f"{tokens}x{streams}x{hidden}", cores, **shape)
    comparison.conclude(capsys)
