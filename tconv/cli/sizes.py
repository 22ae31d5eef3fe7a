"""The options of `tune` and `compile` for sizes that vary, and how their output tells sizes apart."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tconv.cli import layers, output
from tconv.errors import ArgumentError
from tconv.runtime.layer import Layer
from tconv.workloads import ranges, varying, workload

LengthOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MIN:MAX", help="Every length in this range, for 1D and causal layers. May be repeated."
    ),
]
SizeOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MIN:MAX",
        help="Every size in this range, for 2D and 3D layers: 160:320 or 120x160:480x640. May be repeated.",
    ),
]
RecordedAtOption = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The size or length of the model's input when it was recorded. Default: the first layer's.",
    ),
]


def ranges_in(lengths: Sequence[str] | None, sizes: Sequence[str] | None) -> list[ranges.SizeRange]:
    given = ((ranges.LENGTH, lengths), (ranges.SIZE, sizes))
    return list(dict.fromkeys(ranges.parse(option, text) for option, texts in given for text in texts or ()))


def layers_over(
    paths: Sequence[Path] | None,
    only: Sequence[str] | None,
    batches: Sequence[int] | None,
    lengths: Sequence[str] | None,
    sizes: Sequence[str] | None,
    recorded_at: str | None,
) -> list[varying.Varying]:
    wanted = ranges_in(lengths, sizes)
    recorded = None if recorded_at is None else ranges.parse_size("--recorded-at", recorded_at)
    if recorded and not wanted:
        raise ArgumentError(f"--recorded-at needs {ranges.SIZE} or {ranges.LENGTH}")
    sources = workload.sources_in(paths or [workload.BUILT_IN], only or (), batches or ())
    layers.require_triton()
    chosen, notes = varying.over(sources, wanted, recorded)
    for note in notes:
        output.say(note)
    return chosen


def fields_of(layer: Layer) -> dict[str, object]:
    """Those of a JSON row."""
    return {"batch": layer.input_shape[0], "size": list(layer.input_shape[2:])}


def labels_of(chosen: Sequence[Layer], has_ranges: bool) -> list[str]:
    """Each with its batch and its size, such as "stem n8 i63x127", where those vary."""
    batches, sizes = collections.defaultdict(set), collections.defaultdict(set)
    for layer in chosen:
        batches[layer.label].add(layer.input_shape[0])
        sizes[layer.label].add(tuple(layer.input_shape[2:]))
    return [
        layer.label
        + f" n{layer.input_shape[0]}" * (len(batches[layer.label]) > 1)
        + f" i{ranges.written(tuple(layer.input_shape[2:]))}" * (has_ranges or len(sizes[layer.label]) > 1)
        for layer in chosen
    ]
