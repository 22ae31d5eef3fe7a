"""`record`: the layers of a real step, as a workload for `tconv tune`."""

import collections
import contextlib
import itertools
import os
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from tconv import ops
from tconv.errors import ArgumentError
from tconv.files import write_whole
from tconv.models.interception import observing
from tconv.models.packing import named, packed
from tconv.models.paths import Paths
from tconv.runtime.layer import Layer
from tconv.runtime.observers import ObservedCall, ObservedPass


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes the convolutions that the process runs in a block to a workload file, each distinct one once.

    It sees tconv's own calls, and torch's depthwise, grouped and transposed ones, also in compiled graphs.
    If no backward pass runs in the block, the gradients that autograd would ask for are written too. If the
    block raises, the layers so far are written all the same, but never over an earlier file.

    Module paths start at the outermost module that is called, and those of a second one with "(model 2)".
    Blocks may nest. A path that cannot be written raises before the block runs.
    """
    target, recorder = _writable(path), Recorder()
    try:
        with observing(recorder.observe):
            yield
    except BaseException:
        if seen := recorder.close():
            _save_partial(target, seen)
        raise
    if seen := recorder.close():
        for remark in _save(target, seen):
            warnings.warn(f"tconv.record {remark}", stacklevel=3)
    else:
        warnings.warn(
            f"tconv.record wrote nothing to {target}: no depthwise, grouped, transposed or causal "
            "convolution ran on real tensors outside torch.func",
            stacklevel=3,
        )


class Recorder:
    def __init__(self) -> None:
        self._lock, self._paths = threading.RLock(), Paths()
        self._ran, self._expected = _Layers(), _Layers()
        """The second has the gradients too that the forward calls may ask for."""
        self._has_seen_gradients = False

    def observe(self, call: ObservedCall) -> None:
        if not (call.layers and call.has_data):
            return
        with self._lock:
            place = self._paths.place(call)
            self._has_seen_gradients |= call.is_backward
            for layer in call.related:
                self._ran.add(layer, place.path)
            for observed in call.passes:
                self._ran.add(_joined(observed, (*place.call.layers, *place.call.related)), place.path)
            for layer in () if call.is_backward else call.layers:
                self._expected.add(layer, place.path)

    def close(self) -> list[Layer]:
        """The layers in the order of their first calls, each with a name of its own."""
        with self._lock:
            for layer in () if self._has_seen_gradients else self._expected.all():
                self._ran.add(layer, *layer.modules)
            return list(named(self._ran.all()))


class _Layers:
    """Each distinct layer once, with all its passes and modules."""

    def __init__(self) -> None:
        self._found: dict[Layer, tuple[set[str], dict[str, None]]] = {}

    def add(self, layer: Layer, *paths: str) -> None:
        passes, modules = self._found.setdefault(layer.replace(passes=(), modules=()), (set(), {}))
        passes.update(layer.passes)
        modules.update(dict.fromkeys(filter(None, paths)))

    def all(self) -> list[Layer]:
        """Where a layer's gradient lies otherwise than its output, its forward pass joins that record."""
        by_size = collections.defaultdict(list)
        for layer in self._found:
            by_size[layer.input_shape, layer.filter].append(layer)
        layers = []
        for layer, (passes, modules) in self._found.items():
            alike = by_size[layer.input_shape, layer.filter] if passes == {"forward"} else []
            others = [other for other in alike if other != layer and other.with_gradient_of(layer) == layer]
            for other in others:
                self.add(other.replace(passes=("forward",)), *modules)
            layers += others or [layer]
        return [self._whole(layer) for layer in dict.fromkeys(layers)]

    def _whole(self, layer: Layer) -> Layer:
        passes, modules = self._found[layer]
        ordered = tuple(name for name in ops.pass_names() if name in passes)
        return layer.replace(passes=ordered, modules=tuple(modules))


def _joined(observed: ObservedPass, layers: Sequence[Layer]) -> Layer:
    """The first of a call's layers that looks up this pass's problem, or else a layer for the pass alone.

    It has the passes too that may serve in this one's place, or it in theirs.
    """
    name, op, found = observed.name, ops.op_of(observed.problem), observed.layer
    for layer in layers:
        if name in layer.passes:
            problem = (layer := layer.with_gradient_of(observed.layer)).problem(name)
            if (op.key(problem), problem.tensors) == (op.key(observed.problem), observed.problem.tensors):
                found = layer
                break
    rivals = [
        other
        for other in found.passes
        if other in found.replaced_by(name) or name in found.replaced_by(other)
    ]
    return found.replace(passes=(name, *rivals))


def _writable(path: str | os.PathLike[str]) -> Path:
    """Checks the path before the step is spent on it. The block may change the working folder."""
    if not isinstance(path, (str, os.PathLike)):
        raise ArgumentError(f"record needs the path of a file to write, not a {type(path).__name__}")
    target = Path(path).expanduser().resolve()
    try:
        if target.exists() and not target.is_file():
            raise ArgumentError(f"cannot record to {target}: it is a folder or a device, not a file")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise ArgumentError(f"cannot record to {target}: {error.strerror}") from None
    return target


def _save(target: Path, seen: list[Layer]) -> list[str]:
    """Writes the layers, and returns what the user should know of the outcome."""
    texts, remarks = packed(seen)
    if not texts:
        return [*remarks, f"wrote nothing to {target}"]
    for text in texts[1:]:
        write_whole(more := _free_beside(target, "more"), text)
        remarks.append(f"saw more layers than {target} may hold: give `tconv tune` {more} too")
    write_whole(target, texts[0])  # Last, so that a failure leaves an earlier file there.
    return remarks


def _save_partial(target: Path, seen: list[Layer]) -> None:
    """Nothing here may hide the block's own exception."""
    try:
        free = _free_beside(target, "partial") if target.exists() else target
        outcome = "; it ".join([f"the layers so far are in {free}", *_save(free, seen)])
    except OSError as error:
        outcome = f"the layers so far could not be written: {error}"
    with contextlib.suppress(UserWarning):  # Where warnings are errors.
        warnings.warn(f"tconv.record's block raised; {outcome}", stacklevel=4)


def _free_beside(target: Path, word: str) -> Path:
    others = (target.with_stem(f"{target.stem}.{word}{number or ''}") for number in itertools.count())
    return next(path for path in others if not path.exists())
