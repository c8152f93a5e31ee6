"""mHC's differentiable functions."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends import cpu, dry_run
from cann_ops_tilelang.nn import functional, reference

from ..gradients import assert_all_close, assert_matches_float64, leaves, results_and_gradients

BF16, FP32 = torch.bfloat16, torch.float32
# Large and distinct, so that one cannot stand in for another.
HEAD_OPTIONS = {"eps": 0.03, "norm_eps": 0.1}
MIX_OPTIONS = {**HEAD_OPTIONS, "sinkhorn_iters": 3, "post_mult": 1.5}
OPTIONS = {"mhc_mixes": MIX_OPTIONS, "mhc_pre": MIX_OPTIONS, "mhc_head": HEAD_OPTIONS, "sinkhorn": {"iters": 4}}
NAMES = ["mhc_expand", "mhc_mixes", "mhc_apply_mix", "mhc_pre", "mhc_post", "mhc_head", "sinkhorn"]
each_function = pytest.mark.parametrize("name", NAMES)


def inputs_of(name, leading=(3, 7), dtype=BF16, streams=4, hidden=96):
    def activation(*shape):
        return torch.randn(*leading, *shape, dtype=dtype)

    def mix(*shape):
        return torch.rand(*leading, *shape)

    def projection(logits, segments):
        fn = torch.randn(logits, streams * hidden) / (streams * hidden) ** 0.5
        return {"residual": residual, "fn": fn, "scale": torch.rand(segments) + 0.5, "base": torch.randn(logits)}

    residual = activation(streams, hidden)
    return {
        "mhc_expand": lambda: {"x": activation(hidden)},
        "mhc_mixes": lambda: projection(streams * (streams + 2), 3),
        "mhc_pre": lambda: projection(streams * (streams + 2), 3),
        "mhc_head": lambda: projection(streams, 1),
        "mhc_apply_mix": lambda: {"residual": residual, "pre": mix(streams)},
        "mhc_post": lambda: {
            "x": activation(hidden),
            "residual": residual,
            "post": mix(streams),
            "comb": mix(streams, streams),
        },
        "sinkhorn": lambda: {"logits": 4 * mix(streams, streams)},
    }[name]()


def pair_of(name):
    return [partial(getattr(module, name), **OPTIONS.get(name, {})) for module in (functional, reference)]


@each_function
@pytest.mark.level(1, backend="ascend-sim")
@pytest.mark.level(1, backend="cuda-sim")
def test_gradients_match_float64(name, device):
    assert_matches_float64(*pair_of(name), inputs_of(name), device)


@each_function
@pytest.mark.parametrize("streams", [4, pytest.param(3, marks=pytest.mark.level(2))])
@pytest.mark.level(1)
def test_gradients_in_fp32(name, streams):
    assert_matches_float64(*pair_of(name), inputs_of(name, dtype=FP32, streams=streams, hidden=77))


@each_function
@pytest.mark.parametrize("leading", [(), (5,), (2, 1, 3), (0,), (2, 0)], ids=str)
def test_any_leading_sizes(name, leading):
    assert_matches_float64(*pair_of(name), inputs_of(name, leading, FP32))


@each_function
def test_no_tokens_on_each_back_end(name, device):
    assert_matches_float64(*pair_of(name), inputs_of(name, (0, 2)), device)


@pytest.mark.parametrize("name", NAMES[:-1])  # the sum of a doubly stochastic matrix has no gradient to compare
def test_the_gradient_of_a_sum_whose_strides_are_zero(name):
    assert_matches_float64(*pair_of(name), inputs_of(name, dtype=FP32), summed=True)


@pytest.mark.parametrize("name", ["mhc_mixes", "mhc_pre"])
@pytest.mark.parametrize("used", [[0], [1], [2], [0, 2]], ids=str)
def test_some_outputs_unused(name, used):
    assert_matches_float64(*pair_of(name), inputs_of(name, dtype=FP32), used=used)


@each_function
def test_strided_inputs(name):
    inputs = {key: torch.stack([tensor, tensor], -1)[..., 0] for key, tensor in inputs_of(name, dtype=FP32).items()}
    assert_matches_float64(*pair_of(name), inputs)


@pytest.mark.parametrize("name", ["mhc_pre", "mhc_head"])
@pytest.mark.level(1, backend="ascend-sim")
def test_a_learned_norm(name, device):
    assert_matches_float64(*pair_of(name), inputs_of(name) | {"norm_weight": torch.rand(4 * 96) + 0.5}, device)


@each_function
def test_each_input_alone_gets_its_gradient(name, assert_same):
    function, inputs = pair_of(name)[0], inputs_of(name)
    expected = results_and_gradients(function, leaves(inputs))
    for key, tensor in inputs.items():
        others = partial(function, **inputs)
        actual = results_and_gradients(others, leaves({key: tensor}))
        assert_same(actual[f"gradient of {key}"], expected[f"gradient of {key}"])


@pytest.mark.parametrize("name", [name for name in NAMES if name != "mhc_mixes"])  # it saves its results
def test_an_activation_may_be_changed_in_place(name):
    def last(function, **inputs):
        outputs = function(**inputs)
        return outputs[-1] if isinstance(outputs, tuple) else outputs

    ours, theirs = pair_of(name)
    pair = (lambda **inputs: last(ours, **inputs).mul_(2)), (lambda **inputs: last(theirs, **inputs) * 2)
    assert_matches_float64(*pair, inputs_of(name, dtype=FP32))


@pytest.mark.backend("ascend-sim")
@pytest.mark.level(1, backend="ascend-sim")
def test_inference_is_fused():
    function, inputs = pair_of("mhc_pre")[0], leaves(inputs_of("mhc_pre"))
    with ops.simulate("ascend") as record, torch.no_grad():
        function(**inputs)
    assert [launch.name for launch in record.launches] == ["project_forward", "big_fuse"]


@pytest.mark.parametrize("leading", [(), (0,), (3, 50)], ids=str)
def test_inference_agrees_with_training(leading):
    function, inputs = pair_of("mhc_pre")[0], inputs_of("mhc_pre", leading, FP32)
    torch.testing.assert_close(function(**inputs), function(**leaves(inputs)), rtol=1e-5, atol=1e-6)


@pytest.mark.backend("ascend-sim")
def test_a_backward_runs_where_its_forward_did():
    inputs = leaves(inputs_of("mhc_post"))
    with ops.simulate("ascend"):
        simulated = functional.mhc_post(**inputs)
    native = functional.mhc_post(**inputs)
    with ops.simulate("ascend") as record:
        native.sum().backward()
        assert not record.launches
        simulated.sum().backward()
        assert len(record.launches) == 1


@pytest.mark.parametrize(("name", "activations"), [("mhc_pre", ["residual"]), ("mhc_post", ["x", "residual"])])
def test_no_copy_of_an_activation_is_saved(name, activations):
    inputs, saved = leaves(inputs_of(name, (64,), hidden=512)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        getattr(functional, name)(**inputs)
    given = {tensor.data_ptr() for tensor in inputs.values()}
    assert {inputs[key].data_ptr() for key in activations} <= {tensor.data_ptr() for tensor in saved}
    assert sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in given) <= 64 * 80 * 4


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_parameters_may_be_narrow(dtype):
    inputs = inputs_of("mhc_pre")
    narrow = inputs | {key: inputs[key].to(dtype) for key in ("fn", "scale", "base")}
    wide = narrow | {key: narrow[key].float() for key in ("fn", "scale", "base")}
    actual, expected = (results_and_gradients(functional.mhc_pre, leaves(each)) for each in (narrow, wide))
    assert actual["gradient of fn"].dtype == dtype
    assert_all_close(actual, expected, 1e-5)


@each_function
@pytest.mark.parametrize(
    ("change", "error"),
    [(lambda tensor: None, TypeError), (torch.Tensor.double, TypeError), (lambda tensor: tensor.sum(), ValueError)],
    ids=["none", "dtype", "shape"],
)
def test_a_bad_tensor_is_named(name, change, error):
    inputs = inputs_of(name)
    for key, tensor in inputs.items():
        with pytest.raises(error, match=f"^{key} must"):
            getattr(functional, name)(**inputs | {key: change(tensor)})


@pytest.mark.parametrize(
    ("name", "option", "value", "error"),
    [
        ("mhc_expand", "streams", 0, ValueError),
        ("mhc_expand", "streams", 4.0, TypeError),
        ("mhc_pre", "sinkhorn_iters", 0, ValueError),
        ("mhc_pre", "post_mult", 0, ValueError),
        ("mhc_mixes", "norm_eps", -1, ValueError),
        ("mhc_head", "eps", -1, ValueError),
        ("sinkhorn", "iters", True, TypeError),
    ],
)
def test_a_bad_option_is_named(name, option, value, error):
    with pytest.raises(error, match=f"^{option} must"):
        getattr(functional, name)(**inputs_of(name), **{option: value})


def kernels_wanted(backend, name, inputs, **options):
    """Return the kernels that a call asks for, and its refusal."""
    with nullcontext() if backend == "cpu" else ops.simulate(backend), dry_run.listing() as wanted:
        try:
            getattr(functional, name)(**inputs, **options)
        except NotImplementedError as refusal:
            return wanted, str(refusal)
    return wanted, None


def with_a_norm(name, streams):
    """The merge of the norm's weight is an operator of its own, and the first to run."""
    inputs = inputs_of(name, (2,), streams=streams, hidden=1)
    return inputs | {"norm_weight": torch.ones(streams)} if "fn" in inputs else inputs


