"""The projection of the RMS-normalised residual onto the logits of its mixes.

In the shapes, `width` is streams * hidden, and an axis of size 1 counts RMS groups, of which there is one.
"""

from torch import Tensor

from cann_ops_tilelang.mhc.ascend import norm_fn as ascend
from cann_ops_tilelang.mhc.cpu import norm_fn as cpu
from cann_ops_tilelang.mhc.cuda import norm_fn as cuda
from cann_ops_tilelang.runtime import Call, Launchers, Limit, check, operator

LOGITS = Limit("logit count", cpu=16384, ascend=16384, cuda=16384)
NORM_LOGITS = Limit("logit count", cpu=16384, ascend=ascend.MOST_NORM_LOGITS, cuda=16384)
SPLITS = Limit("split count", cpu=1024, ascend=1024, cuda=1024)

launch_merge_forward = Launchers(cpu=cpu.merge_forward, ascend=ascend.merge_forward, cuda=cuda.merge_forward)
launch_merge_backward = Launchers(cpu=cpu.merge_backward, ascend=ascend.merge_backward, cuda=cuda.merge_backward)
launch_project_forward = Launchers(cpu=cpu.project_forward, ascend=ascend.project_forward, cuda=cuda.project_forward)
launch_project_backward = Launchers(
    cpu=cpu.project_backward, ascend=ascend.project_backward, cuda=cuda.project_backward
)
launch_rmsnorm_forward = Launchers(cpu=cpu.rmsnorm_forward, ascend=ascend.rmsnorm_forward, cuda=cuda.rmsnorm_forward)
launch_rmsnorm_backward = Launchers(
    cpu=cpu.rmsnorm_backward, ascend=ascend.rmsnorm_backward, cuda=cuda.rmsnorm_backward
)


def mhc_fn_normw_merge_forward(fn: Tensor, normw: Tensor, out_fn: Tensor) -> None:
    """Fold a norm's weight into the projection: write `out_fn[j, k] = fn[j, k] * normw[k]`.

    Args:
        fn: `(logits, width)`. Every tensor is fp32.
        normw: `(width,)`.
        out_fn: Like `fn`, contiguous.
    """
    _mhc_fn_normw_merge_forward(fn, normw, out_fn)


def mhc_fn_normw_merge_backward(
    fn: Tensor, normw: Tensor, out_fn_grad: Tensor, fn_grad: Tensor, normw_grad: Tensor
) -> None:
    """Accumulate the gradients of `mhc_fn_normw_merge_forward`:

        fn_grad[j, k] += out_fn_grad[j, k] * normw[k]
        normw_grad[k] += Σ_j out_fn_grad[j, k] * fn[j, k]

    Each gradient is like its tensor. The last two are contiguous and added to, so the caller initialises them.
    """
    _mhc_fn_normw_merge_backward(fn, normw, out_fn_grad, fn_grad, normw_grad)


def mhc_gemm_with_sqrsum_forward(
    x: Tensor, fn: Tensor, out_mul_splitted: Tensor, sqrsum_splitted: Tensor, n_splits: int = 16
) -> None:
    """Project the residual and sum its squares, in fp32:

        out_mul_splitted[0, t, 0, j] = Σ_k x[t, k] * fn[j, k]
        sqrsum_splitted[0, t, 0]     = Σ_k x[t, k]²

    Args:
        x: `(tokens, width)`, bf16 or fp32.
        fn: `(logits, width)` fp32.
        out_mul_splitted: `(1, tokens, 1, logits)` fp32, contiguous.
        sqrsum_splitted: `(1, tokens, 1)` fp32, contiguous.
        n_splits: Positive. It has no effect; CANN's library takes it.
    """
    _mhc_gemm_with_sqrsum_forward(x, fn, out_mul_splitted, sqrsum_splitted, n_splits)


def mhc_gemm_with_sqrsum_backward(
    out_mul_grad: Tensor, sqrsum_grad: Tensor, x: Tensor, fn: Tensor, x_grad: Tensor, fn_grad: Tensor
) -> None:
    """Add to the residual's gradient, and write the projection's, in fp32:

        x_grad[t, k] += Σ_j out_mul_grad[t, 0, j] * fn[j, k] + 2 * sqrsum_grad[t, 0] * x[t, k]
        fn_grad[j, k] = Σ_t out_mul_grad[t, 0, j] * x[t, k]

    Args:
        out_mul_grad: `(tokens, 1, logits)` fp32.
        sqrsum_grad: `(tokens, 1)` fp32.
        x: As in the forward, and so is `fn`.
        x_grad: Like `x`, contiguous. It is added to, and rounded once.
        fn_grad: Like `fn`, contiguous. It is overwritten, with zeros if there is no token.
    """
    _mhc_gemm_with_sqrsum_backward(out_mul_grad, sqrsum_grad, x, fn, x_grad, fn_grad)


