"""Finding a model's kernels before it calls them. Only the tests of level 2 build any."""

import copy
import gc
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from typer.testing import CliRunner

from cann_ops_tilelang import checkpoint, grouped_linear
from cann_ops_tilelang.attention.cuda import chunks
from cann_ops_tilelang.attention.cuda.sparse_attention import attend
from cann_ops_tilelang.backends import dry_run
from cann_ops_tilelang.backends.allocation import allocating_with
from cann_ops_tilelang.backends.cpu import batches, launch
from cann_ops_tilelang.cli import app
from cann_ops_tilelang.evaluation import targets

from .twins import LAYER_TYPES, tokens, transformers, v4_config

from .other_writers import foreign  # isort: skip
from .test_patched_architectures import MODELS, twins_of  # isort: skip
from ..checkpoint import architectures  # isort: skip
from cann_ops_tilelang.integrations.transformers import load, patch, unpatch  # isort: skip
from cann_ops_tilelang.integrations.transformers.warming import foresight, stand_in  # isort: skip

LEVEL_1, LEVEL_2 = pytest.mark.level(1), pytest.mark.level(2)
pytestmark = LEVEL_1

# It has no `if __name__ == "__main__"`.
PROGRAM = """
import sys, torch, transformers
from cann_ops_tilelang.integrations.transformers import load, patch
print("started")
model = patch(load(sys.argv[1], dtype=torch.float32))
for length in (3, 70):
    ids = torch.randint(99, (2, length))
    model.train()(ids, labels=ids).loss.backward()
    if "generate" in sys.argv:
        model.eval().generate(ids, min_new_tokens=6, max_new_tokens=6)
print("ended")
"""


@pytest.fixture(autouse=True)
def _only_this_tests_models(monkeypatch):
    monkeypatch.setattr(foresight, "_models", weakref.WeakKeyDictionary())


def v4(**changes):
    return transformers.DeepseekV4ForCausalLM(v4_config(**changes))


def train(model, length=41):
    model.train()(ids := tokens(2, length), labels=ids).loss.backward()


def generate(model, length=41):
    model.eval().generate(tokens(2, length), min_new_tokens=6, max_new_tokens=6, num_beams=2)


def called(step, model, lengths=(1, 3, 9, 41, 300)):
    """Return the kernels of the model's own steps, whose results are zeros."""
    with dry_run.listing() as kernels, allocating_with(lambda shape, dtype, _: torch.zeros(shape, dtype=dtype)):
        for length in lengths:
            step(model, length)
    return set(kernels)


class Missed(Exception):
    pass


def first_batch(step):
    """Return the batch for the first kernel that `step` calls, as if the cache had none."""

    def miss(definition, instructions):
        raise Missed(batches.foreseen_with(definition))

    with pytest.MonkeyPatch.context() as context:
        context.setattr(launch, "_load", miss)
        context.setenv("OPS_TILELANG_NUM_VECTOR_CORES", "1")  # no call was recorded under this, so none is replayed
        with pytest.raises(Missed) as raised:
            step()
    return raised.value.args[0]


def warmup(*arguments):
    return CliRunner().invoke(app, ["warmup", *map(str, arguments)], catch_exceptions=False)


def listed(*arguments):
    result = warmup("--model", *arguments, "--dry-run")
    assert result.exit_code == 0, result.stderr
    return {line.partition(" for ")[0] for line in result.stdout.splitlines()}


@pytest.mark.parametrize("name", ["deepseek_v4", *(pytest.param(name, marks=LEVEL_2) for name in MODELS)])
def test_a_miss_foresees_the_kernels_of_its_kind_of_step_and_no_others(name):
    model = patch(v4()) if name == "deepseek_v4" else twins_of(name)[0]
    for step in (train, generate):
        batch = first_batch(partial(step, model))
        assert (batch.purpose, set(batch.kernels)) == (type(model).__name__, called(step, model, (1, 3, 41)))


@LEVEL_1
def test_a_forecast_follows_the_model_and_the_call():
    model = patch(v4())
    changes = [
        lambda: None,
        lambda: patch(model, keep_logits=False).bfloat16(),
        lambda: model.requires_grad_(False).model.embed_tokens.requires_grad_(),
    ]
    seen = []
    for change in changes:
        change()
        seen.append(set(first_batch(partial(train, model)).kernels))
        assert seen[-1] == called(train, model, (1, 41))
    with torch.autocast("cpu"), torch.inference_mode():
        seen.append(set(first_batch(partial(generate, model.float())).kernels))
        assert seen[-1] == called(generate, model, (1, 41))
    assert len(set(map(frozenset, seen))) >= 3
    assert first_batch(partial(train, copy.deepcopy(model))) is not None
    twin = copy.deepcopy(model)
    unpatch(model)
    assert first_batch(partial(train, twin)) is None


@LEVEL_1
def test_a_miss_in_the_backward_foresees_training():
    model = patch(v4())
    with dry_run.listing(), allocating_with(lambda shape, dtype, _: torch.zeros(shape, dtype=dtype)):
        loss = model(ids := tokens(), labels=ids).loss
    assert set(first_batch(loss.backward).kernels) == called(train, model, (1, 41))


