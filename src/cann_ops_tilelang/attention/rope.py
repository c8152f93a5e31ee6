"""The rotary position embedding. Its three operators differ in their shapes and in where the result goes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.attention.ascend import rope as ascend
from cann_ops_tilelang.attention.cpu import rope as cpu
from cann_ops_tilelang.attention.cuda import rope as cuda
from cann_ops_tilelang.attention.rotation import WIDEST_HEAD, Rotation
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, gradient_of, indices, operator

HEAD_SIZE = Limit("head size", cpu=WIDEST_HEAD, ascend=WIDEST_HEAD, cuda=WIDEST_HEAD)

_launch = Launchers(cpu=cpu.forward, ascend=ascend.forward, cuda=cuda.forward)


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    query_out: Tensor | None,
    key_out: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    conjugate: bool = False,
) -> None:
    """Rotate the first R columns of each head, in place or into buffers. The other columns keep their bits.

    For a token at position p and i = 0 … R/2 - 1, in fp32 and rounded once:

        c, s = cos_sin_cache[p, i], cos_sin_cache[p, R/2 + i]
        a, b = a * c - b * s, a * s + b * c

    A tensor that is written needs a last stride of 1. Its tokens and heads may be spaced apart, as in a slice, and the
    memory between them is left alone. This is outside autograd; `nn.rope` is differentiable.

    Args:
        positions: `(tokens,)`, int32 or int64. The CPU raises `ValueError` for one that is no row of the table. An
            accelerator cannot without waiting, and takes the nearest row.
        query: `(tokens, heads, head_size)` or `(tokens, heads * head_size)`, bf16 or fp32.
        key: Likewise with its own heads, or `None`.
        query_out: A buffer like `query`. With `None`, `query` is overwritten.
        key_out: The same for `key`.
        cos_sin_cache: `(rows, R)` fp32, with R even and at most `head_size`. A row has its cosines, then its sines.
        is_neox: Pair columns i and R/2 + i as a and b. Otherwise they are columns 2i and 2i + 1.
        conjugate: Negate s. That is the transposed map, and so the backward.
    """
    if not isinstance(query, Tensor):
        raise TypeError(f"query must be a tensor, got {type(query).__name__}")
    if key is None and key_out is not None:
        raise ValueError("key_out must be None when key is")
    # A tensor that is overwritten goes in its buffer's place, so that only those that change are declared so.
    source, query_out = (None, query) if query_out is None or query_out is query else (query, query_out)
    key, key_out = (None, key) if key_out is None or key_out is key else (key, key_out)
    _rotary_embedding(positions, source, key, query_out, key_out, head_size, cos_sin_cache, is_neox, conjugate)


def apply_rotary(
    query: Tensor,
    cos_sin_cache: Tensor,
    key: Tensor | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
    conjugate: bool = False,
    seqlen_offset: int = 0,
) -> None:
    """Rotate whole heads in place, as `rotary_embedding` does. For a part of each head, pass a slice.

    Args:
        query: `(tokens, heads, R)` or `(batch, tokens, heads, R)`, bf16 or fp32.
        cos_sin_cache: `(rows, R)` fp32.
        key: Like `query` but for its heads, or `None`.
        positions: `(tokens,)` or `(batch, tokens)`, int32 or int64. Without it they count from 0 in each sequence.
        interleaved: Pair neighbouring columns. It is the opposite of `is_neox`.
        seqlen_offset: Added to every position.
    """
    if positions is None:
        cos_sin_cache, seqlen_offset = rows_in_use(query, cos_sin_cache, seqlen_offset)
    _apply_rotary(query, cos_sin_cache, key, positions, interleaved, conjugate, seqlen_offset)


def rows_in_use(x: Tensor, cos_sin_cache: Tensor, offset: int) -> tuple[Tensor, int]:
    """Return the rows of the table that `x` needs, and offset 0. The CPU can then replay each step of decoding.

    Arguments that the operator would refuse are left as they are.
    """
    if torch.compiler.is_compiling() or not (isinstance(x, Tensor) and isinstance(cos_sin_cache, Tensor)):
        return cos_sin_cache, offset
    if (
        type(offset) is int
        and x.ndim > 2
        and cos_sin_cache.ndim == 2
        and 0 < offset <= len(cos_sin_cache) - x.shape[-3]
    ):
        return cos_sin_cache[offset : offset + x.shape[-3]], 0
    return cos_sin_cache, offset


@operator("query_out", "key_out")
def _rotary_embedding(
    call: Call,
    positions: Tensor,
    query: Tensor | None,
    key: Tensor | None,
    query_out: Tensor,
    key_out: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    conjugate: bool,
) -> None:
    (tokens,) = check.axes("positions", positions, check.INDICES, "tokens")
    check.count("head_size", head_size)
    dtypes, pairs = list(check.ACTIVATIONS), []
    for name, source, out in (("query", query, query_out), ("key", key, key_out)):
        if out is None:
            continue
        x = out if source is None else source
        check.dtype(name, x, dtypes)
        dtypes, shape = [x.dtype], x.shape
        has_heads = (x.ndim == 3 and shape[2] == head_size) or (x.ndim == 2 and shape[1] % head_size == 0)
        if not has_heads or shape[0] != tokens:
            raise ValueError(
                f"{name} must have shape ({tokens}, heads, {head_size}) or ({tokens}, heads * {head_size}), "
                f"to match positions and head_size, got {tuple(shape)}"
            )
        _require_writable(call, name if source is None else f"{name}_out", out, x.dtype, shape)
        pairs.append((x, out))
    _rotate(call, pairs, head_size, Rotation(cos_sin_cache, positions, 0, is_neox, conjugate), (tokens,))


@operator("query", "key")
def _apply_rotary(
    call: Call,
    query: Tensor,
    cos_sin_cache: Tensor,
    key: Tensor | None,
    positions: Tensor | None,
    interleaved: bool,
    conjugate: bool,
    seqlen_offset: int,
) -> None:
    axes = ("batch", "tokens", "heads", "R")[query.ndim == 3 :]
    *leading, _, size = check.axes("query", query, check.ACTIVATIONS, *axes)
    _require_writable(call, "query", query, query.dtype, query.shape)
    if key is not None:
        heads = check.axes("key", key, (query.dtype,), *axes)[-2]
        _require_writable(call, "key", key, query.dtype, (*leading, heads, size))
    check.tensor("cos_sin_cache", cos_sin_cache, check.FP32, (*cos_sin_cache.shape[:1], size))
    rotation = Rotation(cos_sin_cache, positions, seqlen_offset, not interleaved, conjugate)
    _rotate(call, [(x, x) for x in (query, key) if x is not None], size, rotation, leading)


@operator()
def _rope(
    call: Call, x: Tensor, cos_sin_cache: Tensor, positions: Tensor | None, offset: int, is_neox: bool, conjugate: bool
) -> Tensor:
    """Return a rotated copy, for `nn`."""
    batch, tokens, _, size = shape = check.axes("x", x, check.ACTIVATIONS, "batch", "tokens", "heads", "head size")
    out = call.empty(shape, x.dtype)
    _rotate(call, [(x, out)], size, Rotation(cos_sin_cache, positions, offset, is_neox, conjugate), (batch, tokens))
    return out


@gradient_of(_rope)
def _gradient(
    grad: Tensor, *, cos_sin_cache: Tensor, positions: Tensor | None, offset: int, is_neox: bool, conjugate: bool
) -> tuple[Tensor, None, None]:
    return _rope(grad, cos_sin_cache, positions, offset, is_neox, not conjugate), None, None


rope = _rope


def _require_writable(call: Call, name: str, out: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
    check.tensor(name, out, (dtype,), tuple(shape))
    if not call.is_real or out.is_contiguous():
        return
    is_fit, reach = out.stride(-1) == 1, 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        is_fit &= size == 1 or stride >= reach
        reach += stride * (size - 1)
    if not is_fit:
        raise ValueError(
            f"{name} is written, so it needs a last stride of 1 and no element twice, got strides {out.stride()}"
        )


def _rotate(
    call: Call, pairs: list[tuple[Tensor, Tensor]], head_size: int, rotation: Rotation, leading: Sequence[int]
) -> None:
    """Check the table and the positions, and rotate each input into its buffer."""
    rows, width = check.axes("cos_sin_cache", rotation.cos_sin_cache, check.FP32, "rows", "R")
    HEAD_SIZE.require(call, head_size)
    if width % 2 or not 0 < width <= head_size:
        raise ValueError(
            f"cos_sin_cache must have shape (rows, R) with an even R from 2 to the head size {head_size}, "
            f"got {(rows, width)}"
        )
    if rotation.positions is not None:
        check.tensor("positions", rotation.positions, check.INDICES, tuple(leading))
    if not call.is_real or not (pairs := [pair for pair in pairs if pair[0].numel()]):
        return
    first = rotation.offset
    if rotation.positions is None and not 0 <= first <= rows - leading[-1]:
        raise ValueError(f"cos_sin_cache has {rows} rows, but the positions are {first} to {first + leading[-1] - 1}")
    if not rows or abs(first) >= 2**31:
        raise ValueError(f"cos_sin_cache needs a row and the offset 32 bits, got {rows} rows and the offset {first}")
    if rotation.positions is not None:
        indices.require_between(call, "positions", rotation.positions, -first, rows - 1 - first)
    _launch(call, pairs=[_as_heads(x, out, head_size) for x, out in pairs], rotation=rotation)


def _as_heads(x: Tensor, out: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """View a pair as `(batch, tokens, heads, head size)`."""

    def view(tensor: Tensor) -> Tensor:
        tensor = tensor.unflatten(1, (-1, head_size)) if tensor.ndim == 2 else tensor
        return tensor[None] if tensor.ndim == 3 else tensor

    target = view(out)
    return target if x is out else view(x if x.stride(-1) == 1 else x.contiguous()), target
