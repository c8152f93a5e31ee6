"""What is particular to the steps from logits to mixes on Ascend, in the simulator."""

import pytest
import torch

from cann_ops_tilelang import mhc, simulate
from cann_ops_tilelang.evaluation import cases, compare
from cann_ops_tilelang.mhc.ascend import mix_tiling

from ..backends.ascend import kernel_checks as checks

NORM, NORM_BACKWARD = "mhc_reduce_partials_and_rmsnorm_forward", "mhc_reduce_partials_and_rmsnorm_backward"
SPLIT, SPLIT_BACKWARD = "mhc_pre_split_mixes_forward", "mhc_pre_split_mixes_backward"
SINKHORN, SINKHORN_BACKWARD = "mhc_sinkhorn_forward", "mhc_sinkhorn_backward"
FUSED = "mhc_pre_big_fuse"
STEPS = (NORM, NORM_BACKWARD, SPLIT, SPLIT_BACKWARD, SINKHORN, SINKHORN_BACKWARD)
WITH_STREAMS = (SPLIT, SPLIT_BACKWARD, SINKHORN, SINKHORN_BACKWARD, FUSED)
BF16, FP32 = torch.bfloat16, torch.float32


def shape(name, **parameters):
    """Give the fused operator, which alone has one, a width unless there is one."""
    return {"hidden": 64, **parameters} if name == FUSED else parameters


def edge(name, level=0, **parameters):
    label = "-".join([name, *(f"{key}={value}" for key, value in parameters.items())])
    marks = {0: (), 1: pytest.mark.level(1), "sweep": pytest.mark.sweep}[level]
    return pytest.param(name, shape(name, **parameters), id=label, marks=marks)


def run(name, arguments, cores=checks.ALL_CORES):
    """Return an operator's first launch, which does the work on tokens."""
    with checks.simulate_on(cores) as record:
        getattr(mhc, name)(**arguments)
    return record.launches[0]


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        *((name, {"streams": 9}, "at most 8, got 9") for name in WITH_STREAMS),
        *((name, {"logits": 6145}, "logit count of at most 6144, got 6145") for name in (NORM, NORM_BACKWARD)),
        (SINKHORN_BACKWARD, {"repeat": 190}, "at most 189 for the gradient with 4 streams, got 190"),
        (SINKHORN_BACKWARD, {"repeat": 101, "streams": 8}, "at most 100 for the gradient with 8 streams, got 101"),
    ],
)
def test_what_is_beyond_a_limit_is_refused_before_anything_is_written(name, parameters, message):
    arguments = checks.arguments_for(name, **shape(name, tokens=2, **parameters))
    outputs = [arguments[output].fill_(7) for output in cases.OPERATORS[name].writes]
    with simulate("ascend"), pytest.raises(NotImplementedError, match=f"{name} on Ascend .*{message}"):
        getattr(mhc, name)(**arguments)
    assert all((output == 7).all() for output in outputs)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *(edge(name, tokens=tokens) for name in (NORM, NORM_BACKWARD) for tokens in (63, 64, 512, 513)),
        *(edge(name, tokens=130, logits=logits) for name in (NORM, NORM_BACKWARD) for logits in (1, 2, 8, 80, 97)),
        *(edge(name, tokens=5, logits=mix_tiling.NORM_ELEMENTS) for name in (NORM, NORM_BACKWARD)),
        *(edge(NORM, 1, tokens=1100, logits=logits, splits=splits) for logits, splits in [(24, 2), (3, 16)]),
        *(edge(name, tokens=tokens) for name in (SPLIT, SPLIT_BACKWARD) for tokens in (15, 16, 17, 256, 257, 1025)),
        *(edge(name, tokens=tokens) for name in (SINKHORN, SINKHORN_BACKWARD) for tokens in (15, 16, 17, 64, 193)),
        edge(SINKHORN, tokens=17, repeat=300),
        edge(SINKHORN_BACKWARD, tokens=17, repeat=2),
        edge(SINKHORN_BACKWARD, tokens=17, repeat=mix_tiling.max_rounds(4), spread=4),
        *(edge(FUSED, tokens=tokens) for tokens in (31, 32, 33, 97)),
        *(edge(FUSED, tokens=3, hidden=hidden) for hidden in (1, 65, 20001)),
        *(edge(FUSED, tokens=3, hidden=mix_tiling.fused_width(BF16, 4) + more) for more in (0, 1)),
        edge(FUSED, 1, tokens=5, hidden=7168, dtype="fp32"),
        *(edge(name, 1, tokens=300, streams=3) for name in WITH_STREAMS),
        *(edge(name, 1, tokens=40, streams=3, eps=0) for name in (SINKHORN, SINKHORN_BACKWARD)),
        *(edge(name, 1, tokens=40, streams=3, shift=-200) for name in (SINKHORN, SINKHORN_BACKWARD)),
        *(edge(name, "sweep", tokens=600, streams=streams) for name in WITH_STREAMS for streams in (1, 2, 7, 8)),
        edge(SINKHORN_BACKWARD, "sweep", tokens=17, streams=8, repeat=mix_tiling.max_rounds(8)),
    ],
)
def test_the_edges_of_the_tiles(name, parameters):
    checks.assert_matches_reference(name, 2, **parameters)


def token_axis(value, tokens):
    return value.shape.index(tokens) if torch.is_tensor(value) and tokens in value.shape else None


