"""Whatever converts also loads, in transformers, to the weights and logits of its dequantized copy."""

import shutil
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from cann_ops_tilelang import checkpoint
from cann_ops_tilelang.checkpoint import steps

from .models import edit_json, load, read_json

transformers = pytest.importorskip("transformers", minversion="5.27")
pytest.importorskip("accelerate")
pytest.importorskip("compressed_tensors")

from .architectures import CAUSAL, assert_loads_as, tiny  # noqa: E402

SCHEMES = ["fp8-block", "mxfp8", "mxfp4", "nvfp4", "nvfp4-mixed"]
FP8_SCHEMES = ("fp8-block", "deepseek-v4")


@pytest.fixture(autouse=True)
def _whole_tensors(monkeypatch):
    monkeypatch.setattr(steps, "PIECE_BYTES", 1 << 20)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Some of the classes that these tests build would fetch kernels."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def converted(model, folder, scheme, dtype=None, is_stacked=False, **options):
    """FP8 is compared in fp32, so that the other order of its sums on a GPU changes no choice of experts."""
    is_fp8 = scheme in FP8_SCHEMES
    model = model.to(dtype or (torch.float32 if is_fp8 else torch.bfloat16))
    model.save_pretrained(folder / "source", save_original_format=not is_stacked)
    return checkpoint.quantize(folder / "source", folder / "quantized", scheme, **options)


def assert_loads(model, folder, scheme):
    is_fp8 = scheme in FP8_SCHEMES
    checkpoint.dequantize(folder / "quantized", folder / "plain", "fp32" if is_fp8 else "bf16")
    assert_loads_as(type(model), folder / "quantized", folder / "plain", is_fp8)


def kinds(report):
    """Return the last part of the name of each module that was quantized."""
    return {name.split(".")[-2] for name in report.errors}


ATTENTION, MLP = {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}
V4 = {"wq_a", "wq_b", "wkv", "wo_b", "w1", "w2", "w3"}


@pytest.mark.level(1)
@pytest.mark.parametrize(
    ("kind", "scheme", "options", "expected"),
    [
        *(("qwen3_moe", scheme, {}, ATTENTION | MLP) for scheme in SCHEMES),
        ("qwen3_moe", "fp8-block", {"is_stacked": True, "scale_fmt": "ue8m0"}, ATTENTION | MLP),
        ("qwen3_moe", "fp8-block", {"skip": "layers.1.*.down_proj"}, ATTENTION | MLP),
        ("qwen3_moe", "mxfp4", {"skip": "down_proj", "dtype": torch.float32}, ATTENTION),
        ("mamba", "fp8-block", {}, {"in_proj"}),  # it multiplies by the other weights itself
        ("granitemoe", "fp8-block", {}, ATTENTION),  # its experts are stacks under other names
        ("lfm2_moe", "fp8-block", {"skip": "conv"}, ATTENTION - {"o_proj"} | {"out_proj", "w1", "w2", "w3"}),
        ("gpt_bigcode", "mxfp4", {}, {"c_attn", "c_fc"}),  # its initialization asks for c_proj.weight
        ("deepseek_v4", "mxfp4", {}, V4),
        ("deepseek_v4", "deepseek-v4", {}, V4 | {"wo_a"}),
    ],
)
def test_a_sample(kind, scheme, options, expected, tmp_path):
    model = tiny(kind)
    assert kinds(converted(model, tmp_path, scheme, **options)) == expected
    assert_loads(model, tmp_path, scheme)


