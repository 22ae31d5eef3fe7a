"""`tconv cache`: look at a cache, pack it into one file, add others to it, and clear it out."""

import contextlib
import re
from pathlib import Path
from typing import Annotated

import typer

from tconv.cache import upkeep
from tconv.cache.entry import Entry, dump_export
from tconv.cache.store import Store
from tconv.cli import output
from tconv.cli.layers import entry_row
from tconv.conv.key import ConvolutionKey
from tconv.dispatch.planning import triton_fault
from tconv.errors import ArgumentError, UnsupportedError
from tconv.files import write_whole
from tconv.version import __version__, is_installed

app = typer.Typer(help="Show, export, merge or prune a cache.", no_args_is_help=True)


@app.command()
def show(cache: output.CacheOption = None, as_json: output.JsonOption = False) -> None:
    """List the entries."""
    with output.plain_errors():
        store = output.store_at(cache)
        rows = [
            {
                "name": str(entry.key),
                "pass": entry.key.kind,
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
    print(output.printable(f"Exported {len(entries)} entries to {file}"))


@app.command()
def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Folders or exported files.")],
    cache: output.CacheOption = None,
) -> None:
    """Add the entries of other caches. Of two for one device and problem, the better founded stays."""
    with output.plain_errors():
        entries = []
        for source in sources:
            if not source.exists():
                raise ArgumentError(f"the cache {source} does not exist")
            if not (found := Store(source).entries()):
                output.say(f"the cache {source} has no entries")
            entries += found
        store = output.store_at(cache)
        store.require_writable()
        taken = upkeep.merge(entries, store)
    print(output.printable(f"Merged {taken} of {len(entries)} entries into {store.path}"))


@app.command()
def prune(
    cache: output.CacheOption = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Also the entries of other versions of torch or Triton.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files, and remove none.")] = False,
) -> None:
    """Remove torn files, and the entries of kernels that have been revised or dropped since."""
    with output.plain_errors():
        if fault := triton_fault():
            raise UnsupportedError(f"this command asks the kernels, and {fault}")
        from tconv.kernels import is_retired  # Imports Triton.

        def objection(entry: Entry) -> str | None:
            # Users' own kernels are out of sight here.
            is_gone = isinstance(entry.key, ConvolutionKey) and is_retired(entry)
            # Another release's kernels may be newer than ours, and its users may share this folder.
            if is_gone and (stale or not _is_later(entry.versions.get("tconv", ""))):
                return "its kernel has been revised or dropped"
            return "made with other libraries" if stale and not is_installed(entry.versions) else None

        store = output.store_at(cache)
        if store.read_only:
            store.require_writable()
        files = list(upkeep.unneeded(store, objection))
        for path, reason in files:
            if not dry_run:
                path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # A folder that still holds something stays.
                    path.parent.rmdir()
            print(output.printable(f"{path.relative_to(store.path)}: {reason}"))
    print(
        output.printable(f"{'Would remove' if dry_run else 'Removed'} {len(files)} files from {store.path}")
    )


def _is_later(version: str) -> bool:
    theirs, ours = ([int(part) for part in re.findall(r"\d{1,9}", text)] for text in (version, __version__))
    return theirs > ours
