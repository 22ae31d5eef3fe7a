"""`record`: the layers of a real step, as a workload for `tconv tune`."""

import collections
import contextlib
import functools
import itertools
import os
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from tconv import ops
from tconv.errors import ArgumentError
from tconv.files import write_whole
from tconv.models.interception import observing
from tconv.models.packing import named, packed
from tconv.models.paths import Paths
from tconv.runtime.layer import Layer
from tconv.runtime.observers import ObservedCall


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes the convolutions that the process runs in a block to a workload file, each distinct one once.

    It sees tconv's own calls, and torch's depthwise, grouped and transposed ones. If the block raises, the
    layers so far are written all the same, but never over an earlier file.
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
        self._lock = threading.RLock()
        self._passes: dict[Layer, set[str]] = collections.defaultdict(set)
        self._differentiated: dict[Layer, dict[Layer, None]] = collections.defaultdict(dict)
        """Each layer as its backward passes met it, with the layouts of their gradients."""
        self._paths, self._modules = Paths(), collections.defaultdict[Layer, dict[str, None]](dict)

    def observe(self, call: ObservedCall) -> None:
        with self._lock:
            path = self._paths.of_call(call) if call.layers else ""
        # Each plain layer comes before the one that is fused from it.
        for layer in sorted(
            (*call.layers, *call.moved), key=lambda layer: (layer in call.moved, bool(layer.remark))
        ):
            self._add(layer, path)
        if call.result is not None and call.result.requires_grad:
            for layer in call.layers:
                call.result.register_hook(functools.partial(self._on_gradient, layer))

    def close(self) -> list[Layer]:
        """The layers in the order of their first calls, each with a name of its own."""
        with self._lock:
            seen = [
                variant.replace(
                    passes=tuple(name for name in ops.pass_names() if name in passes),
                    modules=tuple(self._modules[layer]),
                )
                for layer, passes in self._passes.items()
                for variant in self._differentiated.get(layer, [layer])
            ]
        return list(named(seen))

    def _add(self, layer: Layer, path: str = "") -> None:
        with self._lock:
            self._passes[plain := layer.replace(passes=())].update(layer.passes)
            if path:
                self._modules[plain][path] = None

    def _on_gradient(self, layer: Layer, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        known = [layer]
        if torch.is_grad_enabled() and (again := layer.second_order()):
            known.append(again)
            self._add(again)
        with self._lock:
            for seen in known:
                plain = seen.replace(passes=())
                self._differentiated[plain][plain.with_gradient(gradient)] = None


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