@pytest.mark.level(1)
@pytest.mark.parametrize(
    ("kind", "scheme", "options", "message"),
    [
        ("falcon", "fp8-block", {}, "does not quantize a FalconLinear.* converts with --scheme mxfp8$"),
        ("mixtral", "mxfp4", {"skip": "layers.0"}, "beside experts of 4 bits.*, or --scheme mxfp4 without --skip$"),
        ("hy_v4", "nvfp4-mixed", {}, "weight_scale in fp32.* or --scheme nvfp4"),  # it holds every "scale" in fp32
        ("llama", "fp8-block", {"block": 128}, "128 do not divide.* converts with --scheme fp8-block --block 32, or"),
    ],
)
def test_a_refusal_names_the_cause_and_what_would_work(kind, scheme, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        converted(tiny(kind), tmp_path, scheme, **options)
    assert not (tmp_path / "quantized").exists()


@pytest.mark.level(2)
@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8"])
def test_what_is_joined_and_held_in_fp32_is_stored_in_fp32(scheme, tmp_path):
    model = tiny("bailing_hybrid")
    converted(model, tmp_path, scheme, torch.bfloat16)
    name = "model.layers.0.attention.q_conv1d.weight"
    stored, source = (load(tmp_path / folder)[name] for folder in ("quantized", "source"))
    assert (source.dtype, stored.dtype, torch.equal(stored, source.float())) == (torch.bfloat16, torch.float32, True)
    if scheme == "mxfp8":
        assert_loads(model, tmp_path, scheme)


@pytest.mark.level(2)
def test_a_local_folder_converts_without_a_request_to_the_hub(tmp_path, python, monkeypatch):
    """Importing GPT-Neo's class makes transformers look for a kernel of flash attention."""
    pytest.importorskip("kernels")
    tiny("gpt_neo").save_pretrained(tmp_path / "source")
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        result = python("-m", "cann_ops_tilelang", "quantize", tmp_path / "source", tmp_path / "quantized")
        server.shutdown()
    assert (result.returncode, requests) == (0, []), result.stderr
    assert "names and shapes" not in result.stdout


@pytest.mark.level(1)
def test_the_layers_of_multi_token_prediction_follow_the_models_own(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "source")
    modules = ["model.layers.4.mlp.down_proj", "model.layers.4.eh_proj", "model.layers.4.other", "mtp.0.mlp.down_proj"]
    save_file({f"{name}.weight": torch.randn(64, 96) for name in modules}, tmp_path / "source" / "mtp.safetensors")
    report = checkpoint.quantize(tmp_path / "source", tmp_path / "quantized", "mxfp8")
    assert [f"{name}.weight" in report.errors for name in modules] == [True, False, False, True]
    assert [name in report.skipped for name in modules] == [False, True, True, False]


@pytest.mark.level(1)
def test_a_config_cannot_make_the_converter_run_code(tmp_path):
    tiny("llama").save_pretrained(source := tmp_path / "source")
    (source / "code.py").write_text("raise SystemExit")
    fields = {"auto_map": {"AutoConfig": "code.A", "AutoModel": "code.B"}, "_attn_implementation": "./code"}
    edit_json(source / "config.json", lambda config: config.update(fields))
    report = checkpoint.quantize(source, tmp_path / "quantized", "mxfp8")
    assert (kinds(report), report.notes) == (ATTENTION | MLP, [])
    assert fields.items() < read_json(tmp_path / "quantized" / "config.json").items()


def assert_names_suffice(model, folder, scheme):
    """Without transformers, the converter refuses the model, or gives the same weights, or others that load."""
    with mock.patch("cann_ops_tilelang.checkpoint.selection._has_transformers", return_value=False):
        try:
            checkpoint.quantize(folder / "source", folder / "names" / "quantized", scheme)
        except ValueError:
            return
    built, named = folder / "quantized", folder / "names" / "quantized"
    is_same = built.exists() and read_json(built / "config.json") == read_json(named / "config.json")
    if not (is_same and load(built).keys() == load(named).keys()):
        assert_loads(model, folder / "names", scheme)


@pytest.mark.sweep
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_causal_architecture(scheme, tmp_path, capsys):
    refused, wrong, unbuilt = [], {}, []
    for kind in CAUSAL:
        try:
            model, folder = tiny(kind), tmp_path / kind
        except ImportError:  # it needs a further package
            unbuilt.append(kind)
            continue
        try:
            try:
                report = converted(model, folder, scheme)
            except ValueError as error:
                assert "cannot be converted" in str(error)  # noqa: PT017
                assert not (folder / "quantized").exists()
                refused.append(kind)
            else:
                assert not any("names and shapes" in note for note in report.notes)
                assert_loads(model, folder, scheme)
            if scheme in ("fp8-block", "mxfp4"):
                assert_names_suffice(model, folder, scheme)
        except Exception as error:
            wrong[kind] = f"{error!r}, {'by names' if (folder / 'names').exists() else 'built'}"
        shutil.rmtree(folder)
    count = len(CAUSAL) - len(refused) - len(wrong) - len(unbuilt)
    with capsys.disabled():
        print(f"\n{scheme}: {count} of {len(CAUSAL)} convert. Refused: {refused}. Not built: {unbuilt}")
    assert wrong == {}
    assert count >= 0.8 * len(CAUSAL)
