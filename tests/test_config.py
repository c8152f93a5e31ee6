import math

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang import config

CORES = "OPS_TILELANG_NUM_VECTOR_CORES"


def test_the_cpu_has_pytorchs_threads_as_cores(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.set_num_threads(3)
    assert (config.get_num_ai_cores(device_index=None), config.cpu_threads()) == (3, 3)
    config.set_num_ai_cores(2)
    assert (config.get_num_ai_cores(), config.get_num_vector_cores(), config.cpu_threads()) == (2, 4, 2)
    assert config.get_num_ai_cores(0) == 3


def test_the_simulator_has_the_cores_of_an_ascend_950(monkeypatch):
    with ops.simulate("ascend"):
        assert (config.get_num_ai_cores(), config.get_num_vector_cores()) == (36, 72)
        assert config.get_device() == torch.device("cpu")
        config.set_num_ai_cores(17)
        assert config.get_num_vector_cores() == 34
        monkeypatch.setenv(CORES, "5")
        assert config.get_num_vector_cores() == 5


@pytest.mark.parametrize(("value", "error"), [(True, TypeError), (2.0, TypeError), (0, ValueError), (37, ValueError)])
def test_a_refused_core_count_keeps_the_earlier_one(value, error):
    with ops.simulate("ascend"):
        config.set_num_ai_cores(7)
        with pytest.raises(error, match="num_ai_cores"):
            config.set_num_ai_cores(value)
        assert config.get_num_ai_cores() == 7


@pytest.mark.parametrize("text", ["", "0", "-1", "73", "2.0", "all"])
def test_a_bad_vector_core_variable_is_an_error(text, monkeypatch):
    monkeypatch.setenv(CORES, text)
    with ops.simulate("ascend"), pytest.raises(ValueError, match=f"{CORES} must be an integer from 1 to 72"):
        config.get_num_vector_cores()


@pytest.mark.parametrize("target", ["cpu", "ascend-sim"])
def test_a_call_without_tokens_does_not_need_the_core_count(target, monkeypatch):
    from cann_ops_tilelang.evaluation.targets import running_on

    monkeypatch.setenv(CORES, "0")
    with running_on(target):
        ops.expand_to_mhc_forward(torch.empty(0, 128), torch.empty(0, 4, 128))
        with pytest.raises(ValueError, match=CORES):
            ops.expand_to_mhc_forward(torch.ones(1, 128).bfloat16(), torch.empty(1, 4, 128).bfloat16())


def test_settings_are_checked_and_reset():
    config.set_token_alignment(64)
    config.set_amax_clamp_for_quant("e2m1", 1)
    config.clear_runtime_caches()
    assert (config.get_token_alignment(), config.get_amax_clamp_for_quant("e2m1")) == (64, 1.0)
    for bad in (0, -1, math.inf, math.nan):
        with pytest.raises(ValueError, match="clamp_min_value"):
            config.set_amax_clamp_for_quant("e4m3", bad)
    with pytest.raises(ValueError, match="fmt"):
        config.get_amax_clamp_for_quant("e5m2")
    with pytest.raises(TypeError, match="token_alignment"):
        config.set_token_alignment(True)
    with pytest.raises(ValueError, match="token_alignment"):
        config.set_token_alignment(0)
    config.reset_runtime_config()
    assert config.get_token_alignment() == 128
    assert [config.get_amax_clamp_for_quant(fmt) for fmt in ("e4m3", "e2m1")] == [1e-4, 6 * 2.0**-126]


def test_ascend_is_required_only_when_asked_for():
    if config.is_ascend_available():
        assert config.get_device().type == "npu"
    else:
        with pytest.raises(RuntimeError, match="no Ascend runtime"):
            config.require_ascend()


def test_the_source_is_printed_at_each_call_while_asked_for(monkeypatch, capsys):
    weight = torch.ones(4, 64)
    for setting, prints in [("no", 0), ("On", 1), ("On", 1), ("0", 0)]:
        monkeypatch.setenv("OPS_TILELANG_PRINT_KERNEL_SOURCE", setting)
        ops.engram_fused_weight(weight, weight.clone())
        assert capsys.readouterr().out.count("#include") == prints