def test_the_model_and_the_process_notice_nothing():
    model, events = patch(v4(attention_dropout=0.1, output_router_logits=True)), []
    model.activation_checkpointing_enable()
    layer = model.model.layers[1]
    layer.mlp.register_forward_hook(lambda *_: events.append("forward"))
    layer.mlp.register_full_backward_hook(lambda *_: events.append("backward"))
    layer.mlp.gate.weight.register_hook(lambda _: events.append("gradient"))
    inner = layer.self_attn.forward
    layer.self_attn.forward = lambda *arguments, **keywords: events.append("wrapper") or inner(*arguments, **keywords)
    (missing,) = called(lambda *_: layer.input_layernorm(torch.zeros(1, 64)), model, (1,))

    def state():
        attributes = [(dict(vars(each)), dict(each._forward_hooks), len(each._modules)) for each in model.modules()]
        tensors = [(each.tolist(), each._version, each.grad) for each in (*model.parameters(), *model.buffers())]
        return attributes, tensors, model.config.to_dict(), torch.get_rng_state().tolist()

    before = state()
    with torch.autograd.graph.saved_tensors_hooks(lambda _: events.append("saved"), lambda _: None):
        batch = batches.foreseen_with(missing)
    assert {"sinkhorn_backward", "outer_products"} <= {each.function for each in batch.kernels}
    assert (events, state() == before) == ([], True)


def test_code_of_the_users_is_never_run_on_a_stand_in():
    class Counting(torch.nn.Module):
        def forward(self, x):
            return x

    model = patch(v4())
    assert stand_in.is_harmless(model)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not stand_in.is_harmless(model)
    model.model.norm = Counting()
    assert first_batch(partial(train, model)) is None


def test_a_foreseen_model_can_be_pickled_and_freed():
    model = patch(v4())
    assert pickle.loads(pickle.dumps(model)).config.hidden_size == 64
    reference, model = weakref.ref(model), None
    gc.collect(1)
    assert reference() is None


def test_a_thread_that_outlives_the_program_gets_no_forecast_and_no_error(monkeypatch):
    model = patch(v4())
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert first_batch(partial(train, model)) is None


def test_a_stand_in_ends_with_the_last_new_kind_of_layer():
    kinds = [LAYER_TYPES[number] for number in (0, 1, 1, 2, 0, 1, 2, 0)]
    with torch.device("meta"):
        model = v4(num_hidden_layers=8, layer_types=kinds, mlp_layer_types=["moe"] * 8)
    assert len(stand_in.stand_in(model).model.layers) == 5


@LEVEL_2
def test_adapters_are_foreseen():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(patch(v4()), peft.LoraConfig(target_modules=["q_a_proj"], lora_dropout=0.1))
    assert set(first_batch(partial(train, model)).kernels) == called(train, model, (1, 41))


@LEVEL_1
def test_warmup_takes_a_config_and_covers_every_form_of_its_model(tmp_path):
    v4().save_pretrained(tmp_path)
    models = patch(load(tmp_path, dtype="bfloat16")), patch(v4().bfloat16(), keep_logits=False)
    needed = {step: {str(each) for model in models for each in called(step, model)} for step in (train, generate)}
    assert listed(tmp_path / "config.json", "--dtype", "bf16") == needed[train] | needed[generate]
    forward = listed(tmp_path, "--dtype", "bf16", "--forward-only")
    assert forward >= needed[generate]
    assert not any("backward" in name for name in forward)


@LEVEL_2
@pytest.mark.parametrize("target", ["cpu", "cuda-sim", "ascend-sim"])
def test_warmup_covers_autocast_and_other_back_ends(tmp_path, target):
    config = v4_config(hidden_size=256, moe_intermediate_size=128, q_lora_rank=128, head_dim=128, index_head_dim=128)
    config.save_pretrained(tmp_path)
    model = patch(transformers.DeepseekV4ForCausalLM(config))
    with targets.running_on(target), torch.autocast("cpu"):
        needed = called(train, model, (1, 41)) | called(generate, model, (1, 41))
    assert all(f".{targets.backend_of(target)}." in each.module or "simt" in each.module for each in needed)
    assert listed(tmp_path, "--dtype", "fp32", "--autocast", "--backend", target) >= set(map(str, needed))


@pytest.mark.parametrize("target", ["cuda-sim", "ascend-sim"])
def test_warmup_covers_the_long_prompt_that_gives_each_of_many_experts_many_rows(tmp_path, target):
    v4_config(n_routed_experts=64).save_pretrained(tmp_path)
    rows, weights = torch.empty(1 << 14, 64).bfloat16(), torch.empty(64, 64, 64).bfloat16()
    with targets.running_on(target), dry_run.listing() as needed:
        grouped_linear(rows, weights, torch.zeros(64, dtype=torch.int32))
    assert str(needed[0]) in listed(tmp_path, "--forward-only", "--backend", target)


