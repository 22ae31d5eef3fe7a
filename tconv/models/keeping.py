"""Keeps a model as it was, through steps that are not the user's."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from tconv import dynamo_api, torch_api
from tconv.errors import ArgumentError
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.runtime.eligibility import PLAIN_TYPES

_SHARDED = ("FSDPModule", "FullyShardedDataParallel")


@contextlib.contextmanager
def untouched(model: torch.nn.Module) -> Iterator[None]:
    """The block gets stand-ins for the parameters, with no hooks or gradients, and copies of the buffers.

    Writing back to the real buffers would spoil a pending backward pass. The parameters' values wait in the
    host's memory, since the GPU may have no room for them twice.
    """
    if any(kind.__name__ in _SHARDED for module in model.modules() for kind in type(module).__mro__):
        raise ArgumentError(
            "FSDP has sharded this model, and a step that is not your own would disturb it; put "
            "`with tconv.warm_up():` or `with tconv.explain() as report:` around your own step"
        )
    # A lazy module cannot be put back. Attributes go with the buffers, since one may hold a buffer's length.
    modules = [module for module in model.modules() if not isinstance(module, LazyModuleMixin)]
    gpus = {
        tensor.device
        for tensor in (*model.parameters(), *model.buffers())
        if _has_data(tensor) and tensor.is_cuda
    }
    made: dict[int, Tensor] = {}
    with contextlib.ExitStack() as undo:

        def stand_in(parameter: Tensor) -> Tensor:
            if not _has_data(parameter):
                return parameter
            undo.callback(_restore, parameter, parameter.detach().to("cpu", copy=True))
            with torch.inference_mode(parameter.is_inference()):
                other = torch.nn.Parameter(parameter.data, parameter.requires_grad)
            vars(other).update(vars(parameter))
            return other

        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        undo.enter_context(dynamo_api.forgetting_sizes())
        for module in modules:
            undo.enter_context(_swapped(vars(module), None, made))
            undo.enter_context(_swapped(torch_api.parameters_of(module), stand_in, made))
            undo.enter_context(_swapped(torch_api.buffers_of(module), torch.clone, made))
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                vars(module)["forward"] = module.module  # Its own would wait for the other ranks.
        yield


def copied(tensor: Tensor) -> Tensor:
    """With no past in autograd, and with the strides and the alignment that decide which kernel takes it."""
    is_plain = (
        _has_data(tensor) and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    )
    if not (is_plain and tensor.numel()):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    lead = min(tensor.data_ptr() % VECTOR_BYTES // tensor.itemsize, tensor.storage_offset())
    span = lead + Layout.of(tensor).span(tensor.shape)
    cells = tensor.detach().as_strided((span,), (1,), tensor.storage_offset() - lead).clone()
    # A leaf cannot be changed in place, so only a leaf's copy is one.
    if tensor.grad_fn:
        return cells.requires_grad_().clone().as_strided(tensor.shape, tensor.stride(), lead)
    return cells.as_strided(tensor.shape, tensor.stride(), lead).detach().requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def _swapped(
    members: dict[str, Any], replace: Callable[[Tensor], Tensor] | None, made: dict[int, Tensor]
) -> Iterator[None]:
    """Puts a module's dictionary back afterwards. A tensor that modules share gets one replacement."""
    before = dict(members.items())
    try:
        for name, tensor in before.items():
            if replace and tensor is not None:
                if id(tensor) not in made:
                    made[id(tensor)] = replace(tensor)
                members[name] = made[id(tensor)]
        yield
    finally:
        for name in set(members.keys()) - set(before):
            del members[name]
        for name, value in before.items():
            members[name] = value


def _restore(parameter: Tensor, values: Tensor) -> None:
    """Some layers clip or renormalize their weights as they run."""
    if not torch.equal(parameter.detach().cpu(), values):
        with torch.inference_mode(parameter.is_inference()):
            parameter.data.copy_(values)


def _has_data(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and not tensor.is_meta
