"""Measure a language model whose weights stay quantized, beside the same model in bf16: memory, prefill and decoding.

    python benchmarks/quantized_model.py MODEL [VARIANT ...] [--random-layers 4]

A variant is a scheme, in which MODEL is quantized as it loads; a checkpoint that is quantized already; or `fp32`. All
are in memory together and take turns, so that a change in the machine's load falls on all alike. It needs transformers
and psutil. On a first run the peaks include the compiler of the kernels.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from safetensors.torch import save_file

from cann_ops_tilelang.checkpoint.schemes import SCHEMES
from cann_ops_tilelang.integrations.transformers import load

PLAIN = {"bf16": torch.bfloat16, "fp32": torch.float32}
QWEN3_30B = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_30B_LAYERS, QWEN3_30B_VOCABULARY = 48, 151936
SHORT_PROMPT = 4


def write_random_mixture(folder: Path, layers: int, vocabulary: int | None) -> None:
    """Write some layers of Qwen3-30B-A3B. By default the vocabulary shrinks with them, so the head keeps its share."""
    vocabulary = vocabulary or QWEN3_30B_VOCABULARY * layers // QWEN3_30B_LAYERS
    config = transformers.Qwen3MoeConfig(**QWEN3_30B, num_hidden_layers=layers, vocab_size=vocabulary, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config)
    # Drawing every weight would take longer than the benchmark, so each tensor is some run of these.
    torch.manual_seed(0)
    pool = (0.02 * torch.randn(1 << 24)).bfloat16()

    def draw(shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        start, count = int(torch.randint(len(pool) // 2, ())), shape.numel()
        return pool[start : start + count].repeat(-(-count // (len(pool) - start)))[:count].view(shape)

    folder.mkdir(parents=True)
    shapes: dict[str, dict[str, torch.Size]] = {}
    for name, tensor in transformers.core_model_loading.revert_weight_conversion(model, model.state_dict()).items():
        layer = name.split(".")[2] if name.startswith("model.layers.") else "rest"
        shapes.setdefault(f"model-{layer}.safetensors", {})[name] = tensor.shape
    for shard, own in shapes.items():
        save_file({name: draw(shape) for name, shape in own.items()}, folder / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: shard for shard, own in shapes.items() for name in own}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call in a copy of this process, so that no memory that one model frees serves the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def peak(name: str, variant: str) -> int:
    """Return by how much the resident memory grows at most, while a model loads and runs one token."""
    before = psutil.Process().memory_info().rss
    loaded(name, variant)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def loaded(name: str, variant: str) -> Any:
    """One token is run, since transformers maps its files, which then are not resident before they are used."""
    if variant in PLAIN:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=PLAIN[variant])
    else:
        is_scheme = variant in SCHEMES
        model = load(name if is_scheme else variant, scheme=variant if is_scheme else None, dtype=torch.bfloat16)
    with torch.no_grad():
        model(torch.zeros(1, 1, dtype=torch.long))
    return model


class Clock(transformers.generation.BaseStreamer):
    """Notes when `generate` takes its prompt, and when it gives each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompt: int, tokens: int) -> list[float]:
    ids = torch.randint(model.config.get_text_config().vocab_size, (1, prompt), generator=torch.manual_seed(0))
    clock, lengths = Clock(), {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **lengths)
    return clock.times


def speeds(models: dict[str, Any], prompt: int, tokens: int, rounds: int) -> dict[str, tuple[float, float]]:
    """Return the median tokens a second of prefill and of decoding."""
    runs: dict[str, list[tuple[float, float]]] = {variant: [] for variant in models}
    for _ in range(rounds):
        for variant, model in models.items():
            start, first = generate(model, prompt, 1)
            _, *times = generate(model, SHORT_PROMPT, tokens + 1)
            runs[variant].append((prompt / (first - start), tokens / (times[-1] - times[0])))
    return {variant: tuple(map(statistics.median, zip(*own, strict=True))) for variant, own in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure a quantized model beside the same model in bf16.")
    parser.add_argument("model", help="A plain model: a folder, or a name on the hub.")
    parser.add_argument("variants", nargs="*", default=["fp8-block", "mxfp8", "mxfp4", "nvfp4"])
    parser.add_argument("--prompt", type=int, default=128, help="The tokens of a prefill.")
    parser.add_argument("--tokens", type=int, default=32, help="The tokens that are decoded in a round.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--random-layers", type=int, help="First write so many layers of a random mixture to MODEL.")
    parser.add_argument("--vocabulary", type=int, help="Of that mixture.")
    options = parser.parse_args()
    if options.random_layers:
        apart(write_random_mixture, Path(options.model), options.random_layers, options.vocabulary)

    variants = list(dict.fromkeys(["bf16", *options.variants]))
    models, peaks = {}, {variant: apart(peak, options.model, variant) for variant in variants}
    for variant in variants:
        models[variant] = loaded(options.model, variant)
        if variant not in PLAIN:
            generate(models[variant], options.prompt, 2)  # which builds the kernels
        generate(models[variant], SHORT_PROMPT, 4)
    found = speeds(models, options.prompt, options.tokens, options.rounds)

    print(f"{torch.get_num_threads()} threads, PyTorch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'':24}{'weights, MB':>16}{'peak, MB':>10}{'prefill, tokens/s':>20}{'decoding, tokens/s':>20}")
    sizes = {variant: model.get_memory_footprint() for variant, model in models.items()}
    for variant in models:
        memory = f"{sizes[variant] / 1e6:10.0f}{sizes[variant] / sizes['bf16']:6.2f}{peaks[variant] / 1e6:10.0f}"
        cells = (f"{own:13.1f}{own / plain:6.2f}×" for own, plain in zip(found[variant], found["bf16"], strict=True))
        print(f"{variant[-24:]:24}{memory}{''.join(cells)}")


if __name__ == "__main__":
    main()
