"""The projection's backward for a bf16 residual and a few logits. One pass over the residual gives both gradients."""

import torch
from torch import Tensor

from cann_ops_tilelang.backends import cuda
from cann_ops_tilelang.backends.cuda import dialect as C
from cann_ops_tilelang.backends.cuda.language import T
from cann_ops_tilelang.runtime import Call

MOST_LOGITS = 24
"""A thread has two registers for each logit and column."""

_COLUMNS = 2  # for each thread
_STAGE = 8  # the tokens between two barriers
_THREADS = 128
_RESIDENT_BLOCKS = 3  # on an SM
_WAVES = 1
_LEAST_TOKENS = 32  # for each partial, whose weights and sums weigh as much as that many tokens


def backward(
    call: Call, *, out_mul_grad: Tensor, sqrsum_grad: Tensor, x: Tensor, fn: Tensor, x_grad: Tensor, fn_grad: Tensor
) -> None:
    """There are as many partial sums of `fn_grad` as the GPU has room for blocks."""
    (tokens, width), logits = x.shape, len(fn)
    count = min(call.cores * _RESIDENT_BLOCKS * _WAVES // _tiles(width), tokens // _LEAST_TOKENS)
    partials = call.empty((count, logits, width), torch.float32) if count > 1 else fn_grad[None]
    project_gradients(width, logits)(out_mul_grad, sqrsum_grad, x, fn, x_grad, partials)
    if count > 1:
        torch.sum(partials, 0, out=fn_grad.detach())


def _tiles(width: int) -> int:
    return -(-width // (_COLUMNS * _THREADS))


@cuda.kernel
def project_gradients(width: int, logits: int) -> C.PrimFunc:
    """A thread keeps the weights of its columns and their gradient in registers, and walks through the tokens.

    The partials take turns of a stage each. The next stage is fetched while this one is worked on, and the gradients
    of its logits reach all threads through shared memory.
    """
    tokens, partials = C.sizes("tokens", "partials")
    tiles, is_ragged = _tiles(width), width % (_COLUMNS * _THREADS) > 0
    pitch = (logits + 4) // 4 * 4  # a token's gradients of its logits and of its sum of squares, in whole packs
    shares = -(-_STAGE * pitch // _THREADS)

    @T.macro
    def fetch(registers: tuple[C.Buffer, ...], inputs: tuple[C.Buffer, ...], top: C.Expr, d: C.Expr) -> None:
        packs, grad_packs, shared = registers
        out_mul_grad, sqrsum_grad, x, x_grad = inputs
        for share in T.unroll(shares):
            number = share * _THREADS + C.thread()
            t, j = T.min(top + number // pitch, tokens - 1), number % pitch
            if j < logits:
                shared[share] = out_mul_grad[t, j]
            else:
                shared[share] = sqrsum_grad[t]
        if d < width if is_ragged else True:
            for row in T.unroll(_STAGE):
                if top + row < tokens:
                    C.move(packs[row * _COLUMNS], x[top + row, d], _COLUMNS)
                    C.move(grad_packs[row * _COLUMNS], x_grad[top + row, d], _COLUMNS)

    @T.macro
    def add_token(registers: tuple[C.Buffer, ...], row: C.Expr, staged: T.Ref, target: T.Ref) -> None:
        weights, sums, packs, grad_packs = registers
        grads, values, result, product = C.floats(pitch), C.floats(_COLUMNS), C.floats(_COLUMNS), C.floats(_COLUMNS)
        C.move(grads[0], staged, pitch)
        C.move(values[0], packs[row * _COLUMNS], _COLUMNS)
        C.move(result[0], grad_packs[row * _COLUMNS], _COLUMNS)
        T.clear(product)
        for j in T.unroll(logits):
            for i in T.unroll(_COLUMNS):
                product[i] = C.fma(grads[j], weights[j * _COLUMNS + i], product[i])
                sums[j * _COLUMNS + i] = C.fma(grads[j], values[i], sums[j * _COLUMNS + i])
        for i in T.unroll(_COLUMNS):
            result[i] = C.fma(2.0 * grads[logits], values[i], product[i] + result[i])
        C.move(target, result[0], _COLUMNS)

    @T.prim_func
    def project_gradients(
        out_mul_grad: T.Tensor((tokens, logits), "float32"),
        sqrsum_grad: T.Tensor((tokens,), "float32"),
        x: T.Tensor((tokens, width), "bfloat16"),
        fn: T.Tensor((logits, width), "float32"),
        x_grad: T.Tensor((tokens, width), "bfloat16"),
        fn_grad: T.Tensor((partials, logits, width), "float32"),
    ) -> None:
        with T.Kernel(C.blocks(partials, 1) * tiles, threads=_THREADS) as block:
            T.annotate_min_blocks_per_sm(_RESIDENT_BLOCKS)
            partial, d = C.keep(C.wide(block // tiles)), (block % tiles * _THREADS + C.thread()) * _COLUMNS
            is_inside = d < width if is_ragged else True
            weights, sums, next_shares = C.floats(logits * _COLUMNS), C.floats(logits * _COLUMNS), C.floats(shares)
            packs, grad_packs, next_packs, next_grad_packs = [
                T.alloc_local((_STAGE * _COLUMNS,), "bfloat16") for _ in range(4)
            ]
            staged = T.alloc_shared((2, shares * _THREADS), "float32")
            held, coming = (weights, sums, packs, grad_packs), (next_packs, next_grad_packs, next_shares)
            inputs = out_mul_grad, sqrsum_grad, x, x_grad

            fetch(coming, inputs, partial * _STAGE, d)
            T.clear(sums)
            if is_inside:
                for j in T.unroll(logits):
                    C.move(weights[j * _COLUMNS], fn[j, d], _COLUMNS)
            for turn in T.serial(T.truncdiv((tokens + _STAGE - 1) // _STAGE - partial + partials - 1, partials)):
                top, which = C.keep((turn * partials + partial) * _STAGE), C.keep(T.cast(turn % 2, "int32"))
                for share in T.unroll(shares):
                    staged[which, share * _THREADS + C.thread()] = next_shares[share]
                for row in T.unroll(_STAGE):
                    C.move(packs[row * _COLUMNS], next_packs[row * _COLUMNS], _COLUMNS)
                    C.move(grad_packs[row * _COLUMNS], next_grad_packs[row * _COLUMNS], _COLUMNS)
                fetch(coming, inputs, C.keep(top + partials * _STAGE), d)
                T.sync_threads()
                if is_inside:
                    if top + _STAGE <= tokens:  # with no branch between its tokens, their work overlaps
                        for row in T.unroll(_STAGE):
                            add_token(held, row, staged[which, row * pitch], x_grad[top + row, d])
                    else:
                        for row in T.unroll(_STAGE):
                            if top + row < tokens:
                                add_token(held, row, staged[which, row * pitch], x_grad[top + row, d])
            if is_inside:
                for j in T.unroll(logits):
                    C.move(fn_grad[partial, j, d], sums[j * _COLUMNS], _COLUMNS)

    return project_gradients