@pytest.mark.parametrize("name", [*STEPS, FUSED])
def test_one_kernel_gives_a_token_the_same_bits_in_any_batch_on_any_cores(name):
    tokens = 300
    arguments = checks.arguments_for(name, **shape(name, tokens=tokens))
    axes = {key: token_axis(value, tokens) for key, value in arguments.items()}
    outputs = [output for output in cases.OPERATORS[name].writes if axes[output] is not None]
    source = run(name, arguments).source
    expected = {output: compare.bits(arguments[output]).clone() for output in outputs}
    for first, cores in [(0, 1), (1, 3), (133, 7), (tokens - 1, 71)]:
        last = {
            key: value if axes[key] is None else value.narrow(axes[key], first, tokens - first)
            for key, value in arguments.items()
        }
        for output in outputs:
            last[output].fill_(torch.nan)
        launch = run(name, last, cores)
        assert launch.source == source
        assert launch.counts["cores"] <= cores
        assert all(torch.equal(compare.bits(last[output]), expected[output][first:]) for output in outputs)


@pytest.mark.parametrize(
    ("name", "key"), [(SINKHORN, "comb_res_mix"), (SINKHORN_BACKWARD, "x"), (FUSED, "gemm_out_mul")]
)
def test_a_nan_stays_in_its_token(name, key):
    arguments = checks.arguments_for(name, **shape(name, tokens=17))
    arguments[key].select(token_axis(arguments[key], 17), 5).fill_(torch.nan)
    run(name, arguments, cores=1)
    for output in cases.OPERATORS[name].writes:
        assert arguments[output].isnan().flatten(1).any(1).nonzero().tolist() == [[5]]


def test_the_parameter_gradients_repeat_bit_for_bit():
    arguments = checks.arguments_for(SPLIT_BACKWARD, tokens=1500)
    sums = arguments["mhc_scale_grad"], arguments["mhc_base_grad"]
    assert run(SPLIT_BACKWARD, arguments).counts["cores"] > 1
    expected = compare.bits(torch.cat(sums))
    for total in sums:
        total.fill_(torch.nan)
    run(SPLIT_BACKWARD, arguments)
    assert torch.equal(compare.bits(torch.cat(sums)), expected)


KERNELS = [
    *(("rmsnorm", "rmsnorm_forward", is_split) for is_split in (False, True)),
    ("rmsnorm", "rmsnorm_backward"),
    ("split_gradient", "add_partials"),
    *(
        (*kernel, streams)
        for kernel in [
            ("split", "split_forward"),
            ("split_gradient", "split_backward"),
            ("sinkhorn", "sinkhorn_forward"),
            ("sinkhorn", "sinkhorn_backward"),
            ("pre_big_fuse", "big_fuse", BF16),
        ]
        for streams in (1, 2, 3, 4, 8)
    ),
    *(("pre_big_fuse", "big_fuse", FP32, streams) for streams in (4, 8)),
]


@pytest.mark.sweep
@checks.each_target
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: "-".join(map(str, kernel[1:])))
def test_every_kernel_lowers_within_ub(kernel, target):
    """Widths and rounds are run-time arguments, and the buffers are those of the largest."""
    module, *definition = kernel
    checks.assert_lowers_within_ub(target, f"mhc.ascend.{module}", *definition)


def measure_split_backward(comparison, tokens, cores):
    """TileKernels' backward takes `mhc_base` in place of `pre_layer_mix` and `mhc_pre_eps`."""
    ours = checks.arguments_for(SPLIT_BACKWARD, tokens=tokens)
    theirs = {key: value for key, value in ours.items() if key not in ("pre_layer_mix", "mhc_pre_eps")}
    comparison.measure(
        SPLIT_BACKWARD,
        f"{tokens}x24",
        lambda: mhc.mhc_pre_split_mixes_backward(**ours),
        lambda tk: tk.mhc.mhc_pre_split_mixes_bwd(**theirs, mhc_base=torch.zeros(24)),
        cores,
    )


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*STEPS, FUSED])
def test_costs_beside_tile_kernels(name, capsys):
    """TileKernels loads some parameters on SIMT threads. All of its arithmetic here is counted."""
    comparison = checks.Comparison(ignore_their_simt=True)
    if name == FUSED:
        for tokens, hidden, cores in [(256, 4096, 72), (300, 7168, 72), (256, 4096, 16)]:
            comparison.measure_case(
                name, f"mhc.{name}_fwd", f"{tokens}x4x{hidden}", cores, tokens=tokens, hidden=hidden
            )
    elif name == SPLIT_BACKWARD:
        for tokens, cores in [(512, 72), (8192, 72), (512, 16)]:
            measure_split_backward(comparison, tokens, cores)
    else:
        peer_name = name.replace("forward", "fwd").replace("backward", "bwd")
        for tokens, cores in [(512, 72), (8192, 72), (512, 16)]:
            comparison.measure_case(name, f"mhc.{peer_name}", f"{tokens}x4", cores, tokens=tokens)
    comparison.conclude(capsys)


@pytest.mark.sweep
@pytest.mark.xfail(strict=True, raises=AssertionError, reason="the contract moves 80 floats a token, TileKernels' 76")
@pytest.mark.parametrize(("tokens", "cores"), [(8192, 16), (32768, 72)])
def test_costs_beside_tile_kernels_of_a_long_split_backward(tokens, cores, capsys):
    """With many tokens for each core the ratio of the bytes tends to 1.053, whatever the kernel."""
    comparison = checks.Comparison(ignore_their_simt=True)
    measure_split_backward(comparison, tokens, cores)
    comparison.conclude(capsys)
