"""TileKernels' Ascend kernels, written for the hardware, must run without a fault and match their references."""

import importlib

import pytest
import torch

from .tile_kernels_simulation import simulate_tile_kernels

pytestmark = pytest.mark.sweep

CORES = 8
STREAMS = 4
EPS = 1e-6
PACKED = {"round_sf": True, "use_packed_ue8m0": True}
COLUMNS = {**PACKED, "use_tma_aligned_col_major_sf": True}


@pytest.fixture
def tk():
    tile_kernels = pytest.importorskip("tile_kernels", reason="calibration needs TileKernels 2.1 (tile_kernels)")
    torch.manual_seed(0)
    with simulate_tile_kernels(CORES) as record:
        yield tile_kernels
    assert record.launches


def reference(module):
    return importlib.import_module(f"tile_kernels.torch.{module}")


def bf16(*shape):
    return torch.randn(shape).bfloat16()


def spread(rows, columns, dtype):
    """Return rows of very different sizes."""
    return (torch.randn(rows, columns) * torch.randn(rows, 1).mul(2).exp()).to(dtype)


def nan_like(*tensors):
    return [torch.full_like(tensor, torch.nan) for tensor in tensors]


def gradients(function, inputs, *output_gradients):
    """Differentiate in fp32, whatever the inputs' types."""
    leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    pairs = zip(outputs, output_gradients, strict=True)
    return torch.autograd.grad(sum((out.float().flatten() * grad.flatten()).sum() for out, grad in pairs), leaves)


