"""`QuantizedLinear` and `QuantizedExperts`."""

import copy
import pickle

import pytest
import torch
from torch.nn.functional import linear, silu

from cann_ops_tilelang import checkpoint, nn

from ..checkpoint import models
from ..checkpoint.models import SCHEMES

BF16, LEVEL_2 = torch.bfloat16, pytest.mark.level(2)
# Each scheme has its own kernels, which take seconds to build.
PRODUCTS = ["fp8-block", "nvfp4", pytest.param("mxfp8", marks=LEVEL_2), pytest.param("mxfp4", marks=LEVEL_2)]


def plain(rows=96, columns=64, bias=True):
    layer = torch.nn.Linear(columns, rows, bias, dtype=BF16)
    layer.weight.data = models.weight(rows, columns)
    return layer


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    assert (actual.double() - expected.double()).norm() <= tolerance * expected.double().norm() > 0


def stored(layer):
    state = layer.state_dict()
    return {name: (each.dtype, each.shape, each.view(torch.uint8).tolist()) for name, each in state.items()}


def codes(layer):
    return {name: each for name, each in stored(layer).items() if "bias" not in name}


def mixture(scheme, width=96, **options):
    """Return a layer of five experts, and their plain weights."""
    layer = nn.QuantizedExperts(5, 64, width, True, scheme=scheme, **options)
    state, weights = dict(layer.named_parameters()), []
    for name in [f"{expert}.{part}_proj" for expert in range(5) for part in ("gate", "up", "down")]:
        one = nn.QuantizedLinear.from_linear(
            plain(*(64, width) if "down" in name else (width, 64), bias=False), scheme, **options
        )
        state |= one.state_dict(prefix=f"{name}.")
        weights.append(one.dequantize())
    layer.load_state_dict(state)
    for bias in layer.parameters():
        torch.nn.init.normal_(bias, std=0.1)
    return layer, [weights[first : first + 3] for first in range(0, 15, 3)]


def routing(tokens=7):
    """No token takes expert 3, and 5 is none."""
    index = torch.tensor([[4, 0], [1, 2], [5, 1], [0, 4], [2, 2], [5, 5], [1, 0]])[:tokens]
    return torch.randn(tokens, 64).requires_grad_(), index, torch.rand(tokens, 2).requires_grad_()


@pytest.mark.parametrize(
    ("scheme", "options"), [*((scheme, {}) for scheme in SCHEMES), ("fp8-block", {"scale_fmt": "ue8m0", "block": 128})]
)
@pytest.mark.parametrize("largest", [None, torch.finfo(BF16).max])
def test_a_layer_has_the_converters_tensors(scheme, options, largest, tmp_path):
    source = plain(160, 256)
    if largest:
        source.weight.data[3, 5] = largest
    models.save(tmp_path / "source", source.state_dict(prefix="layers.0.up."))
    checkpoint.quantize(tmp_path / "source", tmp_path / "target", scheme, **options)
    checkpoint.dequantize(tmp_path / "target", tmp_path / "back")
    written = {name.removeprefix("layers.0.up."): each for name, each in models.load(tmp_path / "target").items()}

    layer = nn.QuantizedLinear.from_linear(source, scheme, **options)
    assert stored(layer) == stored(type("File", (), {"state_dict": lambda: written}))
    assert torch.equal(layer.dequantize(BF16), models.load(tmp_path / "back")["layers.0.up.weight"])
    fresh = nn.QuantizedLinear(256, 160, scheme=scheme, **options, dtype=BF16)
    assert not fresh.dequantize(BF16).any()
    fresh.load_state_dict(written)
    assert stored(fresh) == stored(layer)


