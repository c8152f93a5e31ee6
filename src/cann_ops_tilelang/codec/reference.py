"""What the families' references share: the layout of scales that they follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cann_ops_tilelang import config
from cann_ops_tilelang.codec import layout

SCALE_FLAGS = "use_tma_aligned_col_major_sf", "round_sf", "use_packed_ue8m0"

_backend: ContextVar[str | None] = ContextVar("backend", default=None)


@contextmanager
def scales_as_on(backend: str) -> Iterator[None]:
    """Lay out new scales as this back end does. Otherwise the layout is the simulated back end's, or the CPU's."""
    token = _backend.set(backend)
    try:
        yield
    finally:
        _backend.reset(token)


def scale_layout() -> layout.ScaleLayout:
    """Return the layout in force."""
    return layout.scale_layout(config.thread_state.simulated or _backend.get())
