"""Tells the model tools of CUDA graphs, whose replays run no Python, and whose captures are final."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

_lock = threading.Lock()
_callbacks: dict[str, list[Callable[[], object]]] = {"capture_begin": [], "replay": []}
_originals: dict[str, Callable[..., Any]] = {}


@contextlib.contextmanager
def before(method: Literal["capture_begin", "replay"], callback: Callable[[], object]) -> Iterator[None]:
    """In a block, every thread calls back before it runs that method of a `torch.cuda.CUDAGraph`."""
    callbacks = _callbacks[method]
    with _lock:
        if not callbacks:
            _originals[method] = getattr(torch.cuda.CUDAGraph, method)
            setattr(torch.cuda.CUDAGraph, method, _after(callbacks, _originals[method]))
        callbacks.append(callback)
    try:
        yield
    finally:
        with _lock:
            callbacks.remove(callback)
            if not callbacks:
                setattr(torch.cuda.CUDAGraph, method, _originals.pop(method))


def _after(callbacks: list[Callable[[], object]], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*arguments: object, **keywords: object) -> Any:
        for callback in tuple(callbacks):
            callback()
        return original(*arguments, **keywords)

    return method
