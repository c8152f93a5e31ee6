"""What each of two processes runs, to compare a patched model under DDP and FSDP2 with a plain one alone."""

import copy
import itertools
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ..gradients import assert_all_close
from .twins import operator_calls, patch, tokens, twins


def sharded(model):
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def backward(model, ids):
    model(ids, labels=ids, use_cache=False).loss.backward()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    original, ids = twins()[1].train(), tokens(4)
    plain = copy.deepcopy(original)
    backward(plain, ids)
    expected = {name: each.grad for name, each in plain.named_parameters() if each.grad is not None}
    # The indexer gets no gradient.
    wrappers = partial(DistributedDataParallel, find_unused_parameters=True), sharded
    for wrap, keep_logits in itertools.product(wrappers, (True, False)):
        model = patch(copy.deepcopy(original), keep_logits=keep_logits)
        calls = operator_calls(partial(backward, wrap(model), ids.chunk(2)[dist.get_rank()]))
        assert (calls["sparse_attention_backward"], calls["grouped_linear"]) == (3, 6)
        grads = {name: each.grad for name, each in model.named_parameters() if name in expected}
        assert_all_close(
            {name: each.full_tensor() if wrap is sharded else each for name, each in grads.items()}, expected, 1e-7
        )
        print("matches", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
