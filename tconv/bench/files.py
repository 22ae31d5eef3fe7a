"""A run as JSON. The rows hold their ratios for the reader's sake; only what was measured is read back."""

import contextlib
import itertools
import json
import shutil
import types
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tconv.bench.results import Results, Row
from tconv.errors import ArgumentError
from tconv.files import (
    Bulk,
    append_whole,
    naming,
    plain_file,
    read_bounded,
    unreadable,
    whole_if_it_is,
    write_whole,
)

FORMAT, FORMAT_VERSION = "tconv-bench", 1

# Keys that Python does not allow as names.
_KEYS = {"pass_name": "pass", "category": "class"}
_MOST_BYTES = 256 * 2**20
_END = b"\n]}\n"


def row_json(row: Row) -> dict[str, object]:
    entrant, rival = row.entrant, row.rival()
    kernel = row.kernels.get(entrant or "", {}).get(row.pass_name)

    def median(contender: str | None, clock: str) -> float | None:
        return time.median if (time := row.time(contender, clock)) else None

    return {
        "name": row.name,
        "pass": row.pass_name,
        "entrant": entrant,
        "family": kernel and kernel.family,
        "config": kernel and kernel.config,
        "rival": rival,
        "tconv_us": median(entrant, "device_us"),
        "torch_us": median(rival, "device_us"),
        "speedup": row.speedup(entrant),
        "default_speedup": row.speedup("default"),
        "tconv_eager_us": median(entrant, "eager_us"),
        "torch_eager_us": median(row.rival("eager_us"), "eager_us"),
        "eager_speedup": row.speedup(entrant, "eager_us"),
        "roofline_share": row.roofline_share(entrant),
        **_plain(row),
    }


@contextlib.contextmanager
def saving(results: Results, path: Path) -> Iterator[Callable[[Row], None]]:
    """Writes a run, one row a line, and gives the means to add a row. The file is whole JSON after each."""
    bulk, count = Bulk(len(_END)), 0

    def checked(content: bytes) -> bytes:
        nonlocal bulk
        if excess := (bulk := bulk.plus(content)).excess(_MOST_BYTES):
            raise unreadable(path, f"it is {excess}")
        return content

    def line(row: Row) -> bytes:
        nonlocal count
        text, count = json.dumps(row_json(row)), count + 1
        try:
            _typed(Row, json.loads(text), f"rows[{count - 1}]")
        except ValueError as error:
            raise unreadable(path, str(error)) from None
        return checked((text if count == 1 else f",\n{text}").encode())

    head = {"format": FORMAT, "version": FORMAT_VERSION, **_plain(results._replace(rows=[]))}
    start = checked(json.dumps(head, indent=1).removesuffix("]\n}").encode() + b"\n")
    write_whole(path, b"".join([start, *map(line, results.rows), _END]))
    # Held open, so that no row goes into the file of a later run that has taken the name.
    with path.open("r+b") as file:
        yield lambda row: append_whole(file, line(row) + _END, over=_END)


def read(path: Path) -> Results:
    """Raises ArgumentError, with the field at fault, for a file that is not a run."""
    try:
        document = json.loads(read_bounded(path, _MOST_BYTES), parse_float=whole_if_it_is)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError("it is not the bench.json that `tconv bench --out DIR` writes")
        if (version := document.get("version")) != FORMAT_VERSION:
            raise ValueError(f"its format version is {version!r:.20}; this tconv reads {FORMAT_VERSION}")
        return _typed(Results, document, "")
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ArgumentError(f"{path}: it is not whole JSON ({error})") from None
    except ValueError as error:
        raise ArgumentError(f"{path}: {error}") from None


def set_aside(path: Path) -> Path:
    """Moves a file to the first free name of bench-1.json, bench-2.json and so on."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    earlier, free = plain_file(path), next(name for name in names if not name.exists())
    with naming(free):
        return Path(shutil.move(earlier, free))


def _plain(value: object) -> Any:
    if hasattr(value, "_asdict"):
        fields = value._asdict().items()
        return {_KEYS.get(name, name): _plain(item) for name, item in fields if item or name != "label"}
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return value


def _typed(annotation: Any, value: Any, place: str) -> Any:
    """The inverse of `_plain`. Every float of a run is a time or a rate, and so is positive."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _typed(arguments[0], value, place)
    if origin is list and isinstance(value, list):
        return [_typed(arguments[0], item, f"{place}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {name: _typed(arguments[1], item, f"{place}.{name}") for name, item in value.items()}
    if hasattr(annotation, "_fields") and isinstance(value, dict):
        fields = {_KEYS.get(name, name): hint for name, hint in typing.get_type_hints(annotation).items()}
        return annotation(*(_typed(hint, value.get(key), f"{place}.{key}") for key, hint in fields.items()))
    if annotation is float and type(value) in (int, float) and 1e-30 < value < 1e30:
        return float(value)
    if annotation is int and type(value) is int and 0 <= value < 2**128:
        return value
    if annotation is str and type(value) is str:
        return value
    raise ValueError(f"{place.removeprefix('.')} is missing, or cannot be {value!r:.40}")
