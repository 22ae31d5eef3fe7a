"""A workload's layers over ranges of sizes: which sizes each takes, and at which of them it is tuned."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

from tconv import ops
from tconv.cache.key import Key
from tconv.errors import ArgumentError
from tconv.hardware.device import DEFAULT_TARGET, target
from tconv.launch.sizes import Shape
from tconv.runtime.layer import Layer
from tconv.workloads import sampling, scaling
from tconv.workloads.ranges import LENGTH, Box, SizeRange, filled, written
from tconv.workloads.sampling import Cell, LayerAt
from tconv.workloads.workload import Source

MOST_CELLS = 50_000
"""For one layer. Only a 3D layer, or one with a very large stride, comes near it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Varying:
    layer: Layer
    """As it was recorded."""
    cells: Sequence[tuple[LayerAt, Cell]] = ()
    """Empty if no range applies to it."""

    def passes_to_tune(self) -> list[tuple[Layer, str]]:
        """One for each cache key, at the largest of the sizes whose alignment is the commonest in it."""
        if not self.cells:
            return [(self.layer, name) for name in self.layer.passes]
        forms: dict[tuple[str, Key], dict[Hashable, Layer]] = {}
        for layer_at, cell in sorted(self.cells, key=lambda row: _weight(row[1]), reverse=True):
            if layer := layer_at(sampling.largest(cell)):
                for name in layer.passes:
                    key = ops.task_of(layer.problem(name)).key
                    forms.setdefault((name, key), {}).setdefault(_form(layer, name), layer)
        passes = [(_strictest(list(layers.values()), name), name) for (name, _), layers in forms.items()]
        return sorted(passes, key=lambda row: (tuple(row[0].input_shape), self.layer.passes.index(row[1])))


def over(
    sources: Sequence[Source], ranges: Sequence[SizeRange], recorded_at: Shape | None
) -> tuple[list[Varying], list[str]]:
    """The chosen layers, and what the user should know of the way in which the ranges were read."""
    chosen = [source for source in sources if source.is_chosen]
    for size_range in ranges:
        if not any(size_range.applies_to(len(source.strides)) for source in chosen):
            raise ArgumentError(f"{size_range} applies to no layer: {_why_none(size_range, chosen)}")
    boxes: dict[int, list[Box]] = {}
    notes: list[str] = []
    for model in _models(sources):
        applying = [size_range for size_range in ranges if size_range.applies_to(len(model[0].strides))]
        if applying and any(source.is_chosen for source in model):
            recorded = _recorded_input(model, applying, recorded_at, notes)
            for size_range in applying:
                sizes = [source.size for source in model]
                scaled = scaling.scaled(size_range.around(recorded), recorded, sizes)
                for source, box in zip(model, scaled, strict=True):
                    boxes.setdefault(id(source), []).append(box)
    return [_varying(source, boxes.get(id(source), [])) for source in chosen], list(dict.fromkeys(notes))


def _models(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """The layers of one file and one rank, which are taken to follow from one input."""
    models: dict[object, list[Source]] = {}
    for source in sources:
        models.setdefault((source.path, len(source.strides)), []).append(source)
    return iter(models.values())


def _recorded_input(
    model: Sequence[Source], ranges: Sequence[SizeRange], recorded_at: Shape | None, notes: list[str]
) -> Shape:
    """A workload does not have it, and a dense stem may have shrunk it before the first layer that it has."""
    path, first = model[0].path, model[0].size
    if recorded_at:
        if len(recorded_at) > len(first):
            raise ArgumentError(
                f"--recorded-at {written(recorded_at)} has more axes than the layers of {path}"
            )
        return filled(recorded_at, first)
    if all(source.size == first for source in model):
        return first
    if not any(size_range.around(first).holds(first) for size_range in ranges):
        raise ArgumentError(
            f"the layers of {path} have several sizes, and the first one's, {written(first)}, lies outside "
            f"{' and '.join(map(str, ranges))}; add --recorded-at with the size that the model's input had "
            "when it was recorded"
        )
    notes.append(
        f"taking {path} to have been recorded at {written(first)}, its first layer's size; if the model's "
        "input had another, give that with --recorded-at"
    )
    return first


def _varying(source: Source, boxes: Sequence[Box]) -> Varying:
    cells: list[tuple[LayerAt, Cell]] = []
    for layer_at, box in itertools.product(source.resizers(), dict.fromkeys(boxes)):
        axes = sampling.classes(layer_at, box, source.strides)
        if len(cells) + math.prod(map(len, axes)) > MOST_CELLS:
            raise ArgumentError(
                f"{source.layer.label}: from {written(box.least)} to {written(box.most)} its sizes are of "
                f"more kinds than the limit of {MOST_CELLS}; narrow the range"
            )
        cells += [(layer_at, cell) for cell in itertools.product(*axes)]
    if boxes and not cells:
        raise ArgumentError(
            f"{source.layer.label}: no input from {written(boxes[0].least)} to {written(boxes[0].most)} fits "
            "its filter and its padding"
        )
    return Varying(source.layer, cells)


def _why_none(size_range: SizeRange, sources: Sequence[Source]) -> str:
    ranks = {len(source.strides) for source in sources} - {0}
    if not ranks:
        return "none has a size that varies"
    kinds = " and ".join(f"{rank}D" for rank in sorted(ranks))
    if size_range.option == LENGTH:
        return f"they are {kinds}, so use --size"
    return "they are 1D, so use --length" if ranks == {1} else f"it has three axes, and they are {kinds}"


def _weight(cell: Cell) -> tuple[object, ...]:
    return sampling.count(cell), sampling.largest(cell)


def _form(layer: Layer, pass_name: str) -> Hashable:
    """What the legal configs depend on, beside the key: the families, and the axes of one cell."""
    problem = layer.problem(pass_name)
    families = tuple(family.name for family in ops.task_of(problem).families)
    return families, tuple(size == 1 for spec in problem.tensors for size in spec.shape)


def _strictest(layers: Sequence[Layer], pass_name: str) -> Layer:
    """The one with the fewest configs, so that its winner is legal for the others too."""
    if len(layers) == 1:
        return layers[0]
    info = target(DEFAULT_TARGET)
    return min(layers, key=lambda layer: len(ops.task_of(layer.problem(pass_name)).candidates(info)))
