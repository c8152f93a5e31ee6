"""Measure the perplexity of a model in each scheme of the converter, beside torchao's NVFP4 and llama.cpp's types.

    python benchmarks/checkpoint_quality.py [MODEL] [--gguf FILE ...]

Each model is dequantized and then run in fp32, so only the weights differ. It needs transformers and torchao, and for
GGUF files the package gguf.
"""

import argparse
import inspect
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor, nn
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from cann_ops_tilelang import checkpoint

SCHEMES = ("fp8-block", "mxfp8", "nvfp4-mixed", "nvfp4", "mxfp4")
TORCHAO = "torchao's NVFP4"
WINDOWS, WINDOW = 8, 512
# Both come with Python: its help, which is prose, and the source of a module.
TEXTS = {"help": "".join(topics.values()), "code": inspect.getsource(argparse)}


def load(name: str | Path, **options: str) -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def models(name: str, files: list[Path]) -> Iterator[tuple[str, float, nn.Module]]:
    """Yield each model's label, its bits for a weight of a linear layer, and the model."""
    yield "bf16", 16, load(name)
    for scheme in SCHEMES:
        with tempfile.TemporaryDirectory() as work:
            report = checkpoint.quantize(name, Path(work, "quantized"), scheme)
            checkpoint.dequantize(Path(work, "quantized"), Path(work, "plain"))
            yield scheme, report.bits, load(Path(work, "plain"))
    model = load(name)
    for layer in model.get_decoder().modules():
        if isinstance(layer, nn.Linear):
            weight = layer.weight.data
            scale = per_tensor_amax_to_scale(weight.abs().max())
            weight.copy_(NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale).dequantize(torch.float32))
    yield TORCHAO, 4.5, model
    for path in files:
        yield path.stem, *from_gguf(load(name), path)


def from_gguf(model: nn.Module, path: Path) -> tuple[float, nn.Module]:
    """Give a Llama the linear layers of a GGUF file. Its embedding stays, as it does in the other schemes."""
    import gguf

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    bits = count = 0
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            tensor = stored[f"{names.get_name(name)}.weight"]
            weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            if name.endswith(("q_proj", "k_proj")):  # llama.cpp interleaves the two halves of each head
                weight = weight.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            layer.weight.data.copy_(weight)
            bits, count = bits + 8 * tensor.n_bytes, count + weight.numel()
    return bits / count, model


@torch.no_grad()
def loss(model: nn.Module, windows: Tensor) -> float:
    return sum(float(model(ids[None], labels=ids[None]).loss) for ids in windows) / len(windows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what each scheme costs in perplexity.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="The same model, from llama-quantize.")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    texts = [
        tokenizer(text[:30000], return_tensors="pt").input_ids[0, : WINDOWS * WINDOW].view(WINDOWS, WINDOW)
        for text in TEXTS.values()
    ]
    print(f"{'':16}{'bits':>6}", *(f"{name:>16}" for name in TEXTS))
    losses = {}
    for label, bits, model in models(options.model, options.gguf):
        losses[label] = torch.tensor([loss(model, windows) for windows in texts], dtype=torch.float64)
        pairs = zip(losses[label].tolist(), losses["bf16"].tolist(), strict=True)
        cells = (f"{math.exp(own):8.2f}{math.exp(own - plain) - 1:+8.1%}" for own, plain in pairs)
        print(f"{label:16}{bits:6.2f}", *cells, flush=True)
    shares = (losses["nvfp4"] - losses["bf16"]) / (losses[TORCHAO] - losses["bf16"])
    print(f"The rise in loss of nvfp4, as a share of that of {TORCHAO}:", *(f"{share:.0%}" for share in shares))


if __name__ == "__main__":
    main()