def test_warmup_lists_the_kernels_that_fit_the_shared_memory_of_its_gpu(tmp_path, monkeypatch):
    v4_config(num_attention_heads=64, head_dim=512, index_head_dim=128).save_pretrained(tmp_path)
    running_on, gpu = targets.running_on, torch.device("cuda", 0)
    monkeypatch.setattr(targets, "running_on", lambda name: nullcontext(gpu) if name == "cuda" else running_on(name))
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: Mock(shared_memory_per_block_optin=99 << 10))
    shape = chunks.shape_of(Mock(shape=(1, 1, 64, 512), dtype=torch.bfloat16, itemsize=2, device=gpu), layers=1)
    assert str(attend(shape).definition) in listed(tmp_path, "--forward-only", "--backend", "cuda")
    assert str(attend(shape).definition) not in listed(tmp_path, "--forward-only", "--backend", "cuda-sim")


@LEVEL_2
@pytest.mark.filterwarnings("ignore:.*held dequantized")
@pytest.mark.parametrize(
    ("kind", "scheme"), [("deepseek_v4", "fp8-block"), ("qwen3_moe", "nvfp4"), ("mixtral", "mxfp4"), ("llama", None)]
)
def test_warmup_covers_a_quantized_model(tmp_path, kind, scheme):
    architectures.tiny(kind).bfloat16().save_pretrained(plain := tmp_path / "plain")
    if scheme:
        checkpoint.quantize(plain, folder := tmp_path / "quantized", scheme)
    else:
        folder = foreign(plain, tmp_path / "quantized", "compressed", ("q_proj.weight", "embed_tokens.weight"))
    model, found = load(folder), listed(folder)
    needed = called(generate, model)
    assert set(first_batch(partial(generate, model)).kernels) == needed
    if kind != "mixtral":
        needed |= called(generate, patch(model)) | called(train, model)
    assert found >= set(map(str, needed))
    assert any("dequantize" in name for name in found) == (scheme is None)
    for file in folder.glob("*.safetensors"):
        file.unlink()
    assert "give the folder that holds its config.json and its safetensors" in warmup("--model", folder).stderr


@LEVEL_2
def test_a_model_of_full_size_takes_no_memory(tmp_path):
    transformers.DeepseekV4Config().save_pretrained(tmp_path)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert any("lightning_indexer" in name for name in listed(tmp_path))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 500_000  # KiB


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "config.json is missing"),
        ("{", "is not valid JSON"),
        ([], "must hold a JSON object"),
        ({}, "must have a model_type that transformers knows, got None"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "mine.Model"}}, "transformers knows, got 'mine'"),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "more than 1000 layers"),
        ({"model_type": "llama", "hidden_size": "wide"}, "transformers cannot build a model from"),
        ({"model_type": "mixtral", "num_hidden_layers": 1}, "MixtralForCausalLM has no layer to patch"),
    ],
)
def test_a_bad_config_is_named(tmp_path, config, message):
    if config is not None:
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    result = warmup("--model", tmp_path)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --model or --width"),
        ("--model ./nowhere", "there is no folder ./nowhere"),
        ("--model . --width 8", "--width cannot be given with --model"),
        ("--model . mhc", "An operator cannot be given with --model"),
        ("--width 8 --autocast", "--autocast needs --model"),
    ],
)
def test_bad_options_are_named(arguments, message):
    result = warmup(*arguments.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Gives the arguments of a program that trains a Llama, whose cache is empty."""
    monkeypatch.setenv("OPS_TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("OPS_TILELANG_QUIET", raising=False)
    architectures.tiny("llama").save_pretrained(tmp_path / "model")
    (tmp_path / "train.py").write_text(PROGRAM)
    return tmp_path / "train.py", tmp_path / "model"


def reports(errors):
    return [line.partition(": ")[2] for line in errors.splitlines() if line.startswith("ops-tilelang")]


@LEVEL_2
def test_ctrl_c_ends_a_batch_and_two_ranks_then_share_the_rest(program, python, tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *program], **pipes, restore_signals=True) as process:
        assert "kernels for LlamaForCausalLM" in next(line for line in process.stderr if "ops-tilelang" in line)
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[0], process.returncode) == ("started\n", -signal.SIGINT)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda rank: python(*program, RANK=rank), "01"))
    for result in results:
        assert result.stdout == "started\nended\n", result.stderr
        assert not any(line.startswith("building the kernel") for line in reports(result.stderr))
    assert any("kernels built" in result.stderr for result in results)
    assert not any(name.endswith((".partial", ".lock")) for name in os.listdir(tmp_path / "cache"))


@LEVEL_2
def test_after_a_warmup_nothing_is_built(program, python):
    assert warmup("--model", program[1], "--dtype", "fp32", "--jobs", 2).exit_code == 0
    result = python(*program, "generate", OPS_TILELANG_NO_COMPILE="1")
    assert (result.stdout, reports(result.stderr)) == ("started\nended\n", []), result.stderr
