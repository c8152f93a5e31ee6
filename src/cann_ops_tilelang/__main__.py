"""`python -m cann_ops_tilelang` is the command `ops-tilelang`."""

from cann_ops_tilelang.cli import app

app(prog_name="ops-tilelang")
