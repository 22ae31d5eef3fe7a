"""Reads workloads: lists of layers to tune. docs/formats.md describes the format."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tconv import ops
from tconv.errors import ArgumentError
from tconv.files import whole_if_it_is
from tconv.launch.sizes import Shape
from tconv.runtime import fields
from tconv.runtime.fields import Record, meaning, shown
from tconv.runtime.layer import Layer
from tconv.runtime.op import Op
from tconv.workloads import names

FORMAT_VERSION = 1
BUILT_IN = Path(__file__).with_name("builtin_workload.json")

# A large model has a few hundred layers, of 300 bytes each, and a pair of paddings lies 5 deep.
MOST_BYTES = 8 * 2**20
MOST_LAYERS = 10_000
MOST_DEPTH = 16
# Python refuses to print a number of thousands of digits, such as the product of a few of these.
_MOST_DIGITS = 300


class Source(NamedTuple):
    """A layer with the record that it was read from, which can be read again at another size."""

    layer: Layer
    record: Record
    op: Op
    path: Path = BUILT_IN
    is_chosen: bool = True

    @property
    def size(self) -> Shape:
        return tuple(self.layer.input_shape[2:])

    @property
    def strides(self) -> Shape:
        """Empty if its size cannot vary."""
        return self.op.strides(self.layer)

    def resizers(self) -> list[Callable[[Shape], Layer | None]]:
        """Each gives the layer at another size, or None if it cannot take that one."""
        records = self.op.readings(self.record, self.layer)
        return [functools.partial(self._at, record) for record in records]

    def _at(self, record: Record, size: Shape) -> Layer | None:
        old = self.layer
        try:
            layer = self.op.layer(self.op.resized(record, old, (*old.input_shape[:2], *size)))
        except ArgumentError:
            return None
        return layer and layer.replace(name=old.name, modules=old.modules, category=old.category)


def read(path: Path = BUILT_IN, only: str | None = None) -> list[Layer]:
    return read_all([path], [] if only is None else [only])


def read_all(paths: Sequence[Path], only: Sequence[str] = ()) -> list[Layer]:
    """The layers of these files that any glob of `only` names."""
    return [source.layer for source in sources_in(paths, only) if source.is_chosen]


def sources_in(paths: Sequence[Path], only: Sequence[str] = (), batches: Sequence[int] = ()) -> list[Source]:
    """The same, with the layers too that `only` leaves out, and at each of `batches` if there are any."""
    if bad := [batch for batch in batches if not 1 <= batch < fields.MOST_ELEMENTS]:
        raise ArgumentError(f"--batch must be at least 1, and fit in memory, not {bad[0]!r:.40}")
    sources = [source for path in paths for source in _sources_of(path, list(dict.fromkeys(batches)))]
    known = [(*source.layer.modules, source.layer.name) for source in sources]
    names.require_matches(only, known, ", ".join(map(str, paths)))
    return [
        source._replace(is_chosen=not only or any(names.matches(glob, name) for glob in only))
        for source, name in zip(sources, known, strict=True)
    ]


def _sources_of(path: Path, batches: Sequence[int]) -> list[Source]:
    try:
        records = _records(_document(path))
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror}") from None
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    sources = []
    for number, record in enumerate(records, 1):
        try:
            sources += [_parse(record, f"layer{number}", batch) for batch in batches or (None,)]
        except ArgumentError as error:
            name = record.get("name") if isinstance(record, dict) else None
            layer = f"layer {number} ({shown(name)})" if name else f"layer {number}"
            raise ArgumentError(f"{path}: {layer}: {error!s:.400}") from None
    return [source._replace(path=path) for source in sources]


def parse_layer(record: object) -> Layer:
    return _parse(record, "layer", None).layer


def _parse(record: object, default_name: str, batch: int | None) -> Source:
    if not isinstance(record, dict):
        raise ArgumentError("a layer must be an object with an input and a weight")
    for field in record:
        fields.require_field(field, _known_fields())
    own_spelling = _in_own_spelling({field: value for field, value in record.items() if value is not None})
    op, layer = next((op, layer) for op in reversed(ops.OPS) if (layer := op.layer(own_spelling)))
    if batch is not None:
        own_spelling = op.resized(own_spelling, layer, (batch, *layer.input_shape[1:]))
        layer = op.layer(own_spelling) or layer
    if not isinstance(name := own_spelling.get("name", default_name), str):
        raise ArgumentError(f"name must be text, not {name!r}")
    modules = own_spelling.get("modules", [])
    modules = [modules] if isinstance(modules, str) else modules
    if not (isinstance(modules, (list, tuple)) and all(isinstance(path, str) for path in modules)):
        raise ArgumentError(f"modules must be a list of paths, not {shown(modules)}")
    category = str(own_spelling["class"]) if "class" in own_spelling else None
    return Source(layer.replace(name=name, modules=tuple(modules), category=category), own_spelling, op)


def to_json(layer: Layer) -> dict[str, object]:
    """What `parse_layer` reads back as this layer."""
    labels = {"name": layer.name, **({"modules": layer.modules} if layer.modules else {})}
    return {**labels, **layer.fields(), "passes": layer.passes}


def _known_fields() -> list[str]:
    return list(dict.fromkeys([*fields.COMMON, *(field for op in ops.OPS for field in op.fields)]))


def _in_own_spelling(record: dict[str, object]) -> Record:
    if "op" in record:
        operations = {name: others for op in ops.OPS for name, others in op.operations(record).items()}
        record["op"] = meaning("op", record["op"], operations)
    if "passes" in record:
        passes, known = record["passes"], dict.fromkeys(ops.pass_names(), ())
        passes = [passes] if isinstance(passes, str) else passes
        if not isinstance(passes, (list, tuple)) or not passes:
            raise ArgumentError(f"passes must be a list of some of {', '.join(known)}, not {passes!r}")
        record["passes"] = tuple(dict.fromkeys(meaning("passes", name, known) for name in passes))
    return record


def _document(path: Path) -> object:
    """The JSON in a file, in UTF-8, 16 or 32, with or without a byte-order mark."""
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ArgumentError(f"it is larger than the limit of {MOST_BYTES >> 20} MiB")
    too_deep = ArgumentError(f"it is nested deeper than the limit of {MOST_DEPTH}")
    try:
        document = json.loads(
            data, object_pairs_hook=_without_repeats, parse_float=whole_if_it_is, parse_int=_whole
        )
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise ArgumentError(f"byte {error.start} is not {error.encoding}; save it as UTF-8") from None
    except ArgumentError:
        raise
    except json.JSONDecodeError as error:
        raise ArgumentError(_syntax_fault(error)) from None
    level = [document] if isinstance(document, (list, dict)) else []
    for _ in range(MOST_DEPTH):
        inside = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for items in inside for item in items if isinstance(item, (list, dict))]
    if level:
        raise too_deep
    return document


def _syntax_fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not (before or after):
        return "it is empty"
    cause = error.msg
    if after.startswith(("//", "/*", "#")):
        cause = "JSON has no comments"
    elif before.endswith(",") and after.startswith(("]", "}")):
        cause = "a comma before the closing bracket"
    found = shown(after[:20].splitlines()[0]) if after else "the end of the file"
    return f"not valid JSON at line {error.lineno} column {error.colno}, {found}: {cause}"


def _records(document: object) -> list[object]:
    if isinstance(document, dict):
        if document.get("version", FORMAT_VERSION) not in (FORMAT_VERSION, str(FORMAT_VERSION)):
            raise ArgumentError(f"version is {shown(document['version'])}; this tconv reads {FORMAT_VERSION}")
        if "layers" not in document and not document.keys().isdisjoint(_known_fields()):
            return [{field: value for field, value in document.items() if field != "version"}]
        for field in document:
            fields.require_field(field, ("version", "layers"))
        document = document.get("layers")
        # PowerShell writes a list of one as its element.
        document = [document] if isinstance(document, dict) else document
    if not isinstance(document, list) or not document:
        raise ArgumentError("layers must be a list of one layer or more")
    if len(document) > MOST_LAYERS:
        raise ArgumentError(f"it has {len(document)} layers, more than the limit of {MOST_LAYERS}")
    return document


def _whole(text: str) -> int:
    if len(text) > _MOST_DIGITS:
        raise ArgumentError(f"a number of {len(text)} digits is larger than any size")
    return int(text)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for field, value in pairs:
        if field in fields:
            raise ArgumentError(f"the field {shown(field)} is given twice in one object")
        fields[field] = value
    return fields
