"""Pooling tokens into entries: known values, and gates and members that are unusual."""

import pytest
import torch

from cann_ops_tilelang import compress_backward, compress_forward
from cann_ops_tilelang.attention import reference
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.evaluation.targets import TARGETS
from cann_ops_tilelang.testing.params import for_backend

WIDTH = 4  # whole packs, as in the smoke test, whose kernels these share


def test_known_values(device):
    """With overlap, the second entry pools the first columns of tokens 0 and 1 with the second of token 3."""
    values, bias = torch.tensor([[[8.0, 1], [16, 5], [99, 99], [99, 4]]]), torch.tensor([[1.0, 1], [2, 3]]).log()
    values, bias = (each.repeat_interleave(WIDTH, -1).to(device) for each in (values, bias))
    members = torch.tensor([[[0, 1], [3, -1], [-1, -1], [-1, -1]]], device=device)
    entries = compress_forward(values, torch.zeros_like(values), bias, members, True)
    torch.testing.assert_close(entries[0].cpu(), torch.tensor([4, 11, 99, 0.0])[:, None].expand(-1, WIDTH))


def test_large_gates_do_not_overflow_and_a_token_in_no_group_is_not_read(device):
    values, grad = torch.randn(1, 6, WIDTH), torch.randn(1, 2, WIDTH)
    gates = torch.tensor([-torch.inf, 1e4, 1e4 - 1, 0, -1e4, -1e4 + 2])[None, :, None].repeat(1, 1, WIDTH)
    arguments = values, gates, torch.zeros(3, WIDTH), torch.tensor([[[0, 1, 2], [-1, 4, 5]]])
    expected = reference.compress_forward(*arguments), *reference.compress_backward(grad, *arguments)
    values[:, 3] = gates[:, 3] = torch.nan
    arguments = [each.to(device) for each in arguments]
    actual = compress_forward(*arguments), *compress_backward(grad.to(device), *arguments)
    assert all(diff(one.cpu(), other) < 1e-10 for one, other in zip(actual, expected, strict=True))


@pytest.mark.parametrize("members", [[0, 1, 1, 2], [0, 2, -1, 1], [0, 1, 2, 4], [0, 1, 2, -2]])
def test_the_cpu_refuses_members_that_do_not_rise_or_are_no_tokens(members):
    values = torch.ones(1, 4, 2)
    with pytest.raises(ValueError, match="members must be -1 or tokens below 4, which rise"):
        compress_forward(values, values, torch.ones(2, 2), torch.tensor(members).view(1, 2, 2), True)


@pytest.mark.parametrize("device", [for_backend(name) for name in TARGETS[1:]], indirect=True)
@pytest.mark.parametrize("outside", [4, -2, 2**32 + 1])
def test_on_an_accelerator_a_member_that_is_no_token_is_an_empty_place(outside, device):
    values, gates, bias = torch.randn(1, 4, WIDTH), torch.randn(1, 4, WIDTH), torch.randn(2, WIDTH)
    grad, members = torch.randn(1, 2, WIDTH), torch.tensor([[[0, -1], [2, 3]]])
    expected = reference.compress_backward(grad, values, gates, bias, members)
    members[0, 0, 1] = outside
    actual = compress_backward(*(each.to(device) for each in (grad, values, gates, bias, members)))
    torch.testing.assert_close([each.cpu() for each in actual], list(expected))
