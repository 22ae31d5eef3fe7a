"""Between a live call and its recording, which keeps only the elements that the call's tensors view."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from tconv import memos
from tconv.adoption import kernels, recording
from tconv.adoption.recording import Header, Value, View
from tconv.cache.store import digest
from tconv.errors import ArgumentError, UnsupportedError
from tconv.launch.layout import Layout
from tconv.launch.tensors import dtype_name
from tconv.ops.user_kernel import locators, source
from tconv.ops.user_kernel.arguments import Placement
from tconv.ops.user_kernel.kernel import Autotuned
from tconv.ops.user_kernel.sample import LaunchGrid, Sample
from tconv.ops.user_kernel.selection import Call, Selection
from tconv.ops.user_kernel.space import OPTIONS

# A kernel may reach past its views, so this much of the memory on either side is there again, as zeros.
_MARGIN_BYTES = 2**26
_ALIGNMENT = 512


def stored(
    selection: Selection, call: Call, sample: Sample, void_inputs: tuple[str, ...]
) -> tuple[Header, Iterator[memoryview]]:
    """Raises UnsupportedError for what no other process could rebuild. The bytes are read lazily."""
    arguments, own = sample.arguments, selection.autotuner.configs
    places = list(dict.fromkeys(arguments.places.values()))
    numbers = {
        id(tensor): places.index(arguments.places[name]) for name, tensor in arguments.tensors().items()
    }
    if any(memory.device.type != "cuda" for memory in arguments.memories):
        raise UnsupportedError("one of its tensors is not on the GPU")
    spans = [_span(number, len(memory), places) for number, memory in enumerate(arguments.memories)]

    def view_of(place: Placement) -> View:
        offset = max(place.offset - spans[place.memory].start // place.dtype.itemsize, 0)
        dtype = dtype_name(place.dtype)
        return View(place.memory, dtype, offset, list(place.shape), list(place.strides))

    def config_of(config: triton.Config, grid: LaunchGrid | str) -> recording.Config:
        hook = next((at for at, other in enumerate(own) if other.pre_hook is config.pre_hook), None)
        if config.pre_hook and hook is None:
            raise UnsupportedError("its pruner gives a config a pre_hook of its own")
        kwargs = {name: _encoded(value, {}) for name, value in config.kwargs.items()}
        options: Any = {name: _encoded(getattr(config, name), {}) for name in OPTIONS if name != "pre_hook"}
        sizes = grid if isinstance(grid, str) else [*map(int, grid)]  # type: ignore[arg-type]
        return recording.Config(kwargs, options, hook if config.pre_hook else None, sizes)

    header = Header(
        recording.FORMAT,
        recording.VERSION,
        _located(selection.kernel),
        call.key.brief,
        digest([call.key]),
        list(call.spec.bucket),
        {name: _encoded(value, numbers) for name, value in arguments.within({}).items()},
        call.positional,
        list(map(config_of, call.configs, sample.with_fixed_grids().grids)),
        list(map(len, spans)),
        list(map(view_of, places)),
        void_inputs,
    )
    contents = (
        _elements(arguments.memories[view.memory][spans[view.memory].start :], view)
        .contiguous()
        .cpu()
        .view(-1)
        .numpy()
        .data
        for view in header.views
    )
    return header, contents


def rebuilt(
    header: Header, contents: Iterable[bytearray], device: torch.device
) -> tuple[Selection, Call, list[LaunchGrid | str]]:
    """Imports the kernel's module. Also gives the grid of each config."""
    kernel = _resolved(header.kernel)
    memories = [torch.zeros(size, dtype=torch.uint8, device=device) for size in header.memories]
    tensors = []
    for view, content in zip(header.views, contents, strict=True):
        if content:
            elements = _elements(memories[view.memory], view)
            elements.copy_(torch.frombuffer(content, dtype=torch.uint8).view(elements.shape))
        empty = torch.empty(0, dtype=view.torch_dtype, device=device)
        tensors.append(
            empty.set_(memories[view.memory].untyped_storage(), view.offset, view.shape, view.strides)
        )
    configs = [
        triton.Config(
            {name: _decoded(value, []) for name, value in config.kwargs.items()},
            pre_hook=None if config.hook is None else kernel.configs[config.hook].pre_hook,
            **{name: _decoded(value, []) for name, value in config.options.items()},
        )
        for config in header.configs
    ]
    if isinstance(kernel, triton.runtime.Autotuner):
        selection = (
            kernel.selection if isinstance(kernel, Autotuned) else kernels.Adopted(kernel, header.bucket)
        )
    else:
        selection = kernels.Plain(kernel, configs[0].all_kwargs(), header.bucket)
    pairs = [(name, _decoded(value, tensors)) for name, value in header.arguments.items()]
    positional = [value for _, value in pairs[: header.positional]]
    call = selection.call((1,), positional, dict(pairs[header.positional :]), configs)
    if digest([call.key]) != header.key:
        raise ArgumentError(
            "the kernel, its hooks or Python have changed; delete this file, and record it again"
        )
    return (
        selection,
        call,
        [own.grid if isinstance(own.grid, str) else tuple(own.grid) for own in header.configs],
    )


