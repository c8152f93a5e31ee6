"""The pytest harness. `pytest -p cann_ops_tilelang.testing` loads all of its plugins."""

_PLUGINS = (
    "backends",
    "benchmarks",
    "changes",
    "compiler_warnings",
    "key_filter",
    "levels",
    "memory",
    "seeds",
    "workers",
)
pytest_plugins = [f"{__name__}.{plugin}" for plugin in _PLUGINS]
