"""Time a forward and backward of `nn.linear_cross_entropy` on the CPU beside the plain formula, with its peak memory.

    python benchmarks/linear_cross_entropy.py [--tokens 2048] [--vocabulary 32000] [--hidden 768] [--rounds 3]

The plain formula runs in fp32. The peak is that of the resident set, above the inputs and with the gradients.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch

from cann_ops_tilelang import nn
from cann_ops_tilelang.evaluation import compare, timing
from cann_ops_tilelang.testing.memory_profiles import start_measuring

TOLERANCE = 1e-4
"""On `compare.diff` from the plain formula, which covers the rounding of the inputs to bf16."""


def step(
    function: Callable[..., torch.Tensor], x: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    loss = function(*leaves, targets)
    loss.backward()
    return loss.detach(), *(each.grad for each in leaves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"tokens": 2048, "vocabulary": 32000, "hidden": 768, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    x = torch.randn(options.tokens, options.hidden)
    weight = torch.randn(options.vocabulary, options.hidden) / options.hidden**0.5
    targets = torch.randint(options.vocabulary, (options.tokens,))
    prompted = targets.masked_fill(torch.arange(options.tokens) < options.tokens * 3 // 4, -100)

    plain, ours = nn.reference.linear_cross_entropy, nn.linear_cross_entropy
    checked = {
        "plain, compiled": partial(step, torch.compile(plain, dynamic=False), x, weight, targets),
        "ours, fp32": partial(step, ours, x, weight, targets),
        "ours, bf16": partial(step, ours, x.bfloat16(), weight.bfloat16(), targets),
    }
    calls = {"plain": partial(step, plain, x, weight, targets), **checked}
    calls["ours, fp32, 3/4 ignored"] = partial(step, ours, x, weight, prompted)
    expected = calls["plain"]()
    for name, call in checked.items():
        if not all(compare.diff(*pair) < TOLERANCE for pair in zip(call(), expected, strict=True)):
            raise SystemExit(f"{name} gave a wrong result")

    seconds = timing.time_in_turns(calls, options.rounds)
    for name, call in calls.items():
        peak = start_measuring("cpu")
        call()
        print(f"{name:24} {seconds[name]:7.2f} s {seconds['plain'] / seconds[name]:6.2f}x {peak():7.0f} MiB")


if __name__ == "__main__":
    main()
