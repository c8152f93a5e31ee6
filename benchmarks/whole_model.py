"""Time a whole model in transformers, plain and patched: a training step, prefill and decoding, and a step's memory.

    python benchmarks/whole_model.py deepseek_v4                   # a small model with random weights
    python benchmarks/whole_model.py ./my-model --tokens 1024      # your own folder, or a name on the hub

Each variant lives in a process of its own, so that neither gains from the other's allocator, and they take turns.
"""

import argparse
import ctypes
import gc
import json
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from rich import box
from rich.console import Console
from rich.table import Table

from cann_ops_tilelang.integrations.transformers import patch, report
from cann_ops_tilelang.testing.memory_profiles import start_measuring

SMALL_MODELS: dict[str, dict[str, Any]] = {
    # DeepSeek-V4-Flash with every width and head count times 3/16. Head sizes, the window and the top-k are its own.
    "deepseek_v4": {
        "vocab_size": 24240,
        "hidden_size": 768,
        "num_hidden_layers": 4,
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"] * 2,
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "num_attention_heads": 12,
        "q_lora_rank": 192,
        "o_lora_rank": 192,
        "index_n_heads": 12,
        "n_routed_experts": 16,
        "moe_intermediate_size": 384,
    },
    # Llama-3.2-1B with every width and head count times 3/8, and a quarter of its layers and so of its vocabulary.
    "llama": {
        "vocab_size": 12024,
        "hidden_size": 768,
        "num_hidden_layers": 4,
        "num_attention_heads": 12,
        "num_key_value_heads": 3,
        "intermediate_size": 3072,
        "tie_word_embeddings": True,
    },
    # Qwen3-30B-A3B with every width and head count times 3/8, and a twelfth of its layers and so of its vocabulary.
    "qwen3_moe": {
        "vocab_size": 4748,
        "hidden_size": 768,
        "num_hidden_layers": 4,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 128,
        "moe_intermediate_size": 288,
        "norm_topk_prob": True,
    },
}
VARIANTS = "plain", "patched", "no-logits", "compiled"

_DECODED = 128
"""Tokens in a round: one group of DeepSeek-V4's heaviest compression."""
_WARM_UP_TOKENS = 64

_state: dict[str, Any] = {}


def _start(options: argparse.Namespace, variant: str) -> str:
    """Make this process's model, run it once, and return what was patched."""
    torch.manual_seed(0)
    dtype = getattr(torch, options.dtype)
    if options.model in SMALL_MODELS:
        config = transformers.AutoConfig.for_model(options.model, **SMALL_MODELS[options.model])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        for table in (each for name, each in model.named_buffers() if name.endswith("tid2eid")):
            table.copy_(torch.rand(len(table), config.n_routed_experts).argsort()[:, : table.shape[1]])
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    model.to(options.device)
    if variant == "compiled":
        model.compile()
    elif variant != "plain":
        patch(model, keep_logits=variant == "patched")
    ids = torch.randint(model.config.get_text_config().vocab_size, (options.batch, options.tokens)).to(options.device)
    # A compiled model is specialized for its shapes, and a patched one has kernels that only long inputs need.
    _state.update(model=model, ids=ids[:, :_WARM_UP_TOKENS] if variant == "plain" else ids)
    for phase in options.phases:
        PHASES[phase]()
    _state.update(ids=ids)
    _state.pop("output", None)
    return str(report(model)) if variant == "patched" else ""


def _now() -> float:
    """Read the clock, once the device has done all that it was given."""
    torch.get_device_module(_state["ids"].device).synchronize()
    return time.perf_counter()


def _training(keeps_gradients: bool = False) -> float:
    """Return the seconds of a forward and a backward. An optimizer would cost each variant the same."""
    model, ids = _state["model"].train(), _state["ids"]
    model.zero_grad(set_to_none=not keeps_gradients)
    start = _now()
    model(ids, labels=ids, use_cache=False).loss.backward()
    return _now() - start


def _memory() -> float:
    """Return by how many MiB a training step raises the memory in use, when the gradients are there already."""
    if all(each.grad is None for each in _state["model"].parameters()):
        _training()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    peak = start_measuring(_state["ids"].device.type)
    _training(keeps_gradients=True)
    return peak()


@torch.no_grad()
def _prefill() -> float:
    start = _now()
    _state["output"] = _state["model"].eval()(_state["ids"], use_cache=True, logits_to_keep=1)
    return _now() - start


@torch.no_grad()
def _decoding() -> float:
    """Return the seconds for each token that follows the prompt."""
    if "output" not in _state:
        _prefill()
    model, last, start = _state["model"].eval(), _state.pop("output"), _now()
    for _ in range(_DECODED):
        last = model(last.logits[:, -1:].argmax(-1), cache=last.cache, use_cache=True)
    return (_now() - start) / _DECODED


PHASES: dict[str, Callable[[], float]] = {"training": _training, "prefill": _prefill, "decoding": _decoding}


def measure(options: argparse.Namespace, workers: dict[str, ProcessPoolExecutor]) -> dict[str, dict[str, float]]:
    """Return the median of each figure, for each variant."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for phase, function in [("memory", _memory)] * options.memory + [
        (each, PHASES[each]) for each in options.phases
    ] * options.rounds:
        for variant, worker in workers.items():
            samples[phase][variant].append(worker.submit(function).result())
            print(f"{phase}, {variant}: {samples[phase][variant][-1]:.4g}", file=sys.stderr)
    return {
        phase: {variant: statistics.median(each) for variant, each in own.items()} for phase, own in samples.items()
    }


def table(figures: dict[str, dict[str, float]], batch: int) -> Table:
    """Show each figure beside the first variant's."""
    shown = Table("", *next(iter(figures.values())), box=box.MARKDOWN)
    for phase, own in figures.items():
        first, cells = next(iter(own.values())), []
        for value in own.values():
            if phase == "memory":
                cells.append(f"{value:.0f} MiB, {value / first:.0%}")
            else:
                amount = f"{batch / value:.1f} tokens/s" if phase == "decoding" else f"{value:.2f} s"
                cells.append(f"{amount}, {first / value:.2f}x")
        shown.add_row(phase, *cells)
    return shown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"a folder, a name on the hub, or one of {', '.join(SMALL_MODELS)}")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[:2])
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=list(PHASES))
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True, help="it needs Linux")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if min(options.tokens, options.batch, options.rounds) < 1:
        parser.error("--tokens, --batch and --rounds must be positive")

    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {variant: stack.enter_context(ProcessPoolExecutor(1, spawn)) for variant in options.variants}
        for variant, worker in workers.items():
            if replaced := worker.submit(_start, options, variant).result():
                print(replaced, file=sys.stderr)
        figures = measure(options, workers)
    Console(width=120).print(table(figures, options.batch))
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
