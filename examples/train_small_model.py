"""Train a small byte-level language model with Engram and mHC, and beside it the same model in plain PyTorch.

    python examples/train_small_model.py
    torchrun --standalone --nproc-per-node 2 examples/train_small_model.py

The text is the help that comes with Python.
"""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import torch
from torch import Tensor, distributed

from cann_ops_tilelang import nn
from cann_ops_tilelang.nn import reference

BYTES, HEADS = 256, 4
BATCH, LENGTH = 8, 128


class Attention(torch.nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.qkv, self.output = torch.nn.Linear(hidden, 3 * hidden), torch.nn.Linear(hidden, hidden)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2).chunk(3, 1)
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.output(attended.transpose(1, 2).flatten(2))


class Model(torch.nn.Module):
    def __init__(self, hidden: int = 128, depth: int = 2, streams: int = 4) -> None:
        super().__init__()
        self.streams = streams
        self.embedding = torch.nn.Embedding(BYTES, hidden)
        self.ngrams = nn.NgramEmbedding(64, table_size=4000, heads=4)
        self.to_kv = torch.nn.Linear(64, (streams + 1) * hidden)
        self.gate = nn.EngramGate(hidden, streams)
        self.sublayers = torch.nn.ModuleList()
        for _ in range(depth):
            mlp = torch.nn.Linear(hidden, 2 * hidden), torch.nn.GELU(), torch.nn.Linear(2 * hidden, hidden)
            self.sublayers.append(torch.nn.Sequential(torch.nn.LayerNorm(hidden), Attention(hidden)))
            self.sublayers.append(torch.nn.Sequential(torch.nn.LayerNorm(hidden), *mlp))
        self.connections = torch.nn.ModuleList(nn.HyperConnection(hidden, streams) for _ in self.sublayers)
        self.head = nn.HyperHead(hidden, streams)
        self.output = torch.nn.Sequential(torch.nn.LayerNorm(hidden), torch.nn.Linear(hidden, BYTES))

    def forward(self, ids: Tensor) -> Tensor:
        residual = nn.mhc_expand(self.embedding(ids), self.streams)
        residual = self.gate(residual, self.to_kv(self.ngrams(ids)))
        for connection, sublayer in zip(self.connections, self.sublayers, strict=True):
            post, comb, x = connection(residual)
            residual = connection.post(sublayer(x), residual, post, comb)
        return self.output(self.head(residual))


class PlainModel(Model):
    """The same parameters under plain PyTorch's formulas."""

    def forward(self, ids: Tensor) -> Tensor:
        residual = reference.mhc_expand(self.embedding(ids), self.streams)
        residual = reference.engram_gate(residual, self.to_kv(self.ngrams(ids)), *self.gate.parameters())
        for connection, sublayer in zip(self.connections, self.sublayers, strict=True):
            post, comb, x = reference.mhc_pre(residual, connection.fn, connection.scale, connection.base)
            residual = reference.mhc_post(sublayer(x), residual, post, comb)
        return self.output(reference.mhc_head(residual, self.head.fn, self.head.scale, self.head.base))


def loss_of(model: torch.nn.Module, batch: Tensor) -> Tensor:
    """Return the cross entropy of predicting each byte from those before it."""
    return torch.nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def train(kind: type[Model], steps: int) -> tuple[list[float], float]:
    """Return each step's loss on this rank's share of the batch, and the median seconds of a step."""
    torch.manual_seed(0)
    model: torch.nn.Module = kind()
    rank, ranks = 0, 1
    if distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, LENGTH + 1, 1)
    losses, seconds = [], []
    for starts in torch.randint(len(windows), (steps, BATCH)):
        begin = time.perf_counter()
        loss = loss_of(model, windows[starts[rank::ranks]])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - begin)
    return losses, statistics.median(seconds)


def report(steps: int) -> str:
    """Train both models, and return their losses side by side."""
    (ours, our_seconds), (plain, plain_seconds) = train(Model, steps), train(PlainModel, steps)
    shown = sorted({*range(0, steps, -(-steps // 10)), steps - 1})
    rows = [f"{step:>6} {ours[step]:>9.4f} {plain[step]:>9.4f}" for step in shown]
    times = f"{'ms':>6} {our_seconds * 1e3:>9.1f} {plain_seconds * 1e3:>9.1f}"
    return "\n".join([f"{'step':>6} {'kernels':>9} {'plain':>9}", *rows, times])


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small model with Engram and mHC.")
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be positive")
    if not distributed.is_torchelastic_launched():
        print(report(steps))
        return
    distributed.init_process_group("gloo")
    table = report(steps)
    if distributed.get_rank() == 0:
        print(table)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
