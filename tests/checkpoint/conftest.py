import pytest

from cann_ops_tilelang.checkpoint import steps

from . import models


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """So that small tensors have several."""
    monkeypatch.setattr(steps, "PIECE_BYTES", 10000)


@pytest.fixture
def source(tmp_path):
    return models.save(tmp_path / "source", models.layers())


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"
