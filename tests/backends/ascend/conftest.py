import functools
import importlib
from pathlib import Path

import pytest

from cann_ops_tilelang.backends import ascend
from cann_ops_tilelang.backends.ascend.simulator.program import Program
from cann_ops_tilelang.backends.ascend.ub_layout import CubeBuffer, UbBuffer
from cann_ops_tilelang.backends.simulator.signature import Parameter

FOLDER = Path(__file__).parent
BUFFER_BYTES = 1024
CUBE_BUFFERS = {
    "cbuf": [CubeBuffer("L1", "left", 0, 16384), CubeBuffer("L1", "right", 16384, 16384)],
    "ca": [CubeBuffer("L0A", "tile_a", 0, 16384)],
    "cb": [CubeBuffer("L0B", "tile_b", 0, 16384)],
    "cc": [CubeBuffer("L0C", "sums", 0, 16384)],
    "ssbuf": [CubeBuffer("SS", "words", 0, 32)],
}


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
    `body` may call `vector_part(a, b, step)`, whose lines are `vector`. A `mixed` kernel runs on the Cube and two
    vector cores, and also has `CUBE_BUFFERS`.
    """

    def build(body, vector=(), cores=1, mixed=False):
        kind, others = ("__mix__(1, 2)", CUBE_BUFFERS) if mixed else ("__vector__", {})
        source = [
            "#include <tl_templates/ascend/common.h>",
            "using namespace simd_inst;",
            "__simd_vf__ inline void vector_part(__ubuf__ uint8_t* a, __ubuf__ uint8_t* b, int32_t step) {",
            *(f"  {line}" for line in vector),
            "}",
            f'extern "C" __global__ {kind} void snippet(__gm__ uint8_t* x, __gm__ uint8_t* y, int32_t step) {{',
            "  __ubuf__ uint8_t *a = (__ubuf__ uint8_t *)0;",
            f"  __ubuf__ uint8_t *b = a + {BUFFER_BYTES};",
            *(
                f"  __{space}__ uint8_t *{buffer.name} = (__{space}__ uint8_t *){buffer.offset};"
                for space, buffers in others.items()
                for buffer in buffers
            ),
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
            cube_buffers=[buffer for buffers in others.values() for buffer in buffers],
        )
        return Program(lowered)

    return build
