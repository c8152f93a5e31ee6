import sys

import pytest
import torch
from typer.testing import CliRunner

import cann_ops_tilelang as ops
from cann_ops_tilelang import nn
from cann_ops_tilelang.backends import dry_run
from cann_ops_tilelang.cli import app
from cann_ops_tilelang.evaluation import benchmark, cases, coverage, targets
from cann_ops_tilelang.evaluation.case import Model
from cann_ops_tilelang.evaluation.cast_options import parse_cast
from cann_ops_tilelang.nn import functional

WIDTH, CPU = 256, torch.device("cpu")
ONE_KERNEL = "expand_to_mhc_forward", "--width", WIDTH
CASTS = [
    *coverage.DEFAULT_CASTS,
    "token:fmt=e2m1,group=32,scales=packed-col,stochastic=true",
    "token:source=e2m1:packed,x_block=1x32",
    "block:block=32x32,scales=round-col",
    "channel:height=32,scales=packed,source=e4m3:round,x_group=32",
    "lossless:block=1x128,scales=packed-col,x_scales=packed-col",
    "mx:axis=-2,scale_alg=2,dst_type_max=7,round_mode=round",
]

# None of these runs a kernel, so all belong to the default run.
each_target = pytest.mark.parametrize("target", ["cpu", "ascend-sim", "cuda-sim"])

SERVER = """
import sys, torch, cann_ops_tilelang as ops
for tokens in (1, 16, 8192):
    x = torch.ones(tokens, 256, dtype=torch.bfloat16, requires_grad=True)
    ops.nn.functional.mhc_expand(x).sum().backward()
    assert (x.grad == 4).all()
print("tilelang" in sys.modules)
ops.nn.functional.mhc_expand(x, 5)
"""


