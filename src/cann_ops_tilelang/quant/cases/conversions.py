"""The cases of `cast` and `batched_transpose_weight_sf`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cann_ops_tilelang.evaluation.case import DTYPES, FEW_TOKENS, Arguments, Operator, at_most, everywhere, grid, smoke
from cann_ops_tilelang.quant import reference
from cann_ops_tilelang.quant.batched_transpose_weight_sf import BLOCK_SIZE, batched_transpose_weight_sf
from cann_ops_tilelang.quant.cases.values import Fill, values
from cann_ops_tilelang.quant.cast import cast

_DTYPES = DTYPES | {"e4m3": torch.float8_e4m3fn}


def _cast(
    shape: Sequence[int], to: str = "bf16", stochastic: bool = False, dtype: str = "fp32", fill: Fill = "normal"
) -> Arguments:
    """An e4m3 input has any codes."""
    x = torch.randint(256, tuple(shape)).byte().view(_DTYPES[dtype]) if dtype == "e4m3" else values(shape, dtype, fill)
    return {"x": x, "dtype": _DTYPES[to], "stochastic_rounding": stochastic}


def _cast_formula(x: Tensor, dtype: torch.dtype, stochastic_rounding: bool) -> Tensor:
    return (x.clamp(-448, 448) if dtype == torch.float8_e4m3fn else x).to(dtype)


def _weights(weights: int, down: int, across: int, block: int = 32) -> Arguments:
    """Each weight has one more column of blocks than the one before, and every third has groups."""
    shapes = [(2, down, across + w)[w % 3 != 2 :] for w in range(weights)]
    sf = [(torch.randint(255, shape, dtype=torch.int32) << 23).view(torch.float32) for shape in shapes]
    flags = tuple(w % 2 == 1 for w in range(weights))
    return {"sf": sf, "block_size": block, "transpose_sf1s": flags, "outs": (None,) * weights}


def _weights_formula(
    sf: Sequence[Tensor], block_size: int, transpose_sf1s: Sequence[bool], outs: object
) -> list[tuple[Tensor, Tensor]]:
    def words(scales: Tensor) -> Tensor:
        word = torch.int32 if scales.is_cuda else torch.int16
        fields = F.pad(scales.view(torch.int32) >> 23, (0, -scales.shape[-1] % word.itemsize)).to(torch.uint8)
        return fields.contiguous().view(word).mT.repeat_interleave(block_size, -1).contiguous()

    pairs = [(words(scales).mT, words(scales.mT)) for scales in sf]
    return [(sf0, sf1 if flag else sf1.mT) for (sf0, sf1), flag in zip(pairs, transpose_sf1s, strict=True)]


OPERATORS = [
    Operator(
        cast,
        reference.cast,
        _cast,
        formula=_cast_formula,
        results=["result"],
        differentiable=["x"],
        free={"x": ["rank"]},
        decodes=True,
        streaming=True,
        dtype="fp32",
        checks=[
            smoke(everywhere(shape=(0, 64))),
            smoke(everywhere(shape=(75, 601), fill="special")),
            everywhere("transposed", shape=(9, 5, 77), fill="wide"),
            everywhere(shape=(75, 601), stochastic=True, fill="special"),
            everywhere(shape=(75, 601), to="e4m3", stochastic=True, fill="graded"),
            everywhere(shape=(75, 601), to="e4m3", dtype="bf16", fill="special"),
            everywhere(shape=(75, 601), to="fp32", dtype="e4m3"),
        ],
        benchmarks=[everywhere(shape=(4096, 7168)), everywhere(shape=(4096, 7168), to="e4m3", dtype="bf16")],
        warmup=lambda model: [
            {"shape": (FEW_TOKENS[-1], width), "to": to, "stochastic": stochastic, "dtype": dtype}
            for width in model.widths
            for dtype, to in (("fp32", "bf16"), *((each, "e4m3") for each in model.dtypes))
            for stochastic in (False, True)
        ],
    ),
    Operator(
        batched_transpose_weight_sf,
        reference.batched_transpose_weight_sf,
        _weights,
        formula=_weights_formula,
        results=["pairs"],
        is_replayed=False,
        free={"sf": ["last size"]},
        limits=at_most("block", BLOCK_SIZE, weights=1, down=3, across=1),
        dtype="fp32",
        checks=[
            smoke(everywhere(weights=18, down=19, across=1)),  # more weights than one launch takes
            everywhere(weights=3, down=4, across=56, block=128),
            everywhere("spaced", weights=3, down=4, across=4),
            everywhere("transposed", weights=3, down=4, across=4),
            everywhere(weights=1, down=3, across=5, block=7),
        ],
        benchmarks=[everywhere(weights=3, down=192, across=128)],
        warmup=lambda _: grid(weights=[1], down=[4], across=[4], block=(32, 128)),
        at_width=lambda width: {"weights": 3, "down": 3, "across": width},
    ),
]
