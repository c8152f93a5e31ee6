"""The one forward behind all public norms: its checks, its results and its registered operators.

Each operator starts with the fields of `Inputs` and of `Formula`. It returns an empty tensor for a result that the call
does not have, or that went into the caller's buffer.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.codec import fusion, layout, recipes
from cann_ops_tilelang.codec.formats import E4M3
from cann_ops_tilelang.codec.quantized import Target
from cann_ops_tilelang.normalization.ascend import forward as ascend
from cann_ops_tilelang.normalization.cpu import forward as cpu
from cann_ops_tilelang.normalization.cuda import forward as cuda
from cann_ops_tilelang.normalization.operands import HIDDEN, Formula, Inputs, weight_dtypes
from cann_ops_tilelang.runtime import Call, Launchers, check, gradient_of, operator

_forward = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)

Registered = Callable[..., tuple[Tensor, Tensor, Tensor]]


class Cast(NamedTuple):
    """The options of a fused cast."""

    num_per_channels: int
    use_tma_aligned_col_major_sf: bool
    round_sf: bool
    use_packed_ue8m0: bool
    pads_like_cuda: bool
    """Whether column-major fp32 scales have CUDA's stride on every back end."""
    clamp: float


class Results(NamedTuple):
    """What a forward writes, or the buffers for that."""

    out: Tensor | None = None
    residual_out: Tensor | None = None
    data: Tensor | None = None
    sf: Tensor | None = None


_NO_CAST = Cast(0, False, False, False, False, 0.0)


def normalize(
    plain: Registered,
    inputs: Inputs,
    formula: Formula,
    out_dtype: torch.dtype | None,
    keeps_sum: bool,
    cast: Cast | None,
    buffers: Results,
) -> tuple[Any, ...]:
    """Return the fields of `Results`, and `rstd`. Without a cast or a buffer, the differentiable `plain` runs."""
    x, residual = inputs.x, inputs.residual
    wanted = torch.bfloat16 if out_dtype is None else out_dtype, keeps_sum
    if not any([buffer is not None for buffer in buffers]):
        if cast is None:
            out, residual_out, rstd = plain(*inputs, *formula, *wanted)
            return out, residual_out, None, None, rstd
        arguments: list[Any] = [*inputs, *formula, *wanted, out_dtype is not None, *cast]
        return _norm_forward_and_per_token_cast(*arguments)
    # A tensor is passed once, so that any other overlap is refused.
    is_in_place, adds_in_place = _is_same(x, buffers.out), _is_same(residual, buffers.residual_out)
    inputs = inputs._replace(x=x.new_empty(0) if is_in_place else x, residual=None if adds_in_place else residual)
    flags = out_dtype is not None, cast is not None, is_in_place, adds_in_place
    arguments = [*inputs, *formula, *wanted, *flags, *(_NO_CAST if cast is None else cast), *buffers]
    *new, rstd = _norm_into(*arguments)
    return *[result if buffer is None else buffer for result, buffer in zip(new, buffers, strict=True)], rstd


