"""What a conversion refuses: the message names the cause and the place, and no model is left."""

import errno
import math
import os
import shutil

import pytest
import torch

from cann_ops_tilelang import checkpoint

from .models import INDEX, SCHEMES, contents, edit_json, layers, load, read_json, save, shard_name

UP = "layers.1.up.weight"


def truncate(path, size):
    os.truncate(path, size if size >= 0 else path.stat().st_size + size)


def point(source, shard, tensor=UP):
    edit_json(source / INDEX, lambda index: index["weight_map"].update({tensor: shard}))


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda source: truncate(source / shard_name(2), -1), ValueError, "2.safetensors is trunc.* layers.2.up.w"),
        (lambda source: truncate(source / shard_name(2), 20), ValueError, f"{shard_name(2)} is truncated"),
        (lambda source: truncate(source / shard_name(2), 0), ValueError, f"{shard_name(2)} is truncated"),
        (lambda source: (source / shard_name(1)).write_text("version https://git-lfs"), ValueError, "git lfs pull"),
        (lambda source: (source / shard_name(1)).unlink(), FileNotFoundError, f"shard .*{shard_name(1)} is missing"),
        (lambda source: (source / INDEX).unlink(), FileNotFoundError, f"neither model.safetensors nor {INDEX}"),
        (lambda source: (source / INDEX).write_text("{}"), ValueError, f"{INDEX} must have a weight_map"),
        (lambda source: (source / "config.json").unlink(), FileNotFoundError, "config.json is missing"),
        (lambda source: truncate(source / "config.json", 9), ValueError, "config.json is not valid JSON"),
        (lambda source: (source / "config.json").write_text("[]"), ValueError, "config.json must hold a JSON object"),
        (lambda source: point(source, "../model.safetensors"), ValueError, f"{INDEX} points outside .* {UP}"),
        (lambda source: point(source, "a/../../model.safetensors"), ValueError, "points outside"),
        (lambda source: point(source, str(source / shard_name(1))), ValueError, "points outside"),
        (lambda source: point(source, shard_name(0), "lost.weight"), ValueError, "lost.weight in .* does not hold it"),
        (
            lambda source: shutil.copy(source / shard_name(0), source / shard_name(1)),
            ValueError,
            f"{UP} in .* does not hold it",
        ),
        (lambda source: os.mkfifo(source / "log"), ValueError, "log is a pipe"),
        (lambda source: (source / "latest").symlink_to("."), ValueError, "latest is a loop of links"),
        (lambda source: (source / "self").symlink_to("self"), ValueError, "self is a loop of links"),
        (lambda source: (source / "tokenizer.json").symlink_to("gone"), FileNotFoundError, "tokenizer.json"),
        (shutil.rmtree, FileNotFoundError, "there is no folder"),
    ],
)
def test_a_damaged_source_is_refused_before_anything_is_written(damage, error, message, source, target):
    damage(source)
    with pytest.raises(error, match=message):
        checkpoint.quantize(source, target, "mxfp8")
    assert not contents(target)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scheme": "int4"}, ValueError, "scheme must be"),
        ({"scheme": "mxfp4", "block": 128}, ValueError, "block must be 32 for mxfp4"),
        ({"scheme": "fp8-block", "block": 0}, ValueError, "block must be positive"),
        ({"scheme": "fp8-block", "block": 32.0}, TypeError, "block must be an int"),
        ({"scheme": "nvfp4", "block": 32}, ValueError, "block must be 16 for nvfp4"),
        ({"scheme": "mxfp8", "scale_fmt": "ue8m0"}, ValueError, "scale_fmt is an option of fp8-block"),
        ({"scheme": "fp8-block", "scale_fmt": "e8m0"}, ValueError, "scale_fmt must be"),
        ({"scheme": "fp8-block", "expert_dtype": "fp4"}, ValueError, "expert_dtype is an option of deepseek-v4"),
        ({"scheme": "deepseek-v4"}, ValueError, "only for DeepSeek-V4. It converts with --scheme fp8-block, or"),
        ({"scheme": "mxfp8", "skip": ["dwon"]}, ValueError, "'dwon' matches no tensor"),
        ({"scheme": "mxfp8", "skip": ["*"]}, ValueError, "no weight of a linear layer left"),
    ],
)
def test_bad_options_are_refused(options, error, message, source, target):
    with pytest.raises(error, match=message):
        checkpoint.quantize(source, target, **options)
    assert not target.exists()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_weight_that_is_not_finite_is_located(scheme, value, tmp_path, target):
    shards = layers()
    shards[1][UP][100, 3] = value
    with pytest.raises(ValueError, match=rf"{UP} in .*{shard_name(1)} is not finite: it has {value} at \[100, 3\]"):
        checkpoint.quantize(save(tmp_path / "source", shards), target, scheme)
    assert {path.name for path in target.iterdir()} == {".unfinished", shard_name(0)}
    assert not list(target.rglob("*.partial"))