def mhc_reduce_partials_and_rmsnorm_forward(
    out_mul_splitted: Tensor,
    sqrsum_splitted: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out: Tensor,
    rms_group_size: int,
    rms_eps: float,
    n_splits: int,
) -> None:
    """Add up the projection's splits, and normalise it:

        out_mul   = Σ_s out_mul_splitted[s]
        sqrsum    = Σ_s sqrsum_splitted[s]
        out[t, j] = out_mul[t, 0, j] / sqrt(sqrsum[t, 0] / rms_group_size + rms_eps)

    Args:
        out_mul_splitted: `(n_splits, tokens, 1, logits)`. Every tensor is fp32, and those written are contiguous.
        sqrsum_splitted: `(n_splits, tokens, 1)`.
        out_mul: `(tokens, 1, logits)`.
        sqrsum: `(tokens, 1)`.
        out: `(tokens, logits)`.
        rms_group_size: The number of squares in a sum, which is the residual's width.
        rms_eps: Finite, zero or more.
        n_splits: 1 after `mhc_gemm_with_sqrsum_forward`.
    """
    _mhc_reduce_partials_and_rmsnorm_forward(
        out_mul_splitted, sqrsum_splitted, out_mul, sqrsum, out, rms_group_size, rms_eps, n_splits
    )


def mhc_reduce_partials_and_rmsnorm_backward(
    out_grad: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out_mul_grad: Tensor,
    sqrsum_grad: Tensor,
    rms_group_size: int,
    rms_eps: float,
) -> None:
    """Write the gradients of the forward's two sums. With r = 1 / sqrt(sqrsum[t, 0] / rms_group_size + rms_eps):

        out_mul_grad[t, 0, j] = out_grad[t, j] * r
        sqrsum_grad[t, 0]     = -r³ / (2 * rms_group_size) * Σ_j out_grad[t, j] * out_mul[t, 0, j]

    Each gradient is like its tensor in `mhc_reduce_partials_and_rmsnorm_forward`. Those written are contiguous.
    """
    _mhc_reduce_partials_and_rmsnorm_backward(
        out_grad, out_mul, sqrsum, out_mul_grad, sqrsum_grad, rms_group_size, rms_eps
    )


@operator("out_fn")
def _mhc_fn_normw_merge_forward(call: Call, fn: Tensor, normw: Tensor, out_fn: Tensor) -> None:
    shape = _check_fn(fn)
    check.tensor("normw", normw, check.FP32, shape[1:])
    check.output("out_fn", out_fn, check.FP32, shape)
    LOGITS.require(call, shape[0])
    launch_merge_forward(call, fn=fn, normw=normw, out_fn=out_fn)


@operator("fn_grad", "normw_grad")
def _mhc_fn_normw_merge_backward(
    call: Call, fn: Tensor, normw: Tensor, out_fn_grad: Tensor, fn_grad: Tensor, normw_grad: Tensor
) -> None:
    shape = _check_fn(fn)
    check.tensor("normw", normw, check.FP32, shape[1:])
    check.tensor("out_fn_grad", out_fn_grad, check.FP32, shape)
    check.output("fn_grad", fn_grad, check.FP32, shape)
    check.output("normw_grad", normw_grad, check.FP32, shape[1:])
    LOGITS.require(call, shape[0])
    launch_merge_backward(call, fn=fn, normw=normw, out_fn_grad=out_fn_grad, fn_grad=fn_grad, normw_grad=normw_grad)


@operator("out_mul_splitted", "sqrsum_splitted")
def _mhc_gemm_with_sqrsum_forward(
    call: Call, x: Tensor, fn: Tensor, out_mul_splitted: Tensor, sqrsum_splitted: Tensor, n_splits: int
) -> None:
    tokens, logits = _check_projection(x, fn)
    check.output("out_mul_splitted", out_mul_splitted, check.FP32, (1, tokens, 1, logits))
    check.output("sqrsum_splitted", sqrsum_splitted, check.FP32, (1, tokens, 1))
    check.count("n_splits", n_splits)
    LOGITS.require(call, logits)
    if call.is_real and tokens:
        launch_project_forward(call, x=x, fn=fn, out_mul=out_mul_splitted[0, :, 0], sqrsum=sqrsum_splitted[0, :, 0])