MOST_STREAMS = {
    **dict.fromkeys(["mhc_mixes", "mhc_pre", "sinkhorn"], (64, 8, 16)),
    **dict.fromkeys(["mhc_apply_mix", "mhc_head"], (1024, 32, 16)),
    "mhc_post": (1024, 16, 16),
    "mhc_expand": (1024, 32, 1024),
}


@each_function
@pytest.mark.parametrize("backend", ["cpu", "ascend", "cuda"])
def test_too_many_streams_to_train_are_refused_before_any_kernel(name, backend):
    most = MOST_STREAMS[name][["cpu", "ascend", "cuda"].index(backend)]

    def attempt(streams):
        options = {"streams": streams} if name == "mhc_expand" else {}
        return kernels_wanted(backend, name, leaves(with_a_norm(name, streams)), **options)

    wanted, refusal = attempt(most + 1)
    assert (wanted, refusal.partition(" takes ")[2]) == ([], f"a stream count of at most {most}, got {most + 1}")
    assert attempt(most)[1] is None


@pytest.mark.parametrize("name", ["mhc_mixes", "mhc_pre", "sinkhorn"])
@pytest.mark.parametrize(("backend", "most_trained"), [("cpu", 1024), ("ascend", 189), ("cuda", 227)])
def test_too_many_rounds_are_refused_before_any_kernel(name, backend, most_trained):
    option, inputs = "iters" if name == "sinkhorn" else "sinkhorn_iters", with_a_norm(name, 4)
    last = list(inputs)[-1]
    for given, most in ((inputs, 1024), (inputs | leaves({last: inputs[last]}), most_trained)):
        assert kernels_wanted(backend, name, given, **{option: most})[1] is None
        wanted, refusal = kernels_wanted(backend, name, given, **{option: most + 1})
        assert wanted == []
        assert f"a round count of at most {most}" in refusal


@each_function
def test_a_repeated_call_is_replayed_on_its_new_data(name, monkeypatch):
    function, plain = pair_of(name)

    def check():
        inputs = inputs_of(name, dtype=FP32) | ({"norm_weight": torch.rand(4 * 96)} if name == "mhc_pre" else {})
        torch.testing.assert_close(function(**inputs), plain(**inputs), rtol=1e-4, atol=1e-5)
        assert_matches_float64(function, plain, inputs)

    check()
    check()
    monkeypatch.delattr(cpu.Kernel, "__call__")
    check()


@each_function
def test_no_result_and_no_gradient_is_a_view(name):
    """Autograd adds into a gradient in place only if it is not."""
    inputs = leaves(inputs_of(name))
    outputs = pair_of(name)[0](**inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    gradients = torch.autograd.grad(outputs, list(inputs.values()), list(map(torch.ones_like, outputs)))
    assert all(tensor._base is None for tensor in (*outputs, *gradients))