def assert_same_bytes(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        assert got.shape == want.shape
        assert torch.equal(got.flatten().contiguous().view(torch.uint8), want.flatten().contiguous().view(torch.uint8))


def assert_close(actual, expected):
    """Allow one bf16 step, or 1e-5, of each tensor's largest element."""
    for got, want in zip(actual, expected, strict=True):
        tolerance = (2**-7 if got.dtype == torch.bfloat16 else 1e-5) * want.abs().max().item()
        torch.testing.assert_close(got.double().flatten(), want.double().flatten(), rtol=0, atol=tolerance)


def test_engram_fused_weight(tk):
    hidden, embed = bf16(STREAMS, 2048), bf16(STREAMS, 2048)
    assert_same_bytes([tk.engram.fused_weight(hidden, embed)], [hidden.float() * embed.float()])


def test_engram_gate_forward(tk):
    x, kv, hidden, embed = bf16(37, STREAMS, 4096), bf16(37, STREAMS + 1, 4096), bf16(4, 4096), bf16(4, 4096)
    actual = tk.engram.engram_gate_fwd(x, kv, hidden.float() * embed.float(), EPS, EPS)
    assert_close(actual, reference("engram").engram_gate_ref(x, kv, hidden, embed, EPS, EPS, True))


def test_engram_gate_backward(tk):
    x, kv, hidden, embed = bf16(21, STREAMS, 4096), bf16(21, STREAMS + 1, 4096), bf16(4, 4096), bf16(4, 4096)
    grad = bf16(*x.shape)
    gate = reference("engram").engram_gate_ref
    saved = [tensor.contiguous() for tensor in gate(x, kv, hidden, embed, EPS, EPS, True)[1:]]
    actual = tk.engram.engram_gate_bwd(grad, x, kv, hidden.float() * embed.float(), *saved, EPS)
    assert_close(actual[:2], gradients(lambda x, kv: gate(x, kv, hidden, embed, EPS, EPS, True)[0], [x, kv], grad))


def test_engram_weight_gradient_reduction(tk):
    partials, hidden, embed = torch.randn(6, STREAMS, 2048), bf16(STREAMS, 2048), bf16(STREAMS, 2048)
    grads = [torch.randn(STREAMS, 2048), torch.randn(STREAMS, 2048)]
    expected = [grads[0] + partials.sum(0) * embed, grads[1] + partials.sum(0) * hidden]
    tk.engram.grad_w_reduce(partials, hidden, embed, *grads)
    assert_close(grads, expected)


def test_engram_hash(tk):
    tokens = torch.randint(10**5, (333, 3), dtype=torch.int32)
    sizes = torch.randint(10**5, 10**6, (2, 2, 8), dtype=torch.int32)
    arguments = tokens, torch.randint(10**5, (2, 3)), sizes, reference("engram").make_offsets(sizes)
    assert_same_bytes([tk.engram.engram_hash(*arguments)], [reference("engram").engram_hash_ref(*arguments)])


def test_engram_sinkhorn_momentum(tk):
    grad, momentum = bf16(75 * 256), torch.randn(75 * 256)
    expected_momentum = momentum.clone()
    expected = reference("engram").engram_sinkhorn_momentum_update_ref(grad, expected_momentum, 0.9)
    assert_close(
        [tk.engram.engram_sinkhorn_momentum_update(grad, momentum, 0.9), momentum], [expected, expected_momentum]
    )


def test_engram_sinkhorn_step_and_finalize(tk):
    matrix, rows, columns = torch.randn(203, 256), torch.rand(203) + 0.5, torch.rand(256) + 0.5
    expected_rows, expected_squares, squares = rows.clone(), torch.empty(256), torch.empty(256)
    expected = reference("engram").engram_sinkhorn_step_ref(matrix, expected_rows, columns, expected_squares, EPS)
    norms, partials = tk.engram.engram_sinkhorn_step(matrix, rows, columns, EPS)
    tk.engram.engram_sinkhorn_step_reduce(partials, squares)
    assert_close([norms, rows, squares], [expected, expected_rows, expected_squares])
    arguments = matrix, rows, columns, EPS, 0.5
    assert_close(
        [tk.engram.engram_sinkhorn_finalize(*arguments)], [reference("engram").engram_sinkhorn_finalize_ref(*arguments)]
    )


def test_mhc_expand(tk):
    x, grad = bf16(19, 1280), bf16(19, STREAMS, 1280)
    expanded, x_grad = nan_like(grad, x)
    tk.mhc.expand_to_mhc_fwd(x, expanded)
    tk.mhc.expand_to_mhc_bwd(grad, x_grad)
    assert_same_bytes([expanded], [reference("mhc").expand_to_mhc_ref(x, STREAMS)])
    assert_close([x_grad], [grad.float().sum(1)])


def test_mhc_head_compute_mix(tk):
    inputs, grad = [torch.randn(301, STREAMS), torch.randn(1), torch.randn(STREAMS)], torch.randn(301, STREAMS)
    output, mix_grad = nan_like(grad, grad)
    partials = torch.zeros(CORES, 1), torch.zeros(CORES, STREAMS)
    tk.mhc.mhc_head_compute_mix_fwd(*inputs, output, 0.01)
    tk.mhc.mhc_head_compute_mix_bwd(grad, *inputs, mix_grad, *partials, CORES)

    def head(*inputs):
        return reference("mhc").mhc_head_compute_mix_ref(*inputs, 0.01)

    assert_close([output, mix_grad, *(p.sum(0) for p in partials)], [head(*inputs), *gradients(head, inputs, grad)])


def test_mhc_sinkhorn(tk):
    x, grad = torch.randn(2, 101, STREAMS, STREAMS)
    output, x_grad = nan_like(x, x)
    tk.mhc.mhc_sinkhorn_fwd(x, output, 10, EPS)
    tk.mhc.mhc_sinkhorn_bwd(grad, x, x_grad, 10, EPS)
    sinkhorn = reference("mhc").sinkhorn_normalize_ref
    assert_close([output, x_grad], [sinkhorn(x), *gradients(sinkhorn, [x], grad)])


def test_mhc_post(tk):
    inputs = bf16(1, 19, 1280), bf16(1, 19, STREAMS, 1280), torch.randn(1, 19, 4, 1), torch.randn(1, 19, 4, 4)
    grad, post = bf16(1, 19, STREAMS, 1280), reference("mhc").mhc_post_ref
    assert_close([tk.mhc.mhc_post_fwd(*inputs)], [post(*inputs)])
    assert_close(tk.mhc.mhc_post_bwd(*inputs, grad), gradients(post, inputs, grad))


def test_mhc_pre_apply_mix(tk):
    x, mix, grad = bf16(19, STREAMS, 1280), torch.randn(19, STREAMS), bf16(19, 1280)
    (output,), x_grad = nan_like(grad), torch.zeros_like(x)
    tk.mhc.mhc_pre_apply_mix_fwd(x, mix, output)
    mix_grad = tk.mhc.mhc_pre_apply_mix_bwd(grad, x, mix, x_grad)
    apply, inputs = reference("mhc").mhc_pre_apply_mix_ref, [x, mix[..., None]]
    assert_close([output, x_grad, mix_grad], [apply(*inputs), *gradients(apply, inputs, grad)])


def test_mhc_pre_split_mixes(tk):
    inputs = torch.randn(101, 24), torch.randn(3), torch.randn(24)
    grads = [torch.randn(101, width) for width in (4, 4, 16)]
    outputs, input_grads = nan_like(*grads), nan_like(*inputs)
    tk.mhc.mhc_pre_split_mixes_fwd(*inputs, *outputs, 2.0, 0.01)
    tk.mhc.mhc_pre_split_mixes_bwd(*grads, inputs[0], outputs[1], *inputs[1:], *input_grads, 2.0)

    def split(mixes, scale, base):
        return reference("mhc").mhc_pre_split_mixes_ref(mixes[None], scale, base, STREAMS, 2.0, 0.01)

    assert_close([*outputs, *input_grads], [*split(*inputs), *gradients(split, inputs, *grads)])


def test_mhc_pre_big_fuse(tk):
    products, squares = 4 * torch.randn(1, 21, 24), 5000 + 500 * torch.rand(1, 21)
    scale, base, residual = torch.randn(3), torch.randn(24), bf16(21, STREAMS, 1280)
    outputs = nan_like(torch.empty(21, 4), torch.empty(21, 16), bf16(21, 1280))
    tk.mhc.mhc_pre_big_fuse_fwd(products, squares, scale, base, residual, *outputs, EPS, EPS, EPS, 2.0, 10, 1)
    mhc = reference("mhc")
    mixes = products.sum(0) * (squares.sum(0) / residual[0].numel() + EPS).rsqrt()[:, None]
    pre, post, comb = mhc.mhc_pre_split_mixes_ref(mixes[None], scale, base, STREAMS, 2.0, EPS)
    assert_close(outputs, [post, mhc.sinkhorn_normalize_ref(comb), mhc.mhc_pre_apply_mix_ref(residual[None], pre)])


def test_mhc_norm_weight_merge(tk):
    fn, weight, grad = torch.randn(24, 2560), torch.randn(2560), torch.randn(24, 2560)
    (merged,), grads = nan_like(fn), [torch.zeros_like(fn), torch.zeros_like(weight)]
    tk.mhc.mhc_fn_normw_merge_fwd(fn, weight, merged)
    tk.mhc.mhc_fn_normw_merge_bwd(fn, weight, grad, *grads)
    assert_close([merged, *grads], [fn * weight, *gradients(torch.mul, [fn, weight], grad)])


def test_mhc_partial_reduction_and_norm(tk):
    products, squares, grad = torch.randn(2, 77, 1, 24), 2000 + 500 * torch.rand(2, 77, 1), torch.randn(77, 24)
    sums = [products.sum(0), squares.sum(0)]
    outputs, grads = nan_like(*sums, grad), nan_like(*sums)
    tk.mhc.mhc_reduce_partials_and_rmsnorm_fwd(products, squares, *outputs, 5120, EPS, 2)
    tk.mhc.mhc_reduce_partials_and_rmsnorm_bwd(grad, *sums, *grads, 5120, EPS)

    def norm(product, square):
        return product * (square / 5120 + EPS).rsqrt()[..., None]

    assert_close([*outputs, *grads], [*sums, norm(*sums), *gradients(norm, sums, grad)])


def test_mhc_multilayer_recompute(tk):
    residual, mhc = bf16(1, 19, STREAMS, 1280), reference("mhc")
    pres, posts, combs = (list(torch.rand(2, 1, 19, STREAMS, width)) for width in (1, 1, STREAMS))
    layer_outputs = list(bf16(2, 1, 19, 1280))
    layer_inputs, residuals = nan_like(*layer_outputs), nan_like(residual, residual)
    tk.mhc.mhc_multilayer_recompute(residual, pres, layer_outputs, posts, combs, layer_inputs, residuals)
    for layer, before in enumerate([residual, residuals[0]]):
        after = mhc.mhc_post_ref(layer_outputs[layer], before, posts[layer], combs[layer])
        assert_close([layer_inputs[layer], residuals[layer]], [mhc.mhc_pre_apply_mix_ref(before, pres[layer]), after])


CASTS = [
    pytest.param("e4m3", torch.bfloat16, COLUMNS, id="e4m3-bf16-columns"),
    pytest.param("e4m3", torch.float32, {}, id="e4m3-fp32-exact-scales"),
    pytest.param("e2m1", torch.bfloat16, PACKED, id="e2m1-bf16-packed"),
    pytest.param("e2m1", torch.float32, {"round_sf": True}, id="e2m1-fp32-rounded"),
]


@pytest.mark.parametrize(("fmt", "dtype", "options"), CASTS)
def test_per_block_cast(tk, fmt, dtype, options):
    x = spread(128, 512, dtype)
    expected = reference("cast").cast(x, fmt, (32, 32), **options)
    assert_same_bytes(tk.quant.per_block_cast(x, fmt, (32, 32), **options), expected)


@pytest.mark.parametrize(("fmt", "dtype", "options"), CASTS)
def test_per_token_cast_and_its_inverse(tk, fmt, dtype, options):
    x, casts = spread(37, 1024, dtype), reference("cast")
    quantized, expected = tk.quant.per_token_cast(x, fmt, 32, **options), casts.cast(x, fmt, (1, 32), **options)
    assert_same_bytes(quantized, expected)
    assert_same_bytes(
        [tk.quant.per_token_cast_back(quantized, "bf16", 32)], [casts.cast_back(expected, "bf16", (1, 32))]
    )


@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
def test_per_token_round_trip_in_place(tk, fmt):
    x, casts = spread(37, 1024, torch.bfloat16), reference("cast")
    expected = casts.cast_back(casts.cast(x, fmt, (1, 32), round_sf=True), "bf16", (1, 32))
    tk.quant.per_token_cast_and_cast_back(x, fmt, 32, round_sf=True)
    assert_same_bytes([x], [expected])


@pytest.mark.parametrize("requantize", [False, True])
def test_per_channel_cast(tk, requantize):
    x, cast = spread(128, 512, torch.bfloat16), reference("cast").cast
    if requantize:
        x = cast(x, "e4m3", (1, 32), round_sf=True)
    actual = tk.quant.per_channel_cast(x, "e4m3", 32, round_sf=True, num_per_channels=32 if requantize else None)
    assert_same_bytes(actual, cast(x, "e4m3", (32, 1), x_block_size=(1, 32) if requantize else None, round_sf=True))


def test_lossless_cast(tk):
    casts = reference("cast")
    x = casts.cast(torch.randn(128, 512), "e2m1", (1, 32), round_sf=True)
    result = tk.quant.per_block_cast_lossless(x, "e4m3", (1, 32), (32, 32), round_sf=True)
    assert torch.equal(casts.cast_back(result, "fp32", (32, 32)), casts.cast_back(x, "fp32", (1, 32)))


def test_stochastic_cast_picks_a_neighbour(tk):
    x = torch.randn(40 * 256)
    rounded = tk.quant.cast(x, torch.bfloat16, stochastic_rounding=True)
    steps = (rounded.float().view(torch.int32) >> 16) - (x.view(torch.int32) >> 16)
    assert steps.unique().tolist() == [0, 1]


def test_swiglu_forward(tk):
    x, counts = 2 * bf16(37, 2048), torch.zeros(4, dtype=torch.int64)
    expected_counts = counts.clone()
    expected = reference("swiglu").swiglu_forward(x, clamp_value=3.0, clamped_count=expected_counts)
    assert_close([tk.quant.swiglu_forward(x, "bf16", clamp_value=3.0, clamped_count=counts)], [expected])
    assert counts.tolist() == expected_counts.tolist()


def test_swiglu_backward(tk):
    x, grad = bf16(37, 2048), bf16(37, 1024)
    expected = gradients(lambda x: torch.nn.functional.silu(x[:, :1024]) * x[:, 1024:], [x], grad)
    assert_close(tk.quant.swiglu_backward(x, grad, "bf16")[:1], expected)


def test_norm(tk):
    x, weight, grad, norm = bf16(37, 1024), bf16(1024), bf16(37, 1024), reference("norm")
    expected, rstd, _ = norm.norm_forward_ref(x, weight, EPS)
    assert_close(tk.quant.norm_forward(x, weight, EPS)[:1], [expected])
    assert_close(tk.quant.norm_backward(grad, x, weight, rstd), norm.norm_backward_ref(grad, x, weight, rstd))
