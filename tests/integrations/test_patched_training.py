"""A patched model under the tools that people train with."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch

from cann_ops_tilelang.evaluation.compare import diff

from ..gradients import assert_all_close
from .twins import assert_same_step, operator_calls, patch, step, tokens, transformers, twins

pytestmark = pytest.mark.level(1)


def counting(batch, length, generator):
    """Sequences that a model can learn: each goes up by its own stride."""
    start, stride = (torch.randint(most, (batch, 1), generator=generator) for most in (97, 4))
    return (start + (stride + 1) * torch.arange(length)) % 97 + 2


def training(model):
    """Yield each of 200 batches with its loss, before the weights change."""
    optimizer, generator = torch.optim.AdamW(model.train().parameters(), 2e-3), torch.Generator().manual_seed(0)
    for _ in range(200):
        ids = counting(4, 32, generator)
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        yield ids, loss.item()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.level(2)
def test_200_steps_follow_the_plain_models_loss():
    """Every expert and every entry is chosen. Otherwise two plain runs part too, once rounding flips a choice."""
    models = twins(initializer_range=0.02, num_experts_per_tok=4, index_topk=8, swiglu_limit=10.0)
    patched, plain = torch.tensor([[loss for _, loss in training(model)] for model in models])
    assert plain[-20:].mean() < plain[0] / 3
    torch.testing.assert_close(patched, plain, rtol=0.01, atol=0)


@pytest.mark.level(2)
def test_at_each_of_200_steps_with_choices_the_plain_model_has_the_same_loss():
    (patched, plain), errors = twins(initializer_range=0.02), []
    for ids, loss in training(patched):
        plain.load_state_dict(patched.state_dict())
        with torch.no_grad():
            errors.append(abs(plain(ids, labels=ids, use_cache=False).loss.item() / loss - 1))
    assert max(errors) < 1e-4


@pytest.mark.parametrize("keep_logits", [True, False])
def test_trainer_trains_evaluates_and_saves(keep_logits, tmp_path):
    ids = counting(8, 24, torch.Generator().manual_seed(0))
    data = [{"input_ids": each, "labels": each.where(each % 3 > 0, -100), "note": "unused"} for each in ids]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
    settings |= {"learning_rate": 0.01, "use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    results, (patched, plain) = [], twins()
    for model in (patch(patched, keep_logits=keep_logits), plain):
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=data)
        results.append([trainer.train().training_loss, trainer.evaluate(data)["eval_loss"]])
        trainer.save_model(tmp_path / str(len(results)))
    assert results[0] == pytest.approx(results[1], rel=1e-5)
    assert_all_close(*(type(plain).from_pretrained(tmp_path / name).state_dict() for name in "12"), 1e-10)


@pytest.mark.parametrize("is_patched_first", [True, False])
@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_lora_gets_the_plain_models_gradients(is_patched_first):
    peft = pytest.importorskip("peft")
    targets = {
        "target_modules": ["q_b_proj", "kv_proj", "up_proj", "lm_head"],
        "target_parameters": ["experts.down_proj"],
    }
    settings, ids = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **targets), tokens()
    models, original = [], twins()[1]
    for change in (patch if is_patched_first else None, None):
        torch.manual_seed(0)
        model = copy.deepcopy(original)
        models.append(peft.get_peft_model(change(model) if change else model, copy.deepcopy(settings)))
    patched, plain = models[0] if is_patched_first else patch(models[0]), models[1]
    assert_same_step(patched, plain, ids)
    calls = operator_calls(partial(step, patched, ids))
    assert (calls["sparse_attention_forward"], calls["grouped_linear"]) == (3, 6)
    with torch.no_grad():
        assert diff(patched.merge_and_unload()(ids).logits, plain(ids).logits) < 1e-9


@pytest.mark.level(2)
def test_ddp_and_fsdp2_give_the_gradients_of_one_process(python):
    step(twins()[0], tokens())  # builds the kernels once
    arguments = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
    run = python(*arguments, "-m", "tests.integrations.two_processes", cwd=Path(__file__).parents[2])
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("matches") == 2 * 4
