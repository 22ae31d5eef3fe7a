"""`tconv cache`: look at a cache, pack it into one file, add others to it, and clear it out."""

import contextlib
import fnmatch
import itertools
from pathlib import Path
from typing import Annotated

import typer

from tconv import ops
from tconv.cache import upkeep
from tconv.cache.entry import Entry, FormatError, read_export, write_export
from tconv.cache.store import Store
from tconv.cli import layers, output
from tconv.errors import ArgumentError, UnsupportedError
from tconv.files import plain_file
from tconv.hardware.cudnn import Switches
from tconv.hardware.device import simulation_notes
from tconv.terminal import config_text
from tconv.version import __version__, is_installed, is_older, library_versions

_LEGEND = (
    "In a name, c is the channels, k the filter, s the stride and i the input's size. After the pass, CL is "
    "channels-last, CF contiguous, n the batch and i the input's size (both rounded up), g the groups, d the "
    "dilation, p a padding that is not half the filter, and b a bias."
)

app = typer.Typer(help="Show, compare, export, merge or prune a cache.", no_args_is_help=True)


@app.command()
def show(
    cache: output.CacheOption = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT",
            help="Only the entries whose name, device or kernel holds this glob. May be repeated.",
        ),
    ] = None,
    as_json: output.JsonOption = False,
) -> None:
    """List the entries."""
    with output.plain_errors():
        store = output.store_at(cache)
        every = store.entries()
    entries = [entry for entry in every if not only or any(_mentions(entry, glob) for glob in only)]
    if as_json:
        output.print_json([_row(entry) for entry in entries])
        return
    output.print_text(f"{f'{len(entries)} of ' if only else ''}{len(every)} entries in {store.path}")
    headings = ["name", "winner", *layers.TIMES, "bound_us", "made with", "kernel", "config"]
    for device, group in itertools.groupby(entries, lambda entry: entry.device):
        rows = [(entry.title(is_brief=True), _row(entry)) for entry in group]
        cells = [
            [
                name,
                layers.winner_in(row),
                *layers.times_in(row),
                *map(row.get, ("bound_us", "made_with", "family", "config")),
            ]
            for name, row in rows
        ]
        print()
        output.print_table(device, headings, cells, [], ("config", "kernel", "default"))
    kinds = {entry.kind for entry in entries}
    notes = [
        (_LEGEND, kinds),
        (layers.TIMES_NOTE, "measured" in kinds),
        (layers.BOUND_NOTE, "estimated" in kinds),
    ]
    if kinds:
        print()
        output.print_text(
            " ".join(
                [
                    *(note for note, applies in notes if applies),
                    *simulation_notes(*(entry.device for entry in entries)),
                ]
            )
        )


@app.command()
def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="A folder or an exported file.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another.")],
    as_json: output.JsonOption = False,
) -> None:
    """List the entries that only one of two caches has, and those whose winner, config or times differ."""
    with output.plain_errors():
        before, after = (_best_by_key(_entries_at(path)) for path in (first, second))
    changes = [
        (change, before.get(place), after.get(place))
        for place in before | after
        if (change := _change(before.get(place), after.get(place)))
    ]
    rows, cells, configs = list[dict[str, object]](), [], []
    for change, old, new in changes:
        entry = old or new
        assert entry
        rows.append(
            {
                "name": entry.title(),
                **output.device_fields(entry.device),
                "change": change,
                "a": old and _row(old),
                "b": new and _row(new),
            }
        )
        times = [entry.winner_us if entry and entry.kind == "measured" else None for entry in (old, new)]
        cells.append([entry.title(is_brief=True), change, *times, entry.device])
        configs.append([f"{side}: {_config_of(held)}" for side, held in (("A", old), ("B", new)) if held])
    if as_json:
        output.print_json(rows)
        return
    tally = f"{len(changes)} of {len(before | after)} entries differ between A, {first}, and B, {second}"
    if not changes:
        output.print_text(tally)
        return
    headings = ["name", "change", "A us", "B us", "device"]
    note = f"{_LEGEND} Times are the winners', in microseconds on the GPU."
    notes = [note, *simulation_notes(*(str(row["device"]) for row in rows))]
    output.print_table(tally, headings, cells, notes, ["device"], configs)


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="The file to write, or to add to.")],
    cache: output.CacheOption = None,
    replace: Annotated[bool, typer.Option("--replace", help="Drop the entries that the file has.")] = False,
) -> None:
    """Write every entry to one file, which TCONV_CACHE can then name."""
    with output.plain_errors():
        store = output.store_at(cache)
        store.require_readable()
        entries = store.entries()
        if not entries:
            raise ArgumentError(f"the cache {store.path} has no entries; run `tconv tune` first")
        if file.is_dir() or not file.parent.is_dir():
            raise ArgumentError(f"{file} must be a file in a folder that exists")
        held, fault = list[Entry](), None
        if plain_file(file).exists() and file.stat().st_size:
            try:
                held, fault = read_export(file)
            except FormatError as error:
                raise ArgumentError(
                    f"{file} exists and is not an exported cache, so it is left alone: {error}"
                ) from None
        if fault and not replace:
            raise ArgumentError(
                f"{file} is left alone: its entry {fault[0]} cannot be read ({fault[1]}); see --replace"
            )
        write_export(file, every := upkeep.updated([] if replace else held, entries))
    kept = len({*map(id, every)} - {*map(id, entries)})
    output.print_text(
        f"Exported {len(every) - kept} entries to {file}" + f", which keeps {kept} of its own" * bool(kept)
    )
    if estimates := sum(entry.kind == "estimated" for entry in every):
        share = "All its entries" if estimates == len(every) else f"{estimates} of its entries"
        output.say(
            f'{share} are estimates, which serve only under backend="triton". For measured entries, run '
            "`tconv tune` on the GPU"
        )


