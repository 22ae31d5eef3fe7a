"""Puts recorded layers into workload files, within every limit of the reader."""

import collections
import json
from collections.abc import Iterator

from tconv import ops
from tconv.errors import ArgumentError
from tconv.runtime.layer import Layer
from tconv.workloads import workload

_START, _BETWEEN, _END = f'{{"version": {workload.FORMAT_VERSION}, "layers": [\n', ",\n", "\n]}\n"


def packed(seen: list[Layer]) -> tuple[list[str], list[str]]:
    """The files' texts, and remarks on what they lack. They are as few as can be, and then as full."""
    readable, remarks = [], []
    for layer in seen:
        try:
            workload.parse_layer(json.loads(_line(layer.replace(modules=()))))
            readable.append(layer)
        except ArgumentError as error:
            remarks.append(f"left out {layer.shape_name}, which a workload cannot hold: {error}")
    fitting = []
    for form, lacks in _ever_thinner(readable):
        texts = _texts([_line(layer) for layer in named(form)])
        if all(len(text) <= workload.MOST_BYTES for text in texts):
            fitting.append((texts, remarks + lacks))
            if len(texts) <= 1:
                break
    return min(fitting, key=lambda outcome: len(outcome[0]))


def _ever_thinner(seen: list[Layer]) -> Iterator[tuple[list[Layer], list[str]]]:
    """Each form tunes the same passes."""
    yield seen, []
    yield (few := _one_for_each_bucket(seen)), []
    for count, lacking in ((1, "all but each layer's first module path"), (0, "the modules' paths")):
        if any(len(layer.modules) > count for layer in few):
            thin = [layer.replace(modules=layer.modules[:count]) for layer in few]
            yield thin, [f"left out {lacking}, to keep within a workload's limits"]


def _one_for_each_bucket(seen: list[Layer]) -> list[Layer]:
    """For lengths and batch sizes that vary. Those of one bucket are tuned as one anyway."""
    buckets = collections.defaultdict(list)
    for layer in seen:
        keys = (ops.op_of(problem).key(problem) for problem in map(layer.problem, layer.passes))
        buckets[(layer.passes, *keys)].append(layer)
    return [
        alike[-1].replace(modules=tuple(dict.fromkeys(path for layer in alike for path in layer.modules)))
        for alike in buckets.values()
    ]


def named(seen: list[Layer]) -> Iterator[Layer]:
    """Each with a name of its own."""
    counts: collections.Counter[str] = collections.Counter()
    for layer in seen:
        counts[name := layer.shape_name] += 1
        yield layer.replace(name=name if counts[name] == 1 else f"{name}_{counts[name]}")


def _line(layer: Layer) -> str:
    """In ASCII, so that a character is a byte."""
    return f"  {json.dumps(workload.to_json(layer))}"


def _texts(lines: list[str]) -> list[str]:
    """Fills one file after the other."""
    files: list[list[str]] = []
    room = 0
    for line in lines:
        if len(line + _BETWEEN) > room or len(files[-1]) == workload.MOST_LAYERS:
            files.append([])
            room = workload.MOST_BYTES - len(_START + _END)
        files[-1].append(line)
        room -= len(line + _BETWEEN)
    return [_START + _BETWEEN.join(lines) + _END for lines in files]
