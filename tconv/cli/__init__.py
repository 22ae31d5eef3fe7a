"""The command line."""

import typer

from tconv.cli import bench, cache, doctor, layers, tune

app = typer.Typer(
    help="Tune Triton kernels for depthwise, grouped and transposed convolutions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(tune.tune)
app.command()(layers.inspect)
app.command()(bench.bench)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")
