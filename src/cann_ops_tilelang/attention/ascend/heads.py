"""A vector core's heads on their way into the products and out of them: the rotation, the norm, and their numbers."""

from cann_ops_tilelang.backends.ascend import dialect as A
from cann_ops_tilelang.backends.ascend.language import S, T


def alloc_numbers(count: int) -> list[A.Buffer]:
    """Allocate some buffers with a number for each head, which one register holds."""
    return [T.alloc_shared((A.LANES,), "float32") for _ in range(count)]


def of_head(number: A.Expr) -> A.Expr:
    """Load one head's number into all lanes."""
    return S.vld(number, "BRC_B32")


@T.macro
def set_of_head(target: T.Ref, value: A.Expr) -> None:
    """The inverse, from the first lane."""
    S.vsts(target, value, dist="ONEPT_B32")


@T.macro
def rotated(pair: A.Pair, angles: T.Ref, sign: float) -> A.Pair:
    """Rotate a step by the query's angles, or with a `sign` of -1 back, which is also the transposed map."""
    cosines, sines = A.load(angles)
    for_even, for_odd = (S.vneg(sines), sines) if sign > 0 else (sines, S.vneg(sines))
    result = A.mutable(A.product((pair[1], pair[0]), (for_even, for_odd)))
    A.add_product(result, pair, A.both(cosines))
    return result


@T.macro
def rotate(rows_ub: A.Buffer, other_ub: A.Buffer, angles_ub: A.Buffer, moments_ub: A.Buffer) -> None:
    """Rotate heads in place. Their *moments* are their products with the other rows before that."""
    for head in T.serial(rows_ub.shape[0]):
        moment = A.zeros()
        for column in A.steps(rows_ub.shape[1]):
            pair = A.load(rows_ub[head, column])
            A.add_product(moment, pair, pair if other_ub is rows_ub else A.load(other_ub[head, column]))
            A.store(rows_ub[head, column], rotated(pair, angles_ub[column], 1.0))
        set_of_head(moments_ub[head], A.total(moment))
    S.mem_bar("VST_VLD")


@T.macro
def norm_factors(squares_ub: A.Buffer, real_heads: A.Expr, size: A.Expr, norm_eps: A.Expr) -> A.Expr:
    """Return what the norm multiplies each head by. It scales the scores, which spares `q` a rounding."""
    one, epsilons = S.vdup(1.0, "float32"), S.vdup(norm_eps, "float32")
    means = A.divide(S.vld(squares_ub[0]), S.vcvt(S.vdup(size, "int32"), "float32"))
    factors = S.vsel(A.divide(one, S.vsqrt(S.vadd(means, epsilons))), one, S.vcmps(epsilons, 0.0, op="ge"))
    return S.vsel(factors, one, S.vcmps(S.vci(0, "int32"), real_heads, op="lt"))
