"""Time attention's operators at real head sizes, beside PyTorch's fp32 `mm` and its own way to the same result.

python benchmarks/attention.py
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import cann_ops_tilelang as ops
from cann_ops_tilelang.evaluation.timing import time_in_turns

ROUNDS, SIDE = 5, 1536


def gather_and_softmax(q: Tensor, kv: Tensor, sinks: Tensor, indices: Tensor) -> Tensor:
    """In fp32, since without bf16 instructions PyTorch's products of bf16 are no rival."""
    keys = kv[0, indices[0]].float()
    scores = q[0].float() @ keys.mT * q.shape[-1] ** -0.5
    weights = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], -1).softmax(-1)
    return (weights[..., :-1] @ keys).to(q.dtype)[None]


def dense_indexer(q: Tensor, weights: Tensor, keys: Tensor, counts: Tensor, k: int) -> Tensor:
    scores = ((q.float() @ keys.float().mT).relu() * weights[..., None]).sum(2)
    return scores.masked_fill(torch.arange(keys.shape[1]) >= counts[..., None], -torch.inf).topk(k).indices


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads = (each.transpose(1, 2) for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)


def compare(name: str, products: int, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    """`products` is the number of multiplications that the formula needs."""
    square = torch.randn(SIDE, SIDE)
    seconds = time_in_turns({"ours": ours, "theirs": theirs, "mm": partial(torch.mm, square, square)}, ROUNDS)
    share, gain = products / seconds["ours"] / (SIDE**3 / seconds["mm"]), seconds["theirs"] / seconds["ours"]
    print(f"{name}: {seconds['ours'] * 1e3:.0f} ms, {share:.0%} of mm's rate, {gain:.2f}x PyTorch", flush=True)


def both_ways(name: str, products: int, inputs: list[Tensor], *functions: Callable[..., Tensor]) -> None:
    """The forward has two such products, and the backward five, of which one computes the scores again."""

    def train(function: Callable[..., Tensor]) -> object:
        out = function(*leaves)
        return torch.autograd.grad(out, leaves, out.detach())

    leaves = [each.clone().requires_grad_() for each in inputs]
    compare(f"{name}, forward", 2 * products, *(partial(each, *inputs) for each in functions))
    compare(f"{name}, forward and backward", 7 * products, *(partial(train, each) for each in functions))


def main() -> None:
    tokens, size, rows = 64, 512, 4096
    window = torch.arange(tokens)[:, None] + torch.arange(128)
    indices = torch.cat([window, torch.rand(tokens, rows - 256).topk(512).indices + 256], 1)[None]
    compiled = torch.compile(gather_and_softmax, dynamic=False)
    for heads, dtype in ((64, torch.float32), (64, torch.bfloat16), (128, torch.float32)):
        inputs = [
            torch.randn(1, tokens, heads, size).to(dtype),
            torch.randn(1, rows, size).to(dtype),
            torch.randn(heads),
        ]
        both_ways(
            f"sparse attention, {heads} heads, {dtype}",
            indices.numel() * heads * size,
            inputs,
            lambda q, kv, sinks: ops.nn.sparse_attention(q, kv, indices, sinks),
            partial(compiled, indices=indices),
        )

    q, keys = torch.randn(1, tokens, 64, 128), torch.randn(1, rows, 128)
    given = q, torch.randn(1, tokens, 64), keys, torch.full((1, tokens), rows), 512
    indexers = ops.lightning_indexer, torch.compile(dense_indexer)
    compare("indexer", q.numel() * rows, *(partial(each, *given) for each in indexers))

    tokens, ends = 2048, torch.arange(1, 2049, dtype=torch.int32)
    spans = torch.stack([torch.zeros_like(ends), ends], -1)[None]
    inputs = [torch.randn(1, tokens, heads, 128) for heads in (8, 2, 2)]
    products = inputs[0].numel() * (tokens + 1) // 2
    both_ways("causal spans", products, inputs, lambda *each: ops.span_attention_forward(*each, spans)[0], causal)


if __name__ == "__main__":
    main()
