"""A launch's arguments, held so that trials can run on copies that lie and alias as the caller's do."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv import torch_api
from tconv.errors import UnsupportedError
from tconv.launch.layout import VECTOR_BYTES
from tconv.launch.sizes import Shape


class Placement(NamedTuple):
    """Where a tensor lies in one of the memories."""

    memory: int
    dtype: torch.dtype
    offset: int
    shape: Shape
    strides: Shape


class Arguments:
    """Whole memories are copied, not just the views: a kernel gets pointers, and may reach past a view."""

    def __init__(self, named: Mapping[str, object]) -> None:
        self.memories: list[Tensor] = []
        """The caller's own, as bytes. Nothing here writes to them."""
        self._numbers: dict[tuple[torch.device, int], int] = {}
        self._places: list[Placement] = []
        self._named = {name: _mapped(value, self._placement) for name, value in named.items()}
        self._misalignments = [memory.data_ptr() % VECTOR_BYTES for memory in self.memories]

    def copies(self, allocate: Callable[..., Tensor] = Tensor.new_empty_strided) -> list[Tensor]:
        copies = []
        for memory, extra in zip(self.memories, self._misalignments, strict=True):
            room = allocate(memory, (len(memory) + extra,), (1,))
            copies.append((room.pin_memory() if memory.is_pinned() else room)[extra:].copy_(memory))
        return copies

    def differ_only_in_views(self, copies: Sequence[Tensor]) -> bool:
        """Whether the bytes of these copies that no tensor holds are still the caller's."""
        for number, (own, memory) in enumerate(zip(copies, self.memories, strict=True)):
            if not torch.equal(own, memory):
                changed = own != memory
                for place in (place for place in self._places if place.memory == number):
                    size = place.dtype.itemsize
                    strides = [stride * size for stride in place.strides]
                    changed.as_strided((*place.shape, size), (*strides, 1), place.offset * size).fill_(False)
                if changed.any():
                    return False
        return True

    def restore(self, copies: Sequence[Tensor]) -> None:
        for own, memory in zip(copies, self.memories, strict=True):
            own.copy_(memory)

    def within(self, memories: Sequence[Tensor]) -> dict[str, Any]:
        """The arguments by name, with each tensor in these memories."""

        def view(place: Placement) -> Tensor:
            memory = memories[place.memory]
            offset = int(memory.storage_offset()) // place.dtype.itemsize + place.offset
            empty = memory.new_empty(0, dtype=place.dtype)
            return empty.set_(memory.untyped_storage(), offset, place.shape, place.strides)

        return {name: _mapped(value, view) for name, value in self._named.items()}

    def _placement(self, tensor: Tensor) -> Placement:
        if torch_api.is_symbolic(tensor):
            raise UnsupportedError(
                "tconv.autotune needs real tensors; to trace or export its kernel, launch it inside a "
                "torch.library.custom_op"
            )
        storage = tensor.untyped_storage()
        number = self._numbers.setdefault((tensor.device, storage.data_ptr()), len(self.memories))
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        if number == len(self.memories):
            self.memories.append(memory)
        elif len(memory) > len(self.memories[number]):
            self.memories[number] = memory
        offset = int(tensor.storage_offset())
        self._places.append(Placement(number, tensor.dtype, offset, tuple(tensor.shape), tensor.stride()))
        return self._places[-1]


def tensors_in(named: Mapping[str, object]) -> dict[str, Tensor]:
    """Every tensor. Those in a tuple have names such as "pair[0]"."""
    return {name: tensor for outer, value in named.items() for name, tensor in _tensors_in(outer, value)}


def _tensors_in(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, (tuple, list)):
        for at, item in enumerate(value):
            yield from _tensors_in(f"{name}[{at}]", item)
    elif isinstance(tensor := value if isinstance(value, Tensor) else getattr(value, "base", None), Tensor):
        yield name, tensor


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