def _span(memory: int, size: int, places: Iterable[Placement]) -> range:
    ends = [
        (place.offset + extent) * place.dtype.itemsize
        for place in places
        if place.memory == memory
        for extent in (0, Layout(place.strides).span(place.shape) if all(place.shape) else 0)
    ]
    start = max(min(*ends, size) - _MARGIN_BYTES, 0) // _ALIGNMENT * _ALIGNMENT
    return range(start, min(max(ends) + _MARGIN_BYTES, size))


def _elements(memory: Tensor, view: View) -> Tensor:
    """A view's own bytes, with one more axis for those of an element."""
    size = view.torch_dtype.itemsize
    start = int(memory.storage_offset()) + view.offset * size
    return memory.as_strided([*view.held_shape, size], [*(step * size for step in view.strides), 1], start)


def _located(kernel: source.Jitted) -> recording.Kernel:
    if (locator := locators.locate(kernel)) is None:
        raise UnsupportedError(f"{source.function_of(kernel).__name__} {locators.OUT_OF_REACH}")
    return recording.Kernel(str(locator[0]), str(locator[1]), len(locator) - 2)


def _resolved(kernel: recording.Kernel) -> Any:
    if kernel.module.rpartition(".")[2] in locators.SCRIPTS:
        raise ArgumentError(f"its module {kernel.module} is a program, which an import would run")
    try:
        found = locators.resolve((kernel.module, kernel.name, *["fn"] * kernel.depth))
    except ImportError as error:
        raise ArgumentError(f"{error}; run this in the program's folder, or set PYTHONPATH") from None
    except AttributeError:
        found = None
    if not isinstance(found, triton.KernelInterface):
        raise ArgumentError(
            f"{kernel.module} has no kernel {kernel.name} now; delete this file, and record it again"
        )
    return found


def _encoded(value: Any, views: dict[int, int]) -> Value:
    """`views` has the number of each tensor, by its `id`."""
    if isinstance(value, Tensor) and id(value) in views:
        return recording.Tensor(views[id(value)])
    if type(value) in (tuple, list, torch.Size):
        return recording.Items([_encoded(item, views) for item in value], type(value) is list)
    if isinstance(value, tl.constexpr):
        return recording.Constexpr(_encoded(value.value, views))
    if type(value) is tl.dtype:
        return recording.Dtype(value.name)
    if isinstance(value, triton.KernelInterface):
        return _located(value)
    if type(value) is TensorWrapper and type(value.dtype) is tl.dtype:
        return recording.Reinterpreted(recording.Tensor(views[id(value.base)]), value.dtype.name)
    if type(value) is TensorDescriptor:
        fields = dataclasses.fields(value)
        return recording.Descriptor({own.name: _encoded(getattr(value, own.name), views) for own in fields})
    if type(value) in memos.SCALARS:
        return recording.Float(repr(value)) if type(value) is float else value
    raise UnsupportedError(f"a recording cannot hold its argument of the type {type(value).__name__}")


def _decoded(value: Value, tensors: list[Tensor]) -> Any:
    match value:
        case recording.Tensor(view):
            return tensors[view]
        case recording.Items(values, is_list):
            return (list if is_list else tuple)(_decoded(item, tensors) for item in values)
        case recording.Constexpr(inner):
            return tl.constexpr(_decoded(inner, tensors))
        case recording.Dtype(name):
            return tl.dtype(name)
        case recording.Kernel():
            return _resolved(value)
        case recording.Reinterpreted(base, dtype):
            return triton.reinterpret(tensors[base.view], tl.dtype(dtype))
        case recording.Descriptor(fields):
            return TensorDescriptor(**{name: _decoded(own, tensors) for name, own in fields.items()})
        case recording.Float(text):
            return float(text)
    return value