@app.command()
def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Folders or exported files.")],
    cache: output.CacheOption = None,
) -> None:
    """Add the entries of other caches. Of two for one device and problem, the better founded stays."""
    with output.plain_errors():
        entries = []
        for source in sources:
            if not (found := _entries_at(source)):
                output.say(f"the cache {source} has no entries")
            entries += found
        store = output.store_at(cache)
        store.require_writable()
        taken = upkeep.merge(entries, store)
    output.print_text(f"Merged {taken} of {len(entries)} entries into {store.path}")


@app.command()
def prune(
    cache: output.CacheOption = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Also the entries of other versions of torch or Triton.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files, and remove none.")] = False,
) -> None:
    """Remove torn files, and the entries whose configs no kernel can take any more."""
    with output.plain_errors():
        if fault := ops.triton_fault():
            raise UnsupportedError(f"this command asks the kernels, and {fault}")
        families = {family.name: family for op in ops.OPS for family in op.families()}

        def objection(entry: Entry) -> str | None:
            if stale and not is_installed(entry.versions):
                return "made with other libraries"
            if entry.config is None or any(op.is_out_of_sight(entry.key) for op in ops.OPS):
                return None
            family, revision = families.get(str(entry.family)), entry.revision or 0
            if family and family.carried(entry.config, revision) is not None:
                return None
            # Another release's kernels may be newer than ours, and its users may share this folder.
            is_later = is_older(__version__, entry.versions.get("tconv", "")) or (
                family and revision > family.revision
            )
            return None if is_later and not stale else "its kernel has been revised or dropped"

        store = output.store_at(cache)
        if store.read_only:
            store.require_writable()
        store.require_readable()
        files = list(upkeep.unneeded(store, objection))
        for path, reason in files:
            if not dry_run:
                path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # A folder that still holds something stays.
                    path.parent.rmdir()
            output.print_text(f"{path.relative_to(store.path)}: {reason}")
    output.print_text(f"{'Would remove' if dry_run else 'Removed'} {len(files)} files from {store.path}")


def _entries_at(path: Path) -> list[Entry]:
    if not path.exists():
        raise ArgumentError(f"the cache {path} does not exist")
    (store := Store(path)).require_readable()
    return store.entries()


def _best_by_key(entries: list[Entry]) -> dict[object, Entry]:
    """A store lists the best founded of a key's entries first."""
    return {place: next(group) for place, group in itertools.groupby(entries, lambda e: (e.device, e.key))}


def _row(entry: Entry) -> dict[str, object]:
    named = {"name": entry.title(), "pass": entry.pass_name or entry.key.pass_name or entry.key.kind}
    return {**named, **layers.entry_row(entry), "trials": entry.trials, "made_with": _made_with(entry)}


def _config_of(entry: Entry) -> str:
    """Where torch has won, the entry still holds the best kernel's."""
    kernel = config_text(entry.config, entry.family) if entry.family else "no kernel works"
    return f"torch ({kernel})" if _row(entry)["family"] == "torch" else kernel


def _made_with(entry: Entry) -> str | None:
    """The libraries that are not the installed ones, and the switches that gave PyTorch other kernels."""
    names = [name for name in ("torch", "triton") if entry.versions.get(name) != library_versions()[name]]
    switches = entry.rival.unlike(Switches(benchmark=entry.rival.benchmark))
    return (
        ", ".join([*(f"{name} {entry.versions.get(name)}" for name in names), *filter(None, [switches])])
        or None
    )


def _mentions(entry: Entry, glob: str) -> bool:
    texts = (entry.title(), entry.title(is_brief=True), entry.key.kind, entry.device, entry.family or "")
    return any(glob in text or fnmatch.fnmatchcase(text, f"*{glob}*") for text in texts)


def _change(old: Entry | None, new: Entry | None) -> str | None:
    if old is None or new is None:
        return "only in B" if old is None else "only in A"
    first, second = _row(old), _row(new)
    for change, fields in (
        ("winner", ["family"]),
        ("config", ["config"]),
        ("times", ["triton_us", "torch_us", "bound_us"]),
    ):
        if any(first.get(name) != second.get(name) for name in fields):
            return change
    return None
