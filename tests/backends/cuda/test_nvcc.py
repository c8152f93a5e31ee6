"""The kernels at the widths of models, through NVIDIA's compiler. No GPU is needed."""

import dataclasses
import functools
import re
import subprocess

import pytest
import torch

from cann_ops_tilelang import simulate
from cann_ops_tilelang.backends import cuda, dry_run
from cann_ops_tilelang.backends.cuda import lowering
from cann_ops_tilelang.evaluation import benchmark, cases, coverage
from cann_ops_tilelang.evaluation.case import Case, Model, everywhere

pytestmark = pytest.mark.sweep

ARCHITECTURES = ["sm_80", "sm_89", "sm_90a", "sm_100a"]
OPERATORS = [each for each in cases.operators() if "cuda" in each.backends]
WIDTHS = 4096, 7168
SIXTEEN_BYTES = r"(\.global)?(\.nc)?\.(v4\.[bsuf]32|v2\.[bsuf]64)"


def at_width(case, width):
    parameters = dict(case.variant.parameters)
    if "shape" in parameters:
        parameters["shape"] = (3, width)
        parameters |= {"axis": 0 if parameters["axis"] else 1} if "axis" in parameters else {}
    parameters |= {name: size for name, size in (("hidden", width), ("width", 4 * width)) if name in parameters}
    if parameters.get("group", 0) > 1024:
        parameters["group"] = width
    tokens = 3 * (parameters.get("sequences") or 1)
    return benchmark.with_tokens(Case(case.operator, dataclasses.replace(case.variant, parameters=parameters)), tokens)


kernel_of = functools.cache(cuda.Kernel)


def kernels_of(case):
    """Return the kernels that a case launches, without running them."""
    with dry_run.listing() as launched, simulate("cuda"):
        case.operator.function(**case.arguments())
    return list(map(kernel_of, launched))


def family_kernels(family):
    """Map every kernel of a family's portable cases to the case, and tell which of them stream."""
    kernels, streaming = {}, set()
    for operator in (each for each in OPERATORS if each.family == family):
        variants = *operator.benchmarks, *operator.device_benchmarks, *operator.checks
        for variant in (each for each in variants if each.portable):
            for width in WIDTHS:
                case = at_width(Case(operator, variant), width)
                launched = kernels_of(case)
                kernels = dict.fromkeys(launched, case) | kernels
                if operator.streaming and variant in operator.benchmarks:
                    # A sum of a few partials may follow the kernel that streams.
                    streaming.update(each for each in launched if each.definition.function != "add_partials")
    return kernels, streaming


def compile_together(nvcc, architecture, kernels, folder):
    """Return what ptxas says of each kernel, and its PTX. One unit parses the headers once."""
    from tilelang.contrib.nvcc import default_compile_options

    def numbered(number, lowered):
        """Dynamic shared memory is declared `extern`, so two kernels cannot give one name different types."""
        shared = re.search(r"extern __shared__ .* (\w+)\[\]", lowered.source)
        source = re.sub(rf"\b{shared[1]}\b", f"shared{number}", lowered.source) if shared else lowered.source
        return source.replace(lowered.entry, f"kernel{number}")

    sources = (numbered(n, each.lowered) for n, each in enumerate(kernels))
    (folder / "all.cu").write_text("\n".join(sources))
    options = default_compile_options(list(lowering.NVCC_FLAGS))
    command = [nvcc, "--cubin", f"-arch={architecture}", *options, "-w", "--ptxas-options=-v", "--keep", "all.cu"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    def by_kernel(text, start):
        _, *pieces = re.split(rf"{start}kernel(\d+)", text)
        return {kernels[int(number)]: body for number, body in zip(pieces[::2], pieces[1::2], strict=True)}

    reports = by_kernel(result.stdout + result.stderr, "Compiling entry function '")
    return reports, by_kernel((folder / "all.ptx").read_text(), r"\.entry ")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.family(name)) for name in sorted({each.family for each in OPERATORS})],
)
def test_every_kernel_compiles_exactly_and_without_spills(family, architecture, nvcc, tmp_path, capsys):
    kernels, streaming = family_kernels(family)
    reports, programs = compile_together(nvcc, architecture, list(kernels), tmp_path)
    faults, registers = [], {}
    for kernel, case in kernels.items():
        report, ptx = reports[kernel], programs[kernel]
        registers[case.id] = int(re.search(r"Used (\d+) registers", report)[1])
        frame, *spills = map(
            int, re.search(r"(\d+) bytes stack frame, (\d+) bytes spill.*?(\d+) bytes", report).groups()
        )
        wrong = {
            "spills": any(spills),
            "keeps an array in local memory": frame > (8 if "assert" in kernel.lowered.source else 0),
            "has a floating-point atomic": re.search(r"\b(atom|red)\.(?!\S*\.[su]32\b)", ptx),
            "divides approximately": re.search(r"\b(div|rcp|r?sqrt)\.(approx|full)", ptx),
            "flushes subnormals": family == "quant" and re.search(r"(?<!ex2\.approx)\.ftz", ptx),  # `expf` has that
            "has no 16-byte load": kernel in streaming and not re.search(rf"\bld{SIXTEEN_BYTES}", ptx),
            "has no 16-byte store": kernel in streaming
            and "sf_only" not in case.operator.name
            and not re.search(rf"\bst{SIXTEEN_BYTES}", ptx),
        }
        faults += [f"{case.id} {what}" for what, is_so in wrong.items() if is_so]
    with capsys.disabled():
        print(
            f"\n{len(kernels)} kernels of {family} for {architecture}, with up to {max(registers.values())} registers"
        )
    assert faults == []


