"""The `quantization_config` of a converted model, which tells loaders what is quantized and how.

transformers and vLLM each match its lists against their own names for the modules, and by their own rules.
"""

import re
from collections.abc import Iterable

from cann_ops_tilelang.checkpoint import configs, names
from cann_ops_tilelang.checkpoint.configs import Config
from cann_ops_tilelang.checkpoint.encodings import Encoding
from cann_ops_tilelang.checkpoint.selection import Model, Selection, is_deepseek_v4

_EXPERTS = r"re:.*\.experts(\.\d+\..*)?$"


def describe(model: Model, selection: Selection) -> tuple[Config, list[str]]:
    """Return the fields that the config gains, and the modules that they list as not quantized."""
    kept = names.kept_modules(model.tensors.values(), set(selection.encodings))
    if not model.architecture:
        kept.update(names.tied_heads(model.config, model.tensors))
    kept.update(_prediction_layers(kept, model.config))
    quantized = {module for name in selection.encodings for module in model.modules(name)}
    return (_fp8 if selection.scheme.is_fp8 else _compressed_tensors)(model, selection, kept, quantized)


def _prediction_layers(kept: set[str], config: Config) -> list[str]:
    """vLLM numbers DeepSeek-V4's layers of multi-token prediction on from the others."""
    count = config.get("num_hidden_layers")
    found = filter(None, (re.fullmatch(r"mtp\.(\d+)\.([eh]_proj)", name) for name in kept))
    return [f"model.layers.{count + int(each[1])}.{each[2]}" for each in found] if type(count) is int else []


def _fp8(model: Model, selection: Selection, kept: set[str], quantized: set[str]) -> tuple[Config, list[str]]:
    """transformers renames each entry, and then skips the modules that begin or end with it."""
    architecture, scheme = model.architecture, selection.scheme
    renamed = architecture.renamed if architecture else str
    alike = re.compile(r"\.experts\.[1-9]")  # the first expert stands for a layer's hundreds
    touched = {part for module in quantized if not alike.search(module) for part in _matches(module)}
    listed = {name for name in kept if renamed(name) not in touched}
    entries = set(map(renamed, listed))
    for module in architecture.replaceable() if architecture else kept - listed:
        if module not in quantized and entries.isdisjoint(_matches(module)):
            is_safe = renamed(module) == module and module not in touched
            listed.add(module if is_safe else f"^{re.escape(module)}$")
    account = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(scheme.dense.block),
        **({"scale_fmt": "ue8m0"} if scheme.scale_fmt == "ue8m0" else {}),
        "modules_to_not_convert": sorted(listed),
    }
    # vLLM looks beside the account, and takes "fp4" if it finds nothing. DeepSeek-V4.1 has it inside.
    is_v4 = scheme.name == "deepseek-v4" or is_deepseek_v4(model.config)
    experts = {"expert_dtype": scheme.expert_dtype} if is_v4 else {}
    return experts | {configs.QUANTIZATION: account | experts}, sorted(listed)


def _matches(module: str) -> list[str]:
    """Return the entries that would skip a module: its parents, and every end of its name."""
    parents = [module[: dot.start()] for dot in re.finditer(r"\.", module)]
    return parents + [module[start:] for start in range(len(module))]


def _compressed_tensors(
    model: Model, selection: Selection, kept: set[str], quantized: set[str]
) -> tuple[Config, list[str]]:
    if model.architecture:
        kept.update(model.architecture.replaceable())
    # vLLM asks about experts under these names, whatever theirs are.
    for experts in [name for name in kept - quantized if name.endswith(".experts")]:
        kept.update(f"{experts}.0.{part}_proj" for part in ("gate", "up", "down"))
    skipped, dense = sorted(kept - quantized), selection.scheme.dense

    groups: list[tuple[list[str], Encoding]] = [(["Linear"], dense)]
    wider = {name: each for name, each in selection.encodings.items() if each != dense and not names.experts_of(name)}
    if wider:
        modules = {module for name in wider for module in (*model.modules(name), names.fused_module(name))}
        others = {names.fused_module(name) for name in selection.encodings if name not in wider} | quantized - modules
        groups.append(([*sorted(modules), *_patterns(modules, others)], next(iter(wider.values()))))
    # For its experts, transformers takes the first group with a pattern that has the word.
    if selection.experts and (wider or selection.experts != dense):
        groups.insert(0, ([_EXPERTS], selection.experts))
    account = {
        "quant_method": "compressed-tensors",
        "format": dense.group()["format"] if len(groups) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{number}": {"targets": targets} | encoding.group()
            for number, (targets, encoding) in enumerate(groups)
        },
        "ignore": [*skipped, *_patterns(skipped, quantized)],
    }
    return {configs.QUANTIZATION: account}, skipped


def _patterns(modules: Iterable[str], others: Iterable[str]) -> list[str]:
    """Return patterns that still match the modules where a loader has moved them, and none of the others."""
    return [rf"re:(.*\.)?{re.escape(ending)}$" for ending in names.endings(modules, others)]
