"""`HyperConnection` and `HyperHead`."""

import pytest
import torch
from torch import distributed

from cann_ops_tilelang import nn
from cann_ops_tilelang.evaluation.compare import diff
from cann_ops_tilelang.nn import reference


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (nn.HyperConnection, {"fn": (24, 128), "base": (24,), "scale": (3,)}),
        (nn.HyperHead, {"fn": (4, 128), "base": (4,), "scale": (1,)}),
    ],
)
def test_the_state_dict(layer, shapes):
    assert {name: tensor.shape for name, tensor in layer(32).state_dict().items()} == shapes
    assert layer(32, learned_norm=True).state_dict().keys() == {*shapes, "norm_weight"}


@pytest.mark.parametrize("streams", [4, *(pytest.param(count, marks=pytest.mark.level(1)) for count in (1, 2))])
def test_fresh_layers_are_nearly_a_plain_residual_network(streams):
    x, sublayers = torch.randn(2, 9, 64), [torch.nn.Linear(64, 64) for _ in range(4)]
    residual = nn.mhc_expand(x, streams)
    for sublayer in sublayers:
        connection = nn.HyperConnection(64, streams)
        post, comb, layer_input = connection(residual)
        residual = connection.post(sublayer(layer_input), residual, post, comb)
        x = x + sublayer(x)
    assert diff(nn.HyperHead(64, streams)(residual).detach(), x.detach()) < 1e-4


def test_fresh_streams_keep_apart():
    _, comb, _ = nn.HyperConnection(64)(torch.randn(9, 4, 64))
    assert (comb - torch.eye(4)).abs().max() < 2e-3


@pytest.mark.parametrize("options", [{}, {"sinkhorn_iters": 2, "post_mult": 1.0, "eps": 0.1, "norm_eps": 0.5}])
def test_the_options_reach_the_function_and_default_to_deepseeks(options):
    connection, residual = nn.HyperConnection(64, learned_norm=True, **options), torch.randn(9, 4, 64)
    for parameter in connection.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    options = {"sinkhorn_iters": 20, "post_mult": 2.0, "eps": 1e-6, "norm_eps": 1e-6} | options
    pre, post, comb = reference.mhc_mixes(residual, **connection.state_dict(), **options)
    torch.testing.assert_close(connection.mixes(residual), (pre, post, comb))
    torch.testing.assert_close(connection(residual), (post, comb, connection.apply_mix(residual, pre)))


@pytest.mark.parametrize("layer", [nn.HyperConnection, nn.HyperHead])
def test_a_layer_built_on_the_meta_device_can_be_initialised(layer):
    built = layer(32, device="meta").to_empty(device="cpu")
    built.reset_parameters()
    assert torch.equal(built.base, layer(32).base)


@pytest.mark.parametrize("layer", [nn.HyperConnection, nn.HyperHead])
def test_bad_sizes_are_refused(layer):
    with pytest.raises(ValueError, match="streams must be positive"):
        layer(32, 0)
    with pytest.raises(ValueError, match="norm_eps must"):
        layer(32, norm_eps=-1)
    with pytest.raises(ValueError, match=r"residual must have shape \(..., 4, 32\), got \(5, 2, 64\)"):
        layer(32)(torch.ones(5, 2, 64))


@pytest.mark.parametrize("ranks", [2, 5])  # 5 divide no size, and leave some ranks without a shard
@pytest.mark.parametrize("layer", [nn.HyperConnection, nn.HyperHead])
@pytest.mark.level(1)
def test_a_sharded_layer_starts_with_the_usual_parameters(layer, ranks):
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.manual_seed(0)
    usual, shards = layer(8, learned_norm=True).state_dict(), []
    for rank in range(ranks):
        distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
        try:
            # PyTorch caches shardings by mesh, so each rank of this one process needs a mesh with a name of its own.
            mesh = distributed.init_device_mesh("cpu", (ranks,), mesh_dim_names=(f"rank {rank}",))
            sharded = fully_shard(layer(8, learned_norm=True, device="meta"), mesh=mesh).to_empty(device="cpu")
            torch.manual_seed(0)
            sharded.reset_parameters()
            shards.append({name: each.detach().to_local() for name, each in sharded.named_parameters()})
        finally:
            distributed.destroy_process_group()
    joined = {name: torch.cat([shard[name] for shard in shards]) for name in usual}
    torch.testing.assert_close(joined, dict(usual), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (nn.HyperConnection, {"streams": 65}, "stream count of at most 64, got 65"),
        (nn.HyperConnection, {"sinkhorn_iters": 1025}, "round count of at most 1024, got 1025"),
        (nn.HyperHead, {"streams": 10**6}, "stream count of at most 1024, got 1000000"),
    ],
)
def test_a_layer_that_no_back_end_runs_is_not_built(layer, options, message):
    with pytest.raises(NotImplementedError, match=f"{layer.__name__} takes a {message}"):
        layer(8, **options)
