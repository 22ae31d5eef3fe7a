"""Runs a model, or one of its methods, on a batch, and leaves it as it was."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator, Mapping

import numpy
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from tconv import torch_api

Runnable = torch.nn.Module | Callable[..., object]
"""A model, or a bound method of one."""


def module_of(model: Runnable) -> torch.nn.Module:
    module = model if isinstance(model, torch.nn.Module) else getattr(model, "__self__", None)
    if not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}; a bound method of one serves too"
        )
    return module


def run(model: Runnable, batch: object) -> object:
    """A tuple or dict is spread over the model's arguments if it fits them."""
    # DDP's own forward pass would wait for the other ranks.
    runner = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    arguments, keywords = _spread(runner.forward if isinstance(runner, torch.nn.Module) else runner, batch)
    return runner(*arguments, **keywords)


@contextlib.contextmanager
def untouched(model: torch.nn.Module) -> Iterator[None]:
    """The block gets copies of the buffers: writing back to the real ones would spoil a pending backward."""
    # A lazy module cannot be put back. Attributes go with the buffers, since one may hold a buffer's length.
    modules = [module for module in model.modules() if not isinstance(module, LazyModuleMixin)]
    saved = [(module, dict(vars(module)), dict(torch_api.buffers_of(module).items())) for module in modules]
    gpus = {tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda}
    states = random.getstate(), numpy.random.get_state()
    copies: dict[int, torch.Tensor] = {}
    try:
        for module, _, buffers in saved:
            for name, buffer in buffers.items():
                if buffer is not None:
                    torch_api.buffers_of(module)[name] = copies.setdefault(id(buffer), buffer.clone())
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        for module, attributes, buffers in saved:
            vars(module).clear()
            vars(module).update(attributes)
            for name in set(torch_api.buffers_of(module).keys()) - set(buffers):
                del torch_api.buffers_of(module)[name]
            for name, buffer in buffers.items():
                torch_api.buffers_of(module)[name] = buffer
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def _spread(function: Callable[..., object], batch: object) -> tuple[tuple[object, ...], dict[str, object]]:
    if not isinstance(batch, (tuple, Mapping)):
        return (batch,), {}
    arguments, keywords = (batch, {}) if isinstance(batch, tuple) else ((), dict(batch))
    if _fits(function, arguments, keywords) or not _fits(function, (batch,), {}):
        return arguments, keywords
    return (batch,), {}


def _fits(
    function: Callable[..., object], arguments: tuple[object, ...], keywords: dict[str, object]
) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # TorchScript's methods have no signature.
        pass
    return True
