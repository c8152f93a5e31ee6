"""What the products must do on Ascend and CUDA beyond the CPU's tests. The default ones reuse the cases' kernels."""

import math
import random

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang.backends.allocation import allocating_with
from cann_ops_tilelang.evaluation import checking, compare
from cann_ops_tilelang.evaluation.case import Case, everywhere
from cann_ops_tilelang.evaluation.cases import OPERATORS
from cann_ops_tilelang.linear import reference
from cann_ops_tilelang.linear.cases import SCHEME_BLOCKS, random_weight
from cann_ops_tilelang.linear.row_tiles import LONGEST_SIDE
from cann_ops_tilelang.testing.params import for_backend

GROUPED = "grouped_linear", "grouped_linear_backward", "grouped_linear_weight_backward"
on_accelerators = pytest.mark.parametrize(
    "device", list(map(for_backend, ["ascend-sim", "cuda-sim", "ascend", "cuda"])), indirect=True
)
in_simulators = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.backend(f"{name}-sim")) for name in ("ascend", "cuda")]
)
each_path = pytest.mark.parametrize("tokens", [3, 40], ids=["few", "many"])

# The rows of the weight that a block takes; with many rows of `x`, also how many of those.
FEW_ROWS_TILE = {"ascend": 32, "cuda": 16}
MANY_ROWS_TILE = {"ascend": (128, 256), "cuda": (128, 128)}


def arguments_of(name, **parameters):
    return Case(OPERATORS[name], everywhere(**parameters)).arguments()


def counted(backend, name, arguments):
    """Return the bytes that a call reads, those that it writes, and the multiply-adds of its matrix instructions."""
    with ops.simulate(backend) as record:
        OPERATORS[name].function(**arguments)
    (counts,) = (launch.counts for launch in record.launches)
    if backend == "ascend":
        return counts["gm_read_bytes"], counts["gm_written_bytes"], counts["multiply_adds"]
    return counts["global_read_bytes"], counts["global_written_bytes"], counts["matrix_instructions"] * 16 * 8 * 16


@in_simulators
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize(
    "scheme", [pytest.param(name, marks=pytest.mark.level(int(name != "fp8-block"))) for name in SCHEME_BLOCKS]
)
def test_few_rows_read_each_weight_once(scheme, tokens, backend):
    n, k = 256, 2048
    arguments = arguments_of("quantized_linear", tokens=tokens, n=n, k=k, scheme=scheme, has_bias=False)
    read, written, products = counted(backend, "quantized_linear", arguments)
    weight = arguments["codes"].nbytes + arguments["scales"].nbytes
    rows_for_each_block = n // FEW_ROWS_TILE[backend] * arguments["x"].nbytes
    assert weight <= read - rows_for_each_block <= 1.002 * weight  # blocks may share a scale
    assert written == tokens * n * 2
    assert products == n * k * max(tokens, 16 if backend == "ascend" else 8)


@in_simulators
def test_many_rows_read_a_weight_once_for_each_tile_and_multiply_nothing_twice(backend):
    tokens, n, k = 512, 256, 256
    arguments = arguments_of("quantized_linear", tokens=tokens, n=n, k=k, scheme="fp8-block", has_bias=False)
    read, written, products = counted(backend, "quantized_linear", arguments)
    columns, rows = MANY_ROWS_TILE[backend]
    operands = tokens // rows * arguments["codes"].nbytes + n // columns * arguments["x"].nbytes
    assert operands <= read <= 1.001 * operands
    assert (written, products) == (tokens * n * 2, tokens * n * k)


@in_simulators
@pytest.mark.parametrize(("name", "rows"), [("grouped_linear", 1), ("grouped_linear", 150), (GROUPED[1], 150)])
def test_an_expert_with_no_rows_costs_no_bytes_and_no_products(name, rows, backend):
    """Only the search among the ends reads more."""
    sizes = {"tokens": 2 * rows, "n": 128, "k": 512, "scheme": "fp8-block"}
    busy = counted(backend, name, arguments_of(name, experts=(rows, rows), **sizes))
    with_idle = counted(backend, name, arguments_of(name, experts=(0, rows, 0, 0, 0, rows, 0), **sizes))
    assert with_idle[0] - busy[0] < 1024  # an expert has 65536 bytes
    assert with_idle[1:] == busy[1:]