def flag(name: str, value: bool) -> bool:
    """Check a flag that no operator sees."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return value


def _is_same(tensor: object, buffer: object) -> bool:
    if not (isinstance(tensor, Tensor) and isinstance(buffer, Tensor)):
        return False
    if tensor is buffer or type(buffer) is not Tensor or torch.compiler.is_compiling():  # it may have no address
        return tensor is buffer
    layouts = [(each.device, each.data_ptr(), each.dtype, each.shape, each.stride()) for each in (tensor, buffer)]
    return layouts[0] == layouts[1]


def differentiable(name: str, gradient: Callable[..., Any]) -> Registered:
    """Register the forward that returns `(out, residual_out, rstd)`, with a formula for `gradient_of`."""

    def contract(
        call: Call,
        x: Tensor,
        x2: Tensor | None,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        out_scale: float,
        x_scale: float | None,
        is_rms_norm: bool,
        down_cast_before_norm: bool,
        out_dtype: torch.dtype,
        keeps_sum: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        formula = Formula(eps, out_scale, x_scale, is_rms_norm, down_cast_before_norm)
        results, rstd = _run(
            call, Inputs(x, x2, residual, weight, bias), formula, out_dtype, keeps_sum, None, Results()
        )
        return _or_empty(call, results.out), _or_empty(call, results.residual_out), rstd

    contract.__name__ = name
    registered = operator()(contract)
    gradient_of(registered, "out", "residual_out", "rstd")(gradient)
    return registered


@operator()
def _norm_forward_and_per_token_cast(
    call: Call,
    x: Tensor,
    x2: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_scale: float,
    x_scale: float | None,
    is_rms_norm: bool,
    down_cast_before_norm: bool,
    out_dtype: torch.dtype,
    keeps_sum: bool,
    keeps_out: bool,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    pads_like_cuda: bool,
    clamp: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = Inputs(x, x2, residual, weight, bias)
    formula = Formula(eps, out_scale, x_scale, is_rms_norm, down_cast_before_norm)
    cast = Cast(num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, pads_like_cuda, clamp)
    results, rstd = _run(call, inputs, formula, out_dtype if keeps_out else None, keeps_sum, cast, Results())
    out, residual_out, data, sf = (_or_empty(call, result) for result in results)
    return out, residual_out, data, sf, rstd


@operator(*Results._fields, needs_cores=True)
def _norm_into(
    call: Call,
    x: Tensor,
    x2: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_scale: float,
    x_scale: float | None,
    is_rms_norm: bool,
    down_cast_before_norm: bool,
    out_dtype: torch.dtype,
    keeps_sum: bool,
    keeps_out: bool,
    casts: bool,
    is_in_place: bool,
    adds_in_place: bool,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    pads_like_cuda: bool,
    clamp: float,
    out: Tensor | None,
    residual_out: Tensor | None,
    data: Tensor | None,
    sf: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = Inputs(
        out if is_in_place and out is not None else x, x2, residual_out if adds_in_place else residual, weight, bias
    )
    formula = Formula(eps, out_scale, x_scale, is_rms_norm, down_cast_before_norm)
    cast = Cast(num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0, pads_like_cuda, clamp)
    buffers, wanted = Results(out, residual_out, data, sf), (out_dtype if keeps_out else None, keeps_sum)
    results, rstd = _run(call, inputs, formula, *wanted, cast if casts else None, buffers)
    new = [_or_empty(call, result if buffer is None else None) for result, buffer in zip(results, buffers, strict=True)]
    return new[0], new[1], new[2], new[3], rstd


def _or_empty(call: Call, result: Tensor | None) -> Tensor:
    return call.empty((0,), torch.float32) if result is None else result


def _run(
    call: Call,
    inputs: Inputs,
    formula: Formula,
    out_dtype: torch.dtype | None,
    keeps_sum: bool,
    cast: Cast | None,
    buffers: Results,
) -> tuple[Results, Tensor]:
    shape, dtype = _check(call, inputs, formula), inputs.x.dtype
    out = residual_out = data = sf = None
    if out_dtype is not None:
        check.one_of("out_dtype", out_dtype, check.ACTIVATIONS)
        out = _result(call, "out", buffers.out, shape, out_dtype)
    if keeps_sum and inputs.residual is not None:
        residual_out = _result(call, "residual_out", buffers.residual_out, shape, dtype)
    if cast is not None:
        sf = _scales(call, buffers.sf, shape, cast)
        data = _result(call, "out", buffers.data, shape, torch.float8_e4m3fn)
    results, rstd = Results(out, residual_out, data, sf), call.empty(shape[:-1], torch.float32)
    if call.is_real and rstd.numel():
        are_scales_by_row = cast is None or (cast.num_per_channels > 1 and not cast.use_tma_aligned_col_major_sf)
        for matrices in _matrices([*inputs[:3], *results, rstd[..., None]], are_scales_by_row):
            x, x2, residual, out, residual_out, data, sf, column = matrices
            fused, own = None, Inputs(x, x2, residual, inputs.weight, inputs.bias)
            if cast is not None:
                target = Target(x.shape, E4M3, (1, cast.num_per_channels), len(x), data, sf, len(sf))
                fused = fusion.Fusion(target, recipes.from_values(cast.round_sf, cast.clamp))
            _forward(
                call, inputs=own, formula=formula, out=out, residual_out=residual_out, rstd=column[:, 0], fusion=fused
            )
    return results, rstd


def _check(call: Call, inputs: Inputs, formula: Formula) -> torch.Size:
    x = inputs.x
    shape = check.axes("x", x, check.ACTIVATIONS, *["batch"] * (x.ndim > 2), "tokens", "hidden")
    check.not_empty("x", shape, x.ndim - 1)
    for name, tensor in zip(Inputs._fields[1:], inputs[1:], strict=True):
        if tensor is not None:
            dtypes = weight_dtypes(x) if name == "weight" else (x.dtype,)
            check.tensor(name, tensor, dtypes, shape[-1:] if name in ("weight", "bias") else shape)
    check.not_negative("eps", formula.eps)
    check.finite("out_scale", formula.out_scale)
    if formula.x_scale is not None:
        check.finite("x_scale", formula.x_scale)
    HIDDEN.require(call, shape[-1])
    return shape


def _result(call: Call, name: str, buffer: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return a new tensor, or the caller's, whose rows may be spaced apart."""
    if buffer is None:
        return call.empty(shape, dtype)
    check.tensor(name, buffer, (dtype,), shape)
    if call.is_real and not buffer.is_contiguous():
        *outer, (step, reach) = zip(buffer.stride(), shape, strict=True)
        is_valid = step == 1 or reach == 1
        for step, size in sorted(axis for axis in outer if axis[1] > 1):
            is_valid, reach = is_valid and step >= reach, reach + step * (size - 1)
        if not is_valid:
            raise ValueError(
                f"{name} is written, so its rows must be contiguous and apart, got strides {buffer.stride()}"
            )
    return buffer


