"""`--seed`: a test's random data depend on this and on its node id, and not on the order or the worker."""

import hashlib
import random

import pytest
import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ops-tilelang").addoption("--seed", type=int, default=0, help="Mixed with each test's node id.")


def pytest_report_header(config: pytest.Config) -> str:
    return f"seed: {config.option.seed}"


@pytest.fixture(autouse=True)
def seed(request: pytest.FixtureRequest) -> int:
    """Seed Python's and PyTorch's generators for this test, and give the number."""
    own = int(hashlib.sha256(request.node.nodeid.encode()).hexdigest(), 16) % 2**31
    value = (request.config.option.seed + own) % 2**64
    random.seed(value)
    torch.manual_seed(value)
    return value