def warmup(*arguments):
    return CliRunner().invoke(app, ["warmup", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPS_TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run_every_layer(tokens, streams, dtype):
    x = torch.zeros(1, tokens, WIDTH, dtype=dtype, requires_grad=True)
    connection, residual = nn.HyperConnection(WIDTH, streams, learned_norm=True), functional.mhc_expand(x, streams)
    kv = torch.zeros(1, tokens, streams + 1, WIDTH, dtype=dtype)
    for has_residual in (True, False):
        residual = nn.EngramGate(WIDTH, streams, residual=has_residual)(residual, kv)
    post, comb, layer_input = connection(residual)
    residual = connection.post(layer_input, residual, post, comb)
    layer_input = connection.apply_mix(residual, connection.mixes(residual)[0])
    nn.NgramEmbedding(16, 11).indices(torch.zeros(1, tokens, dtype=torch.int64))
    results = [functional.fake_quantize(layer_input, fmt) for fmt in ("e4m3", "mxfp8", "mxfp4")]
    results += [functional.fake_quantize(x[0], "e4m3", (128, 128)), nn.HyperHead(WIDTH, streams)(residual)]
    if torch.is_grad_enabled():
        torch.autograd.backward(results, results)


@each_target
@pytest.mark.parametrize(
    ("streams", "dtype"), [(4, "bf16"), pytest.param(1, "fp32", marks=pytest.mark.level(1))], ids=str
)
def test_the_layers_need_no_other_kernel_at_any_token_count(target, streams, dtype):
    model = Model([WIDTH], [streams], [dtype], casts=list(map(parse_cast, coverage.DEFAULT_CASTS)))
    for trains in (False, True):
        operators = coverage.select(backward=trains, backend=targets.backend_of(target))
        with targets.running_on(target):
            kernels, refusals = coverage.needs(coverage.calls(operators, model), CPU)
            with torch.set_grad_enabled(trains), dry_run.listing() as launched:
                for tokens in (1, 16, 2049):
                    run_every_layer(tokens, streams, {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype])
        assert (list(map(str, set(launched) - set(kernels))), refusals) == ([], [])
        assert any("backward" in definition.function for definition in kernels) == trains


@each_target
@pytest.mark.level(1)
def test_the_operators_need_no_other_kernel_at_any_token_count(target):
    operators = coverage.select(backend=targets.backend_of(target))
    calls = coverage.calls(operators, Model([WIDTH], casts=list(map(parse_cast, CASTS))))
    resized = (benchmark.with_tokens(case, tokens) for case in calls for tokens in (0, 2, 16, 129, 1025))
    with targets.running_on(target):
        kernels, refusals = coverage.needs(calls, CPU)
        others = coverage.needs({case.id: case for case in resized}.values(), CPU).kernels
    assert ([case.id for definition, case in others.items() if definition not in kernels], refusals) == ([], [])


@pytest.mark.parametrize(
    ("cast", "tokens"),
    [
        ("token:group=32,scales=round-col", 2048),  # its scales are reordered
        ("block:block=2x32,scales=round-col", 4096),
        ("block:block=8x32,scales=round-col", 16384),
        ("channel:height=1024,source=e4m3:round", 1024),  # its input is decoded first
    ],
)
def test_the_ways_that_only_large_casts_take_are_warmed(cast, tokens):
    calls = coverage.calls(coverage.select(["quant"]), Model([WIDTH], casts=[parse_cast(cast)]))
    large = coverage.needs([benchmark.with_tokens(case, tokens) for case in calls], CPU).kernels
    assert {"reorder", "dequantize"} & {definition.function for definition in large}
    assert set(large) <= set(coverage.needs(calls, CPU).kernels)


def test_every_operator_is_warmed_by_default():
    assert {
        case.operator
        for case in coverage.calls(
            coverage.select(), Model([WIDTH], casts=list(map(parse_cast, coverage.DEFAULT_CASTS)))
        )
    } == {*cases.operators()}


@each_target
def test_a_cast_is_named_by_its_options(target):
    x, flags = torch.zeros(40, WIDTH, dtype=torch.float16), {"round_sf": True, "use_packed_ue8m0": True}
    with targets.running_on(target), dry_run.listing() as launched:
        pair = ops.per_token_cast(x, "e2m1", 32, use_tma_aligned_col_major_sf=True, **flags)
        ops.per_token_cast_back(pair, "fp16", 32)
        ops.dynamic_mx_quant(x.view(2, 20, WIDTH), axis=1, dst_type=torch.float8_e5m2, scale_alg=1)
    casts = "--cast", "token:fmt=e2m1,group=32,scales=packed-col", "--cast", "mx:fmt=e5m2,axis=-2,scale_alg=1"
    listed = warmup("quant", "--width", WIDTH, "--dtype", "fp16", *casts, "--backend", target, "--dry-run").stdout
    assert len(launched) >= 3
    assert [definition for definition in launched if f"{definition} for " not in listed] == []


def test_a_dry_run_builds_nothing(folder):
    assert warmup(*ONE_KERNEL, "--dry-run").stdout.startswith("mhc.cpu.expand.expand_forward(bfloat16, 4) for ")
    assert not folder.exists()


def test_kernels_are_built_once_and_checked_under_the_switch(folder, monkeypatch):
    def summary(switch):
        monkeypatch.setenv("OPS_TILELANG_NO_COMPILE", switch)
        result = warmup(*ONE_KERNEL, "--jobs", 1)
        return result.exit_code, result.stdout.splitlines()[-1].removesuffix(f", in {folder}")

    assert summary("1") == (1, "0 built, 0 already cached, 1 failed")
    assert summary("") == (0, "1 built, 0 already cached, 0 failed")
    assert summary("") == summary("1") == (0, "0 built, 1 already cached, 0 failed")
    # The dry runs had this call's metadata, and must have left no plan without a launch.
    output = torch.zeros(3, 4, WIDTH, dtype=torch.bfloat16)
    ops.expand_to_mhc_forward(torch.ones(3, WIDTH, dtype=torch.bfloat16), output)
    assert output.all()


@pytest.mark.usefixtures("folder")
def test_each_failed_build_is_named(monkeypatch):
    monkeypatch.setenv("CXX", f"""{sys.executable} -S -c 'import sys; sys.exit("-o" in sys.argv and "no space")'""")
    result = warmup(*ONE_KERNEL, "--streams", 2, "--streams", 3, "--jobs", 2)
    assert result.exit_code == 1
    assert all(f"FAILED mhc.cpu.expand.expand_forward(bfloat16, {streams})" in result.stdout for streams in (2, 3))
    assert result.stdout.count("\nno space") == 2


@pytest.mark.level(1)
def test_a_server_runs_from_what_workers_built_and_writes_nothing(folder, python):
    def files():
        return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}

    result = python("-m", "cann_ops_tilelang", "warmup", "expand_to_mhc_backward", *ONE_KERNEL, "--jobs", 4)
    assert (result.returncode, result.stdout) == (0, f"2 built, 0 already cached, 0 failed, in {folder}\n")
    before, server = files(), python("-c", SERVER, OPS_TILELANG_NO_COMPILE="1")
    assert server.stdout == "False\n", server.stderr
    assert "the kernel mhc.cpu.expand.expand_forward(bfloat16, 5) is not in the cache" in server.stderr
    assert files() == before


def test_what_a_back_end_refuses_is_skipped():
    options = "--width", WIDTH, "--streams", 9, "--backend", "ascend-sim", "--dry-run"
    result = warmup("expand_to_mhc_forward", "mhc_sinkhorn_forward", *options)
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 1)
    assert "skipped mhc_sinkhorn_forward: " in result.stderr
    assert warmup("mhc_sinkhorn_forward", *options).exit_code == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--width 0", "Invalid value"),
        ("gate", "no operator or family 'gate'; choose from attention, engram, linear, loss, mhc, "),
        ("--cast row", "must start with one of token, block"),
        ("--cast token:block=1x32", "a token cast has the options fmt, group, "),
        ("--cast block:block=32", "block must be ROWSxCOLUMNS, got '32'"),
        ("--cast token:fmt=e5m2", "fmt must be e4m3 or e2m1"),
        ("--ngram 1x8", "at least 2x1"),
        ("mhc --dtype fp16", "leave no call of mhc"),
        ("per_block_cast --cast token", "leave no call of per_block_cast"),
        ("engram_gate_bwd --forward-only", "leave no call of engram_gate_bwd"),
        ("--width 7 --cast token:fmt=e2m1", "per_token_cast needs an even width for 4-bit codes, got 7"),
        ("dynamic_mx_quant --cast mx:block_size=7", "block_size must"),
    ],
)
def test_bad_input_is_named(arguments, message, folder):
    result = warmup("--width", WIDTH, *arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert not folder.exists()