def _scales(call: Call, buffer: Tensor | None, shape: torch.Size, cast: Cast) -> Tensor:
    """Each batch has a layout of its own."""
    *batches, tokens, hidden = shape
    dtype = layout.scale_dtype(call, cast.round_sf, cast.use_packed_ue8m0)
    fusion.require_groups(call, hidden, cast.num_per_channels)
    rows, columns = layout.scale_shape((tokens, hidden), (1, cast.num_per_channels), dtype)
    if not cast.use_tma_aligned_col_major_sf:
        return _result(call, "out[1]", buffer, (*batches, rows, columns), dtype)
    if buffer is not None:
        raise ValueError("out[1] is written row by row, so use_tma_aligned_col_major_sf must be False")
    backend = "cuda" if cast.pads_like_cuda and dtype == torch.float32 else call.backend
    stored_rows = layout.scale_layout(backend).stored_rows(rows, dtype)
    allocate = call.zeros if call.is_real and stored_rows > rows else call.empty
    return allocate((*batches, columns, stored_rows), dtype).transpose(-1, -2)[..., :rows, :].detach()


def _matrices(tensors: list[Tensor | None], may_merge: bool) -> Iterator[list[Any]]:
    """Yield the tensors as matrices: once if the rows of each are evenly spaced, else batch by batch."""
    given = [tensor for tensor in tensors if tensor is not None]
    if given[0].ndim == 2:
        yield tensors
    elif may_merge and all(each.shape[1] == 1 or each.stride(0) == each.shape[1] * each.stride(1) for each in given):
        yield [None if tensor is None else tensor.flatten(0, 1) for tensor in tensors]
    else:
        for batch in range(len(given[0])):
            yield [None if tensor is None else tensor[batch] for tensor in tensors]