@pytest.mark.parametrize("scheme", PRODUCTS)
def test_the_product_and_its_gradients_are_those_of_the_decoded_weight(scheme):
    layer = nn.QuantizedLinear.from_linear(plain(), scheme).float()
    x, grad = torch.randn(2, 3, 64, requires_grad=True), torch.randn(2, 3, 96)
    results = layer(x), linear(x, layer.dequantize(), layer.bias)
    assert_close(*results)
    for pair in zip(*(torch.autograd.grad(y, (x, layer.bias), grad) for y in results), strict=True):
        assert_close(*pair)
    assert [name for name, _ in layer.named_parameters()] == ["bias"]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_casts_copies_and_moves_leave_the_codes(scheme, kind):
    layer = nn.QuantizedLinear.from_linear(plain(), scheme) if kind == "linear" else mixture(scheme)[0]
    expected = codes(layer)
    for change in (
        *(torch.nn.Module.half, torch.nn.Module.double, torch.nn.Module.bfloat16, torch.nn.Module.share_memory),
        *(lambda each: each.type(torch.float16), lambda each: each.to("cpu", torch.float32), copy.deepcopy),
        lambda each: pickle.loads(pickle.dumps(each)),
    ):
        layer = change(layer)
        assert codes(layer) == expected
    assert {bias.dtype for bias in layer.parameters()} == {torch.float32}
    moved = copy.deepcopy(layer).to("meta")
    assert all(tensor.is_meta for tensor in moved.buffers())
    with pytest.raises(RuntimeError, match="meta device; pass assign=True"):
        moved.load_state_dict(layer.state_dict())
    moved.load_state_dict(layer.state_dict(), assign=True)
    assert stored(moved) == stored(layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(96, 64)}, "weight must have dtype torch.float8_e4m3fn .* quantized first"),
        ({"weight_scale_inv": torch.ones(2, 3)}, r"weight_scale_inv must have shape \(3, 2\) with blocks of 32 x 32"),
        ({"weight_scale_inv": None}, "weight_scale_inv is missing"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(change, message):
    layer, other = (nn.QuantizedLinear.from_linear(plain(), "fp8-block") for _ in range(2))
    before, state = stored(layer), other.state_dict() | change
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({name: each for name, each in state.items() if each is not None}, strict=False)
    assert stored(layer) == before
    assert layer.load_state_dict({"more": torch.ones(1)}, strict=False) == (list(before), ["more"])


def test_the_weight_can_be_read_but_not_written():
    layer = nn.QuantizedLinear.from_linear(plain(), "nvfp4")
    weight, expected = layer.weight, layer.dequantize(BF16)
    assert (weight.shape, weight.dtype, weight.device) == (expected.shape, BF16, expected.device)
    assert torch.equal(weight.T[1:].view(63, 96), expected.T[1:])
    assert torch.equal(torch.cat(weight.chunk(2)), expected)
    for write in ("weight.data += 1", "weight.data = expected", "weight[0] = 1", "torch.neg(expected, out=weight)"):
        with pytest.raises(RuntimeError, match="cannot be changed"):
            exec(write)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.QuantizedLinear(64, 8, scheme="int4"), ValueError, "scheme must be"),
        (lambda: nn.QuantizedLinear(63, 8, scheme="nvfp4"), ValueError, "even size"),
        (lambda: nn.QuantizedLinear(64, 0, scheme="mxfp8"), ValueError, "out_features must be positive"),
        (lambda: nn.QuantizedLinear(64, 8, scheme="mxfp8", block=64), ValueError, "block must be 32"),
        (lambda: nn.QuantizedLinear(64, 8, scheme="fp8-block", block=1.5), TypeError, "block must be an int"),
        (lambda: nn.QuantizedLinear.from_linear(torch.nn.ReLU(), "mxfp8"), TypeError, "must be a torch.nn.Linear"),
        (lambda: nn.QuantizedExperts.from_experts(plain(), "mxfp8"), TypeError, "does not follow transformers'"),
    ],
)
def test_wrong_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_weight_that_is_not_finite_is_refused():
    source = plain()
    source.weight.data[5, 5] = torch.nan
    with pytest.raises(ValueError, match=r"linear\.weight must be finite"):
        nn.QuantizedLinear.from_linear(source, "mxfp8")


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        *(("fp8-block", {}), ("nvfp4", {})),
        *(pytest.param(scheme, {}, marks=LEVEL_2) for scheme in ("mxfp8", "mxfp4")),
        *(pytest.param("fp8-block", {"width": width, "block": 128}, marks=LEVEL_2) for width in (96, 160)),
    ],
)
def test_experts_give_the_weighted_sum_of_their_mlps(scheme, options):
    (layer, weights), (x, index, shares) = mixture(scheme, **options), routing()

    def mlp(expert, row):
        gate, up = linear(row, torch.cat(weights[expert][:2]), layer.gate_up_proj_bias[expert]).chunk(2)
        return linear(silu(gate) * up, weights[expert][2], layer.down_proj_bias[expert])

    expected = [
        sum((share * mlp(expert, row) for expert, share in zip(*choice, strict=True) if expert < 5), torch.zeros(64))
        for row, *choice in zip(x, index.tolist(), shares, strict=True)
    ]
    results, grad = (layer(x, index, shares), torch.stack(expected)), torch.randn(7, 64)
    assert_close(*results)
    for pair in zip(*(torch.autograd.grad(y, (x, shares, *layer.parameters()), grad) for y in results), strict=True):
        assert_close(*pair)
    assert torch.equal(layer.dequantize()[0][4], torch.cat(weights[4][:2]))
    assert layer(*routing(0)).shape == (0, 64)


@pytest.mark.parametrize("expert", [-2, 6])
def test_an_expert_that_does_not_exist_is_refused(expert):
    x, index, shares = routing()
    index[2, 1] = expert
    with pytest.raises(ValueError, match=f"got {expert}"):
        mixture("nvfp4")[0](x, index, shares)


@pytest.mark.level(1)
def test_autocast():
    layer, experts, (x, *choice) = nn.QuantizedLinear.from_linear(plain(), "nvfp4"), mixture("nvfp4")[0], routing()
    with torch.autocast("cpu", BF16):
        y, mixed = layer(x), experts(x, *choice)
    assert torch.equal(y, layer(x.bfloat16()))
    assert mixed.dtype == torch.float32
    assert_close(mixed, experts(x, *choice), 0.02)


@pytest.mark.level(1)
def test_they_compile_whole_with_their_gradients():
    layer, experts = nn.QuantizedLinear.from_linear(plain(), "nvfp4").float(), mixture("nvfp4")[0]

    def step(x, index, shares):
        return layer(experts(x.to(layer.weight.dtype), index, shares)) @ layer.weight

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    inputs = routing()
    results = compiled(*inputs), step(*inputs)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sum(), inputs[0])[0] for y in results))