@pytest.mark.parametrize(
    ("scheme", "dtype", "value", "stored"),
    [("mxfp4", "fp16", 60000, 49152), ("mxfp8", "fp16", 65504, 57344), ("mxfp4", "bf16", 3.3e38, 1.5 * 2.0**127)],
)
@pytest.mark.level(1)
def test_a_weight_is_not_rounded_out_of_its_dtype(scheme, dtype, value, stored, tmp_path, target):
    x = torch.full((2, 32), value, dtype=torch.float16 if dtype == "fp16" else torch.bfloat16)
    report = checkpoint.quantize(save(tmp_path / "source", {UP: x}), target, scheme)
    assert report.errors == {UP: pytest.approx(1 - stored / float(x[0, 0]))}
    checkpoint.dequantize(target, tmp_path / "back", dtype)
    assert load(tmp_path / "back")[UP].unique().tolist() == [stored]


def test_a_weight_whose_square_overflows_is_no_fault(tmp_path, target):
    x = torch.full((2, 32), 2.0**100).bfloat16()
    assert checkpoint.quantize(save(tmp_path / "source", {UP: x}), target, "mxfp8").errors == {UP: 0}
    checkpoint.dequantize(target, tmp_path / "back")
    assert torch.equal(load(tmp_path / "back")[UP], x)
    with pytest.raises(ValueError, match=rf"{UP} .* dequantizes to inf at \[0, 0\].* too large for torch.float16"):
        checkpoint.dequantize(target, tmp_path / "half", "fp16")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantized_source_is_refused_without_its_config(scheme, source, tmp_path, target):
    checkpoint.quantize(source, tmp_path / "once", scheme)
    shutil.copy(source / "config.json", tmp_path / "once")
    with pytest.raises(ValueError, match=r"once is already quantized: layers\.0\.up\.weight"):
        checkpoint.quantize(tmp_path / "once", target, scheme)


def test_a_plain_source_is_not_dequantized(source, target):
    with pytest.raises(ValueError, match="source is not quantized"):
        checkpoint.dequantize(source, target)
    with pytest.raises(ValueError, match="dtype must be"):
        checkpoint.dequantize(source, target, torch.float64)


def test_transposed_weights_are_refused(tmp_path, target):
    with pytest.raises(ValueError, match="gpt2 model, whose weights are transposed"):
        checkpoint.quantize(save(tmp_path / "source", layers(), model_type="gpt2"), target, "mxfp4")