@pytest.mark.family("attention")
def test_every_kernel_of_a_patched_deepseek_v4_flash_compiles_without_spills(nvcc, tmp_path):
    pytest.importorskip("transformers", minversion="5.27").DeepseekV4Config().save_pretrained(tmp_path)
    from cann_ops_tilelang.integrations.transformers.warming import skeleton

    with simulate("cuda"):
        kernels = list(map(kernel_of, skeleton.kernels_of(str(tmp_path), [torch.bfloat16], trains=True)))
    reports, _ = compile_together(nvcc, "sm_90a", kernels, tmp_path)
    assert len(reports) == len(kernels) > 50
    assert [str(each.definition) for each in kernels if re.search(r"[1-9]\d* bytes (stack|spill)", reports[each])] == []


@pytest.mark.parametrize(("architecture", "kibibytes"), [("sm_80", 163), ("sm_89", 99), ("sm_90a", 227)])
def test_attention_to_wide_heads_fits_each_gpu(architecture, kibibytes, nvcc, tmp_path, monkeypatch):
    """How much of a window these kernels keep depends on the GPU's shared memory."""
    monkeypatch.setattr(cuda, "shared_memory_limit", lambda _: kibibytes << 10)
    operators = cases.operators(["sparse_attention_forward", "sparse_attention_backward", "lightning_indexer"])
    calls = coverage.calls(operators, Model([], dtypes=["bf16", "fp32"]))
    calls += [Case(operators[-1], everywhere(tokens=3, size=256, dtype=dtype)) for dtype in ("bf16", "fp32")]
    kernels = list(dict.fromkeys(kernel for case in calls for kernel in kernels_of(case)))
    reports, _ = compile_together(nvcc, architecture, kernels, tmp_path)
    for kernel in kernels:
        kernel.lowered.require_shared_memory(kibibytes << 10)
    assert [str(each.definition) for each in kernels if " 0 bytes stack frame" not in reports[each]] == []


@pytest.mark.parametrize("operator", ["engram_gate_bwd", "mhc_multilayer_recompute", "per_block_cast_lossless"])
def test_tilelangs_jit_builds_the_simulated_source(operator, nvcc):
    (kernel,) = kernels_of(at_width(benchmark.select(cases.operators([operator]), quick=True)[0], WIDTHS[-1]))
    for capability in ((8, 0), (9, 0), (10, 0)):
        assert kernel.compile(capability).get_kernel_source() == kernel.lowered.source


@pytest.mark.family("attention")
def test_tilelangs_jit_builds_the_simulated_source_of_attention(nvcc):
    operators = cases.operators(["sparse_attention_forward", "sparse_attention_backward", "lightning_indexer"])
    for kernel in dict.fromkeys(each for case in benchmark.select(operators, quick=True) for each in kernels_of(case)):
        assert kernel.compile((8, 0)).get_kernel_source() == kernel.lowered.source, kernel.definition


COMPILE = """
import torch
from cann_ops_tilelang.mhc.cuda.expand import expand_forward
expand_forward(torch.bfloat16, 4, 256).compile((9, 0))
"""


def test_with_compilation_off_the_jit_finds_what_another_process_built(nvcc, python, tmp_path):
    refused, built, found = (
        python("-c", COMPILE, TILELANG_CACHE_DIR=str(tmp_path), OPS_TILELANG_NO_COMPILE=switch) for switch in "101"
    )
    assert "expand_forward(bfloat16, 4, 256) for cuda is not in TileLang's cache" in refused.stderr
    assert (built.returncode, found.returncode) == (0, 0), built.stderr + found.stderr
    assert ["begins to compile" in each.stdout + each.stderr for each in (refused, built, found)] == [
        False,
        True,
        False,
    ]


def test_every_architecture_gets_the_same_source():
    for case in benchmark.select(OPERATORS, quick=True):
        for kernel in kernels_of(at_width(case, WIDTHS[0])) if case.variant.portable else ():
            assert lowering.lower(kernel.definition.trace(), lowering.PASS_CONFIGS, "sm_100a") == kernel.lowered
