"""`tconv tune` for recorded calls, and the table of kernels that it shares with `tconv run`."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tconv.adoption import recording
from tconv.adoption.report import Row
from tconv.cli import output
from tconv.errors import ArgumentError, OutOfTimeError, TconvError
from tconv.hardware.device import simulation_notes
from tconv.terminal import config_text
from tconv.tuning import waiting

if TYPE_CHECKING:
    from tconv.adoption.replay import Search

Calls = list[tuple[Path, recording.Header]]

_GAIN_NOTE = "The gain is the first config's time over the winner's, on the GPU alone."
_WIDER_NOTE = "wider is the part of it that comes from launch options beyond the kernel's own list."


def are_recorded(paths: Sequence[Path]) -> bool:
    """Whether these are recordings, and not workloads."""
    kinds = {path.is_dir() or path.suffix == recording.SUFFIX for path in paths}
    if len(kinds) > 1:
        raise ArgumentError("give either workloads or recordings, and not both at once")
    return True in kinds


def share_of(paths: Sequence[Path], rank: int, world: int) -> Calls:
    """One rank has all calls of a key, since the later ones only check the first one's winner."""
    files = dict.fromkeys(file for path in paths for file in recording.paths_in(path))
    calls = [(file, recording.header_of(file)) for file in files]
    keys = set(list(dict.fromkeys(header.key for _, header in calls))[rank::world])
    return [(file, header) for file, header in calls if header.key in keys]


def tune(calls: Calls, search: "Search", label: str, as_json: bool) -> bool:
    """Whether none has failed. One that does costs the others nothing."""
    from tconv.adoption import replay  # Imports Triton.

    sys.path.append(str(Path.cwd()))  # For a kernel that lies beside the program.
    rows, failures = [], []
    for number, (path, header) in enumerate(calls, 1):
        row = Row(header.kernel.name, header.title, "left for a later run, since the budget has ended")
        try:
            if time.monotonic() < search.deadline:
                with waiting.expected():
                    row = replay.tune(path, header, search)
                output.say(f"{label}call {number} of {len(calls)}, {row.kernel} {row.key}: {row.note}")
        except OutOfTimeError as error:
            row.note = f"{error}; the same command resumes"
        except Exception as error:  # A library's import, or its heuristics, may raise anything.
            row.note = f"failed: {error if isinstance(error, TconvError) else repr(error)}"
            failures.append(f"{path}: {row.note}")
        rows.append(row)
    if as_json:
        devices = (output.device_fields(row.device) if row.device else {} for row in rows)
        output.print_json(
            [msgspec.structs.asdict(row) | more for row, more in zip(rows, devices, strict=True)]
        )
    else:
        print_table(f"{label}Recorded calls", rows, [f"The winners are in {search.store.path}."])
    for failure in failures:
        output.say(failure)
    return not failures


def print_table(title: str, rows: Sequence[Row], notes: Sequence[str]) -> None:
    headings = ["kernel", "tried", "disagreed", "gain", "wider"]
    cells = [
        [f"{row.kernel} {row.key}".strip(), row.tried, row.disagreed, row.gain, row.wider_gain]
        for row in rows
    ]
    details = [[line for line in (config_text(row.config), row.note) if line] for row in rows]
    cards = dict.fromkeys(row.device for row in rows if row.device)
    more = [_GAIN_NOTE] * any(row.gain for row in rows) + [_WIDER_NOTE] * any(row.wider_gain for row in rows)
    more += [note for card in cards for note in simulation_notes(card)]
    output.print_table(title, headings, cells, [*more, *notes], details=details)