@operator("x_grad", "fn_grad")
def _mhc_gemm_with_sqrsum_backward(
    call: Call, out_mul_grad: Tensor, sqrsum_grad: Tensor, x: Tensor, fn: Tensor, x_grad: Tensor, fn_grad: Tensor
) -> None:
    tokens, logits = _check_projection(x, fn)
    check.tensor("out_mul_grad", out_mul_grad, check.FP32, (tokens, 1, logits))
    check.tensor("sqrsum_grad", sqrsum_grad, check.FP32, (tokens, 1))
    check.output("x_grad", x_grad, (x.dtype,), x.shape)
    check.output("fn_grad", fn_grad, check.FP32, fn.shape)
    LOGITS.require(call, logits)
    if call.is_real and tokens:
        launch_project_backward(
            call,
            out_mul_grad=out_mul_grad[:, 0],
            sqrsum_grad=sqrsum_grad[:, 0],
            x=x,
            fn=fn,
            x_grad=x_grad,
            fn_grad=fn_grad,
        )
    elif call.is_real:
        fn_grad.detach().zero_()


@operator("out_mul", "sqrsum", "out")
def _mhc_reduce_partials_and_rmsnorm_forward(
    call: Call,
    out_mul_splitted: Tensor,
    sqrsum_splitted: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out: Tensor,
    rms_group_size: int,
    rms_eps: float,
    n_splits: int,
) -> None:
    shape = check.axes("out_mul_splitted", out_mul_splitted, check.FP32, "n_splits", "tokens", "1", "logits")
    check.not_empty("out_mul_splitted", shape, first_axis=2)
    splits, tokens, _, logits = shape
    check.count("n_splits", n_splits)
    if n_splits != splits:
        raise ValueError(f"n_splits must be {splits}, the first size of out_mul_splitted, got {n_splits}")
    check.tensor("out_mul_splitted", out_mul_splitted, check.FP32, (splits, tokens, 1, logits))
    check.tensor("sqrsum_splitted", sqrsum_splitted, check.FP32, (splits, tokens, 1))
    check.output("out_mul", out_mul, check.FP32, (tokens, 1, logits))
    check.output("sqrsum", sqrsum, check.FP32, (tokens, 1))
    check.output("out", out, check.FP32, (tokens, logits))
    check.count("rms_group_size", rms_group_size)
    check.not_negative("rms_eps", rms_eps)
    NORM_LOGITS.require(call, logits)
    SPLITS.require(call, splits)
    if call.is_real and tokens:
        launch_rmsnorm_forward(
            call,
            out_mul_splitted=out_mul_splitted[:, :, 0],
            sqrsum_splitted=sqrsum_splitted[:, :, 0],
            out_mul=out_mul[:, 0],
            sqrsum=sqrsum[:, 0],
            out=out,
            rms_group_size=rms_group_size,
            rms_eps=rms_eps,
        )


@operator("out_mul_grad", "sqrsum_grad")
def _mhc_reduce_partials_and_rmsnorm_backward(
    call: Call,
    out_grad: Tensor,
    out_mul: Tensor,
    sqrsum: Tensor,
    out_mul_grad: Tensor,
    sqrsum_grad: Tensor,
    rms_group_size: int,
    rms_eps: float,
) -> None:
    tokens, logits = shape = check.axes("out_grad", out_grad, check.FP32, "tokens", "logits")
    check.not_empty("out_grad", shape, first_axis=1)
    check.tensor("out_mul", out_mul, check.FP32, (tokens, 1, logits))
    check.tensor("sqrsum", sqrsum, check.FP32, (tokens, 1))
    check.output("out_mul_grad", out_mul_grad, check.FP32, (tokens, 1, logits))
    check.output("sqrsum_grad", sqrsum_grad, check.FP32, (tokens, 1))
    check.count("rms_group_size", rms_group_size)
    check.not_negative("rms_eps", rms_eps)
    NORM_LOGITS.require(call, logits)
    if call.is_real and tokens:
        launch_rmsnorm_backward(
            call,
            out_grad=out_grad,
            out_mul=out_mul[:, 0],
            sqrsum=sqrsum[:, 0],
            out_mul_grad=out_mul_grad[:, 0],
            sqrsum_grad=sqrsum_grad[:, 0],
            rms_group_size=rms_group_size,
            rms_eps=rms_eps,
        )


def _check_fn(fn: Tensor) -> tuple[int, ...]:
    shape = check.axes("fn", fn, check.FP32, "logits", "width")
    check.not_empty("fn", shape)
    return shape


def _check_projection(x: Tensor, fn: Tensor) -> tuple[int, int]:
    tokens, width = check.axes("x", x, check.ACTIVATIONS, "tokens", "width")
    logits = _check_fn(fn)[0]
    check.tensor("fn", fn, check.FP32, (logits, width))
    return tokens, logits
