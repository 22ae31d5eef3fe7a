"""`tconv cache`: look at a cache, and pack it into one file."""

from pathlib import Path
from typing import Annotated

import typer

from tconv.cache.entry import dump_export
from tconv.cache.store import Store, write_whole
from tconv.cli import output
from tconv.cli.layers import entry_row
from tconv.errors import ArgumentError

app = typer.Typer(help="Look at a cache, or export it.", no_args_is_help=True)


@app.command()
def show(cache: output.CacheOption = None, as_json: output.JsonOption = False) -> None:
    """List the entries."""
    with output.plain_errors():
        store = output.store_at(cache)
        rows = [
            {
                "name": str(entry.key),
                "pass": entry.key.identity.kind,
                **entry_row(entry),
                "trials": entry.trials,
            }
            for entry in store.entries()
        ]
    if as_json:
        output.print_json(rows)
        return
    columns = ["device", "name", "family", "config", "kind", "triton_us", "torch_us", "bound_us"]
    note = "triton_us and torch_us are timings; bound_us is estimated from compiled code."
    cells = ([row.get(column) for column in columns] for row in rows)
    output.print_table(f"{len(rows)} entries in {store.path}", columns, cells, [note])


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="The file to write.")], cache: output.CacheOption = None
) -> None:
    """Write every entry to one file, which TCONV_CACHE can then name."""
    with output.plain_errors():
        store = output.store_at(cache)
        entries = store.entries()
        if not entries:
            raise ArgumentError(f"the cache {store.path} has no entries; run `tconv tune` first")
        if file.is_dir() or not file.parent.is_dir():
            raise ArgumentError(f"{file} must be a file in a folder that exists")
        if file.exists() and file.stat().st_size:
            try:
                Store(file)
            except ArgumentError:
                raise ArgumentError(
                    f"{file} exists and is not an exported cache, so it is left alone"
                ) from None
        write_whole(file, dump_export(entries))
    print(f"Exported {len(entries)} entries to {file}")
