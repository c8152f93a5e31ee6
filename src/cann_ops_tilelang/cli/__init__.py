"""The command `ops-tilelang`."""

import typer

from cann_ops_tilelang.cli import bench, check, common, convert, golden, info, warmup

app = typer.Typer(
    help="Benchmark, check and build the operators of ops-tilelang, and convert checkpoints with them.",
    callback=common.prepare_process,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(bench.bench)
app.command()(check.check)
app.add_typer(golden.app, name="golden")
app.command()(convert.quantize)
app.command()(convert.dequantize)
app.command()(warmup.warmup)
app.command()(info.info)
