"""The command line."""

from typing import Annotated

import typer

from tconv.cli import bench, cache, compile, doctor, layers, run, tune
from tconv.version import __version__

app = typer.Typer(
    help="Tune Triton kernels for depthwise, grouped and transposed convolutions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tconv {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Typer reads the program's own options from this signature."""


app.command()(tune.tune)
app.command(context_settings=run.CONTEXT)(run.run)
app.command()(compile.compile)
app.command()(layers.inspect)
app.command()(bench.bench)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")
