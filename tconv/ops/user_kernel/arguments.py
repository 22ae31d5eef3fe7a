"""A launch's arguments, held so that trials can run on copies that lie and alias as the caller's do."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tconv import torch_api
from tconv.errors import UnsupportedError
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.launch.sizes import Shape

Copies = Mapping[int, Tensor]
"""Of some of a call's memories, by their numbers."""

# torch aligns its allocations so.
_ALLOCATION_BYTES = 512

_Kind = TypeVar("_Kind")


class Placement(NamedTuple):
    """Where a tensor lies in one of the memories."""

    memory: int
    dtype: torch.dtype
    offset: int
    shape: Shape
    strides: Shape
    requires_grad: bool


class Arguments:
    """Whole memories are copied, not just the views: a kernel gets pointers, and may reach past a view."""

    def __init__(self, named: Mapping[str, object]) -> None:
        self.memories: list[Tensor] = []
        """The caller's own, as bytes."""
        self._numbers: dict[tuple[torch.device, int], int] = {}
        self._own: dict[Placement, Tensor] = {}
        self._named = {name: _mapped(value, self._placement) for name, value in named.items()}
        self._misalignments = [memory.data_ptr() % VECTOR_BYTES for memory in self.memories]
        self.places: dict[str, Placement] = _found_in(self._named, Placement)
        """Of each tensor, by the names that `tensors_in` gives."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_own": {}}

    def tensors(self) -> dict[str, Tensor]:
        """The caller's own, by name."""
        return tensors_in(self.within({}))

    def _memories_of(self, names: Iterable[str]) -> set[int]:
        return {self.places[name].memory for name in names if name in self.places}

    def sharing(self, names: Iterable[str]) -> frozenset[str]:
        """These tensors, and those that lie in the same memories."""
        memories = self._memories_of(names)
        return frozenset(name for name, place in self.places.items() if place.memory in memories)

    def copies(
        self, names: Iterable[str], allocate: Callable[..., Tensor] = Tensor.new_empty_strided
    ) -> Copies:
        """Of the memories that hold these tensors."""
        copies = {}
        for number in sorted(self._memories_of(names)):
            memory, extra = self.memories[number], self._misalignments[number]
            room = allocate(memory, (len(memory) + extra,), (1,))
            copies[number] = (room.pin_memory() if memory.is_pinned() else room)[extra:].copy_(memory)
        return copies

    def bytes_of(self, name: str, copies: Copies) -> Tensor:
        """From a tensor's first element to its last, in the copies or else in the caller's memory."""
        memory, dtype, offset, shape, strides, _ = self.places[name]
        end = offset + (Layout(strides).span(shape) if math.prod(shape) else 0)
        return copies.get(memory, self.memories[memory])[offset * dtype.itemsize : end * dtype.itemsize]

    def leads_elsewhere(self, name: str, offset: str) -> bool:
        """Whether an argument holds the distance from a tensor to one in another allocation, in elements."""
        given = self.within({})
        if (distances := (given | tensors_in(given)).get(offset)) is None:
            return False
        memory, dtype, start, *_ = self.places[name]
        places = (torch.as_tensor(distances).long() + start) * dtype.itemsize
        is_outside = (places < 0) | (places >= max(len(self.memories[memory]), 1))
        return bool((is_outside & (places % _ALLOCATION_BYTES == 0)).any())

    def differ_only_in_views(self, copies: Copies) -> bool:
        """Whether the bytes of these copies that no tensor holds are still the caller's."""
        for number, copied in copies.items():
            changed = copied != self.memories[number]
            for place in (place for place in self.places.values() if place.memory == number):
                size = place.dtype.itemsize
                strides = [stride * size for stride in place.strides]
                changed.as_strided((*place.shape, size), (*strides, 1), place.offset * size).fill_(False)
            if changed.any():
                return False
        return True

    def within(self, copies: Copies) -> dict[str, Any]:
        """The arguments by name. A tensor whose memory is not among the copies is the caller's own."""

        def view(place: Placement) -> Tensor:
            if place.memory not in copies and place in self._own:
                return self._own[place]
            memory = copies.get(place.memory, self.memories[place.memory])
            offset = int(memory.storage_offset()) // place.dtype.itemsize + place.offset
            empty = memory.new_empty(0, dtype=place.dtype)
            tensor = empty.set_(memory.untyped_storage(), offset, place.shape, place.strides)
            if place in self._own:  # A hook or a heuristic may read what the caller has noted on it.
                vars(tensor).update(vars(self._own[place]))
            return tensor.requires_grad_(place.requires_grad)

        return {name: _mapped(value, view) for name, value in self._named.items()}

    def _placement(self, tensor: Tensor) -> Placement | Tensor:
        if tensor.is_meta:
            return tensor
        if torch_api.is_symbolic(tensor):
            raise UnsupportedError(
                "tconv.autotune needs real tensors; to trace or export its kernel, launch it through "
                "torch.library.wrap_triton, or inside a torch.library.custom_op"
            )
        storage = tensor.untyped_storage()
        # Empty tensors have no address, and a hook may give each a memory of its own.
        number = self._numbers.setdefault(
            (tensor.device, storage.data_ptr() or -id(tensor)), len(self.memories)
        )
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        if number == len(self.memories):
            self.memories.append(memory)
        elif len(memory) > len(self.memories[number]):
            self.memories[number] = memory
        offset, shape = int(tensor.storage_offset()), tuple(tensor.shape)
        place = Placement(number, tensor.dtype, offset, shape, tensor.stride(), tensor.requires_grad)
        self._own[place] = tensor
        return place


def tensors_in(named: Mapping[str, object]) -> dict[str, Tensor]:
    """Every tensor. Those in a tuple have names such as "pair[0]"."""
    return _found_in(named, Tensor)


def _found_in(named: Mapping[str, object], kind: type[_Kind]) -> dict[str, _Kind]:
    found = {}
    for name, value in named.items():
        if isinstance(held := value if isinstance(value, kind) else getattr(value, "base", None), kind):
            found[name] = held
        elif isinstance(value, (tuple, list)):
            found |= _found_in({f"{name}[{at}]": item for at, item in enumerate(value)}, kind)
    return found


def _mapped(value: Any, change: Callable[[Any], object]) -> object:
    """With each tensor or placement changed. Descriptors and `triton.reinterpret` hold one as `base`."""
    if isinstance(value, (Tensor, Placement)):
        return change(value)
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        return getattr(value, "_make", type(value))([_mapped(item, change) for item in value])
    if isinstance(getattr(value, "base", None), (Tensor, Placement)):
        value = copy.copy(value)
        value.base = change(value.base)
        # `triton.reinterpret` also keeps `data`, another view of the same.
        if isinstance(getattr(value, "data", None), (Tensor, Placement)):
            value.data = value.base
    return value
