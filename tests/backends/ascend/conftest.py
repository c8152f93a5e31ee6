import functools
import importlib
from pathlib import Path

import pytest

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend.simulator.program import Program
from cann_ops_tilelang.backends.ascend.ub_layout import UbBuffer
from cann_ops_tilelang.backends.simulator.signature import Parameter

FOLDER = Path(__file__).parent
BUFFER_BYTES = 1024


@pytest.fixture
def sample(monkeypatch):
    """Return a function that gives a kernel of kernels/ascend_samples.py by name."""
    monkeypatch.syspath_prepend(FOLDER / "kernels")
    samples = importlib.import_module("ascend_samples")
    kernel = functools.cache(ascend.kernel)
    return lambda name, *parameters: kernel(getattr(samples, name))(*parameters)


@pytest.fixture(scope="session")
def ascendc():
    """Return a function that builds a kernel from lines of AscendC, for what TileLang would never generate.

    The kernel takes byte tensors `x` and `y` and a scalar `step`. It has the UB buffers `a` and `b`, of 1 KiB each.
    `body` may call `vector_part(a, b, step)`, whose lines are `vector`.
    """

    def build(body, vector=(), cores=1):
        source = [
            "#include <tl_templates/ascend/common.h>",
            "using namespace simd_inst;",
            "__simd_vf__ inline void vector_part(__ubuf__ uint8_t* a, __ubuf__ uint8_t* b, int32_t step) {",
            *(f"  {line}" for line in vector),
            "}",
            'extern "C" __global__ __vector__ void snippet(__gm__ uint8_t* x, __gm__ uint8_t* y, int32_t step) {',
            "  __ubuf__ uint8_t *a = (__ubuf__ uint8_t *)0;",
            f"  __ubuf__ uint8_t *b = a + {BUFFER_BYTES};",
            *(f"  {line}" for line in body),
            "}",
        ]
        parameters = [Parameter("x", "uint8", ["m"]), Parameter("y", "uint8", ["n"]), Parameter("step", "int32")]
        lowered = ascend.Lowered(
            name="snippet",
            source="\n".join(source),
            ub_bytes=2 * BUFFER_BYTES,
            uses_simt=False,
            ub_buffers=[UbBuffer(name, i * BUFFER_BYTES, BUFFER_BYTES, BUFFER_BYTES) for i, name in enumerate("ab")],
            parameters=parameters,
            cores=cores,
            entry="snippet",
            entry_parameters=parameters,
        )
        return Program(lowered)

    return build