def weights_of(config):
    return config["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("scheme", "damage", "message"),
    [
        ("fp8-block", lambda tensors, _: tensors.pop(f"{UP}_scale_inv"), f"{UP} in .* has no scale: .*{UP}_scale_inv"),
        ("mxfp8", lambda tensors, _: tensors.pop(f"{UP}_scale"), f"{UP} in .* has no scale"),
        ("mxfp4", lambda tensors, _: tensors.pop(f"{UP}_scale"), f"{UP}_packed in .* has no scale"),
        ("fp8-block", lambda tensors, _: tensors.pop(UP), f"{UP}_scale_inv in .* no shard holds its quantized weight"),
        ("mxfp4", lambda tensors, _: tensors.pop(f"{UP}_packed"), f"{UP}_scale in .* is a scale"),
        ("fp8-block", lambda tensors, _: tensors[f"{UP}_scale_inv"][0, 1].fill_(math.nan), r"nan at \[0, 128\]"),
        ("mxfp4", lambda tensors, _: tensors[f"{UP}_scale"][90, 2].fill_(255), rf"{UP}_packed .* nan at \[90, 64\]"),
        ("mxfp8", lambda tensors, _: tensors[UP].view(torch.uint8)[5, 6].fill_(127), rf"{UP} .* nan at \[5, 6\]"),
        ("mxfp8", lambda tensors, _: tensors.update({f"{UP}_scale": torch.ones(128, 8)}), "must be F8_E8M0 or U8"),
        ("mxfp8", lambda tensors, _: tensors.update({f"{UP}_scale": torch.ones(8, 128).byte()}), "contradicts"),
        ("fp8-block", lambda tensors, _: tensors.update({"b.weight": torch.ones(2, 2).int()}), "b.weight .* is I32"),
        ("fp8-block", lambda _, config: config.update(weight_block_size=[64, 64]), r"\[1, 2\], which contradicts"),
        (
            "fp8-block",
            lambda _, config: config.update(weight_block_size=[8]),
            "config.json has a weight_block_size that",
        ),
        ("fp8-block", lambda _, config: config.update(weight_block_size=None), "one scale or one for each row"),
        (
            "fp8-block",
            lambda tensors, _: tensors.update({f"{UP}_scale": torch.ones(())}),
            f"{UP}_scale in .* is a scale",
        ),
        ("fp8-block", lambda _, config: config.update(quant_method="gptq"), "quant_method 'gptq'"),
        ("mxfp4", lambda _, config: weights_of(config).update(group_size=16), "'group_size': 16.* only FP8, MXFP8"),
        ("mxfp4", lambda _, config: config.update(transform_config={"a": 1}), "transform_config"),
        ("mxfp4", lambda _, config: config.pop("config_groups"), "no config_groups"),
    ],
)
def test_a_quantized_source_must_agree_with_itself(scheme, damage, message, source, tmp_path, target):
    checkpoint.quantize(source, tmp_path / "sound", scheme)
    tensors, config = load(tmp_path / "sound"), read_json(tmp_path / "sound" / "config.json")
    damage(tensors, config["quantization_config"])
    with pytest.raises(ValueError, match=message):
        checkpoint.dequantize(save(tmp_path / "damaged", tensors, **config), target)
    assert not contents(target)


def test_nothing_is_overwritten(source, tmp_path):
    model, notes = save(tmp_path / "model", layers(1)), tmp_path / "notes"
    notes.mkdir()
    (notes / "a.txt").write_text("a")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    for target, error, message in [
        (model, FileExistsError, "already holds a model"),
        (notes, FileExistsError, "must be new or empty, but it holds a.txt"),
        (notes / "a.txt", FileExistsError, "is a file"),
        (source, ValueError, "lies in the source"),
        (tmp_path / "link" / "fp8", ValueError, "lies in the source"),
    ]:
        with pytest.raises(error, match=message):
            checkpoint.quantize(source, target, "mxfp8")
    assert contents(tmp_path) == before


def test_a_disk_that_is_too_small_is_refused_at_the_start(source, target, monkeypatch):
    usage = shutil.disk_usage(source)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=r"No space left on device: 102,\d+ bytes are needed and 1,000 are free.*target"):
        checkpoint.quantize(source, target, "mxfp8")
    assert not contents(target)


def test_a_disk_that_fills_is_named_and_the_run_resumes(source, target, tmp_path, monkeypatch):
    pwrite, room = os.pwrite, iter(range(50))

    def write_a_little(descriptor, data, offset):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data[:2000], offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", write_a_little)
        with pytest.raises(OSError, match=f"No space left on device: .*target/{shard_name(1)}"):
            checkpoint.quantize(source, target, "mxfp8")
    assert not list(target.rglob("*.partial"))
    checkpoint.quantize(source, target, "mxfp8")
    checkpoint.quantize(source, tmp_path / "expected", "mxfp8")
    assert contents(target) == contents(tmp_path / "expected")


def test_a_shard_that_shrinks_during_the_run_is_named(source, target):
    with pytest.raises(ValueError, match=f"{shard_name(2)} has been truncated: it ends inside layers.2.up.weight"):
        checkpoint.quantize(source, target, "mxfp8", progress=lambda *_: truncate(source / shard_name(2), 999))