@on_accelerators
@pytest.mark.parametrize("name", GROUPED)
def test_any_layout_of_the_rows(name, device):
    """Experts and gaps that are longer than a tile lie among short ones, in windows of many sizes."""
    for alignment in (1, 1, 3, 16, 300):
        counts = tuple(random.choice([0, 0, 1, 2, 17, 130, 270]) for _ in range(random.randint(1, 9)))
        tokens = sum(-(-count // alignment) * alignment for count in counts) + random.choice([0, 1, 300])
        arguments = arguments_of(name, tokens=tokens, experts=counts, alignment=alignment, n=24, k=32)
        assert checking.faults(OPERATORS[name], arguments, device) == [], (counts, alignment, tokens)


@on_accelerators
def test_one_busy_expert_among_many_idle_ones(device):
    """The average chooses the kernel for few rows, which must then take several tiles of one expert."""
    sizes = {"n": 40, "k": 64, "scheme": "fp8-block", "has_bias": True}
    arguments = arguments_of("grouped_linear", tokens=90, experts=(*[0] * 5, 1, 70, 0, 2), alignment=4, **sizes)
    assert checking.faults(OPERATORS["grouped_linear"], arguments, device) == []


@on_accelerators
@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize("alignment", [1, 7, 2**31 - 1])
def test_wrong_ends_stay_in_bounds_and_leave_no_result_unwritten(name, alignment, run):
    """A simulator faults at an access outside a tensor, and at two blocks that write the same element."""
    arguments = arguments_of(name, tokens=200, experts=4, n=24, k=32) | {"alignment": alignment}
    for ends in ([-5, 300, 2, 9], [150, 40, 190, 60], [2**31 - 1] * 4, [-(2**31), 10, 2**31 - 1, -1]):
        arguments["psum_num_tokens_per_expert"] = torch.tensor(ends, dtype=torch.int32)
        with allocating_with(lambda shape, dtype, device: torch.full(shape, 99, dtype=dtype, device=device)):
            result = run(OPERATORS[name].function, **arguments)
        assert result.isfinite().all()
        assert not (result == 99).any()


@on_accelerators
@pytest.mark.parametrize("name", GROUPED)
def test_a_nan_stays_with_its_expert(name, run):
    arguments = arguments_of(name, tokens=140, experts=(3, 100, 30), alignment=2, n=24, k=32)
    clean, is_by_row = run(OPERATORS[name].function, **arguments), "weight" in arguments
    for rows in (arguments[key] for key in ("x", "grad_y") if key in arguments):
        rows[3] = rows[134:] = rows[4, 5] = math.nan  # a gap, the tail, and the second expert's first row
    spoiled = run(OPERATORS[name].function, **arguments)
    others = torch.arange(len(clean)) != (4 if is_by_row else 1)
    assert torch.equal(spoiled[others], clean[others])
    assert spoiled[~others].isnan().any()


@on_accelerators
def test_a_side_beyond_the_limit_is_refused(device):
    width = LONGEST_SIDE + 1
    x, codes = (
        torch.zeros(1, 1, device=device).to(dtype).expand(1, width) for dtype in (torch.bfloat16, torch.float8_e4m3fn)
    )
    with pytest.raises(NotImplementedError, match=f"row or column count of at most {LONGEST_SIDE}, got {width}"):
        ops.quantized_linear(x, codes, torch.ones(1, 1, device=device), block=(1, width))


@on_accelerators
@each_path
@pytest.mark.level(1)
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_every_e2m1_code_under_every_scale_decodes_exactly_to_bf16(scheme, tokens, run):
    """In bf16 these formats have decoders of their own. Each row of `x` picks one column."""
    block, every = SCHEME_BLOCKS[scheme], torch.arange(256, dtype=torch.uint8)
    scales = every[:, None].repeat(1, 32 // block[1])
    scales = (
        scales.view(torch.float8_e4m3fn) if scheme == "nvfp4" else scales.where((scales < 253) | (scales == 255), 1)
    )
    codes = (every[:16] * 16 + every[:16].roll(5)).repeat(256, 1)  # at 2^126 some would overflow, and spoil their row
    for columns in torch.arange(max(32, tokens)).remainder(32).split(tokens):
        x = torch.eye(32, dtype=torch.bfloat16)[columns]
        expected = reference.quantized_linear(x, codes, scales, block=block)
        actual = run(ops.quantized_linear, x, codes, scales, block=block)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@on_accelerators
@pytest.mark.level(1)
@pytest.mark.parametrize(("name", "tokens"), [(GROUPED[0], 6), *((name, 300) for name in GROUPED)])
def test_fp32_keeps_all_its_bits(name, tokens, run):
    """TF32 would give 1e-7, and two pieces of bf16 1e-10."""
    arguments = arguments_of(name, tokens=tokens, experts=2, n=136, k=200, dtype="fp32")
    assert compare.diff(run(OPERATORS[name].function, **arguments), OPERATORS[name].reference(**arguments)) < 1e-12


@on_accelerators
@each_path
@pytest.mark.level(2)
@pytest.mark.parametrize(
    ("rows", "weights"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16), (torch.float16,) * 2]
)
def test_a_plain_weight_is_taken_in_the_dtype_of_the_rows(rows, weights, tokens, run):
    x, weight, bias = torch.randn(tokens, 160).to(rows), torch.randn(1, 136, 160).to(weights), torch.randn(1, 136)
    ends = torch.tensor([tokens], dtype=torch.int32)
    y = run(ops.grouped_linear, x, weight, ends, bias=bias)
    tolerances = {"rtol": 1e-5, "atol": 1e-4} if rows == torch.float32 else {}
    torch.testing.assert_close(y, reference.grouped_linear(x, weight.to(rows), ends, bias=bias), **tolerances)


@on_accelerators
@pytest.mark.level(1)
def test_autograd_reaches_the_rows_the_weights_and_the_bias(device):
    def gradients(function, device):
        leaves = [each.to(device, copy=True).requires_grad_() for each in (x, weight, bias)]
        y = function(*leaves[:2], ends.to(device), bias=leaves[2])
        return [each.cpu() for each in torch.autograd.grad(y, leaves, grad_y.to(device))]

    x, weight, bias, grad_y = torch.randn(21, 64), torch.randn(3, 48, 64), torch.randn(3, 48), torch.randn(21, 48)
    ends = torch.tensor([7, 7, 19], dtype=torch.int32)
    torch.testing.assert_close(gradients(ops.grouped_linear, device), gradients(reference.grouped_linear, "cpu"))


@on_accelerators
@pytest.mark.level(2)
def test_each_weight_of_a_stack_has_its_own_odd_blocks_and_tensor_scales(run):
    weight, x = random_weight("fp8-block", 3, 201, 96, block=(96, 48), parts=201), torch.randn(70, 96)
    arguments = x, weight.pop("codes"), torch.tensor([5, 40, 70], dtype=torch.int32)
    expected = reference.grouped_linear(*arguments, **weight)
    assert compare.diff(run(ops.grouped_linear, *arguments, **weight), expected) < 1e-12
