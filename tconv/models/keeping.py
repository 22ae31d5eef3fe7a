"""Keeps a model as it was, through steps that are not the user's."""

import collections
import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from tconv import dynamo_api, torch_api
from tconv.errors import ArgumentError
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.runtime.eligibility import PLAIN_TYPES

_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque)
_SHARDED = ("FSDPModule", "FullyShardedDataParallel")


@contextlib.contextmanager
def untouched(model: torch.nn.Module) -> Iterator[None]:
    """The block gets stand-ins for the parameters, with no hooks or gradients, and copies of other tensors.

    Writing back to the real buffers would spoil a pending backward pass. The parameters' values wait in the
    host's memory, since the GPU may have no room for them twice.
    """
    if any(kind.__name__ in _SHARDED for module in model.modules() for kind in type(module).__mro__):
        raise ArgumentError(
            "FSDP has sharded this model, and a step that is not your own would disturb it; put "
            "`with tconv.warm_up():` or `with tconv.explain() as report:` around your own step"
        )
    tensors = (*model.parameters(), *model.buffers())
    gpus = {tensor.device for tensor in tensors if _has_data(tensor) and tensor.is_cuda}
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        undo.enter_context(dynamo_api.forgetting_sizes())
        keeper = _Keeper(undo)
        for module in list(model.modules()):
            if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
                # It cannot be made lazy again, but a norm can forget the batch.
                undo.callback(_forget_the_batch, module)
                continue
            # TorchScript keeps the last two outside the first.
            for members in (vars(module), torch_api.parameters_of(module), torch_api.buffers_of(module)):
                keeper.keep(members)
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                vars(module)["forward"] = module.module  # Its own would wait for the other ranks.
        yield


class _Keeper:
    """Replaces the tensors in a module's attributes and containers, and puts all their members back."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        self._met: dict[int, tuple[object, Any]] = {}
        """Each container and tensor, so that what modules share stays shared, with what takes its place."""

    def keep(self, members: Any) -> None:
        if id(members) in self._met:
            return
        self._met[id(members)] = members, members
        is_mapping = hasattr(members, "items")
        before = dict(members.items() if is_mapping else enumerate(members))
        self._undo.callback(_put_back if is_mapping else _refill, members, before)
        for place, value in before.items():
            if type(value) in _CONTAINERS:
                self.keep(value)
            elif isinstance(value, Tensor) and not isinstance(members, set):
                if id(value) not in self._met:
                    self._met[id(value)] = value, self._in_place_of(value)
                members[place] = self._met[id(value)][1]

    def _in_place_of(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            return tensor if is_lazy(tensor) else tensor.clone()
        if not _has_data(tensor):
            return tensor
        self._undo.callback(_restore, tensor, tensor.detach().to("cpu", copy=True))
        with torch.inference_mode(tensor.is_inference()):
            other = torch.nn.Parameter(tensor.data, tensor.requires_grad)
        vars(other).update(vars(tensor))
        return other


def _put_back(members: Any, before: dict[object, object]) -> None:
    for name in set(members.keys()) - set(before):
        del members[name]
    for name, value in before.items():
        members[name] = value


def _refill(members: Any, before: dict[int, object]) -> None:
    members.clear()
    (members.update if isinstance(members, set) else members.extend)(before.values())


def _forget_the_batch(module: Any) -> None:
    if hasattr(module, "reset_running_stats") and not any(map(is_lazy, module.buffers())):
        module.reset_running_stats()


def copied(tensor: Tensor) -> Tensor:
    """With no past in autograd, and with the strides and the alignment that decide which kernel takes it."""
    copy = _copied(tensor)
    if type(copy) is not type(tensor) and type(tensor) not in PLAIN_TYPES:
        return tensor  # The model must get the subclass, and this one's operators do not give one.
    vars(copy).update({name: value for name, value in vars(tensor).items() if name not in vars(copy)})
    return copy


def _copied(tensor: Tensor) -> Tensor:
    is_plain = _has_data(tensor) and not (tensor.is_nested or tensor.is_quantized)
    if not (is_plain and tensor.numel()):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    lead = min(tensor.data_ptr() % VECTOR_BYTES // tensor.itemsize, tensor.storage_offset())
    span = lead + Layout.of(tensor).span(tensor.shape)
    cells = tensor.detach().as_strided((span,), (1,), tensor.storage_offset() - lead).clone()
    # A leaf cannot be changed in place, so only a leaf's copy is one.
    if tensor.grad_fn:
        return cells.requires_grad_().clone().as_strided(tensor.shape, tensor.stride(), lead)
    return cells.as_strided(tensor.shape, tensor.stride(), lead).detach().requires_grad_(tensor.requires_grad)


def _restore(parameter: Tensor, values: Tensor) -> None:
    """Some layers clip or renormalize their weights as they run."""
    if not torch.equal(parameter.detach().cpu(), values):
        with torch.inference_mode(parameter.is_inference()):
            parameter.data.copy_(values)


def _has_data(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_meta
