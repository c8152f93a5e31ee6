"""Whole models on a GPU and an NPU, and in their simulators, beside the CPU."""

from pathlib import Path

import pytest
import torch

from cann_ops_tilelang.evaluation import targets
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.testing.params import for_backend

from ..gradients import assert_all_close
from .twins import operator_calls, patch, step, tokens, twins

from cann_ops_tilelang.integrations.transformers import load  # isort: skip

on_each_accelerator = pytest.mark.parametrize("target", [for_backend(name) for name in targets.TARGETS[1:]])
pytestmark = [pytest.mark.level(1, backend="ascend-sim"), pytest.mark.level(1, backend="cuda-sim")]

FORWARDS = {"sparse_attention_forward", "lightning_indexer", "compress_forward", "grouped_linear"}
BACKWARDS = {
    *("sparse_attention_backward", "compress_backward"),
    *("grouped_linear_backward", "grouped_linear_weight_backward"),
}


@on_each_accelerator
def test_a_patched_deepseek_v4_takes_the_step_that_it_does_on_the_cpu(target):
    patched, plain = twins()
    ids, mask, actual = tokens(2, 23), torch.arange(23) >= torch.tensor([[0], [3]]), {}
    options = {"attention_mask": mask, "labels": ids.where(mask.roll(1, 1) & mask, -100)}
    on_cpu = [step(each, ids, **options) for each in (patched, plain)]
    with targets.running_on(target) as device:
        options = {name: each.to(device) for name, each in options.items()}
        calls = operator_calls(lambda: actual.update(step(patched.to(device), ids.to(device), **options)))
    assert calls.keys() >= FORWARDS | BACKWARDS
    assert "plain_linear" not in calls
    for results in (actual, *on_cpu):
        results["logits"] = results["logits"].cpu()[mask]
    for expected in on_cpu:
        assert_all_close(actual, expected, 1e-8)


@on_each_accelerator
@pytest.mark.level(2, backend="ascend-sim")
@pytest.mark.level(2, backend="cuda-sim")
@pytest.mark.parametrize("uses_autocast", [False, True])
def test_in_bf16_the_step_is_as_near_to_fp32_as_the_plain_models(uses_autocast, target):
    """Every expert and every entry is chosen, since a choice that rounding flips would outweigh all else."""
    patched, plain = (each.bfloat16().float() for each in twins(num_experts_per_tok=4, index_topk=16))
    plain.set_experts_implementation("eager")
    ids = tokens(2, 23)
    exact = step(plain, ids)

    def error(model, device):
        model.forward = torch.autocast(device.type, torch.bfloat16, uses_autocast)(model.forward)
        results = step(model.to(device, torch.float32 if uses_autocast else torch.bfloat16), ids.to(device))
        return diff(*(torch.cat([each[name].flatten().float().cpu() for name in exact]) for each in (results, exact)))

    bound, errors = min(1.5 * error(plain, torch.device("cpu")), 1e-2), []
    with targets.running_on(target) as device:
        calls = operator_calls(lambda: errors.append(error(patched, device)))
    assert calls.keys() >= BACKWARDS
    assert errors[0] < bound


@on_each_accelerator
def test_a_quantized_deepseek_v4_reads_a_prompt_and_decodes_as_on_the_cpu(target, tmp_path):
    twins(q_lora_rank=32, o_lora_rank=32)[1].save_pretrained(tmp_path)
    ids, actual = tokens(1, 25), []

    @torch.no_grad()
    def logits(device):
        model = patch(load(tmp_path, scheme="deepseek-v4", device_map=device))
        first = model(ids[:, :-2].to(device), use_cache=True)
        steps = [model(each.to(device), cache=first.cache) for each in ids[:, -2:].split(1, 1)]
        return torch.cat([each.logits for each in (first, *steps)], 1).cpu()

    with targets.running_on(target) as device:
        calls = operator_calls(lambda: actual.append(logits(device)))
    assert calls.keys() >= FORWARDS - {"grouped_linear"} | {"quantized_linear", "grouped_quantized_linear"}
    assert diff(actual[0], logits("cpu")) < 1e-8


@pytest.mark.level(1)
def test_on_a_device_a_model_reads_no_value_and_mixes_no_devices(python):
    run = python("-m", "tests.integrations.fake_npu", cwd=Path(__file__).parents[2])
    assert run.returncode == 0, run.stderr
    training, decoding, left = run.stdout.splitlines()
    assert set(training.split()) >= FORWARDS | BACKWARDS
    assert set(decoding.split()) >= FORWARDS - {"compress_forward"}
    assert left == str(("products", "it has no kernel for npu"))
