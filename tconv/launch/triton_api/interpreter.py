"""Runs a launch on CPU tensors in Triton's interpreter, repaired and with checks added."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tconv.errors import KernelError
from tconv.launch.launch import Buffer, Dynamic, Launch
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.launch.triton_api import language
from tconv.launch.triton_api.compiler import TYPES, map_leaves
from tconv.tracing import never_traced


@never_traced
def interpret(launch: Launch, tensors: Sequence[Any]) -> None:
    """Runs a launch on CPU tensors, given by slot. An access outside them raises `KernelError`."""

    def argument(leaf: Any, _: tuple[int, ...]) -> Any:
        if isinstance(leaf, Buffer):
            if leaf.aligned and tensors[leaf.slot].data_ptr() % VECTOR_BYTES:
                raise KernelError("a tensor is not as aligned as the kernel is compiled to assume")
            return _scalar(tensors[leaf.slot].data_ptr(), "*" + TYPES[leaf.dtype])
        if isinstance(leaf, Dynamic) and leaf.multiple_of > 1 and leaf.value % leaf.multiple_of:
            raise KernelError(
                f"{leaf.value} is not the multiple of {leaf.multiple_of} that the kernel assumes"
            )
        return _scalar(leaf.value, leaf.type) if isinstance(leaf, Dynamic) else leaf

    slots = [buffer.slot for buffer in launch.buffers]
    with (
        language.interpreting(),
        _interpreting({slot: tensors[slot] for slot in slots}, launch.writes) as builder,
    ):
        arguments = map_leaves((*launch.pointers, *launch.scalars), argument)
        builder.set_grid_dim(launch.programs, 1, 1)
        for program in range(launch.programs):
            builder.set_grid_idx(program, 0, 0)
            launch.kernel(*arguments)


def _scalar(value: float, type_name: str) -> tl.tensor:
    dtype = tl.str_to_ty(type_name, None)
    data = np.array([value], dtype=interpreter._get_np_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


class _StrictBuilder(interpreter.InterpreterBuilder):
    """Triton's interpreter with right bfloat16 and with bounds checks.

    The stock one holds bfloat16 as uint16, computes on those integers, and truncates casts.
    """

    readable: list[range]
    writable: list[range]

    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        mask = _checked_mask(pointers, mask, self.readable, "load")
        return super().create_masked_load(pointers, mask, *rest, **named)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        mask = _checked_mask(pointers, mask, self.writable, "store")
        return super().create_masked_store(pointers, values, mask, *rest, **named)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        source = _from_bfloat16(source)
        if dtype.scalar != tl.bfloat16:
            return super().cast_impl(source, dtype)
        rounded = torch.from_numpy(np.array(source.data, dtype=np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def create_dot(self, left: Any, right: Any, *rest: Any) -> Any:
        return super().create_dot(_from_bfloat16(left), _from_bfloat16(right), *rest)

    def binary_op(self, left: Any, right: Any, operation: Any) -> Any:
        if left.dtype.scalar.is_bf16():
            raise KernelError("the interpreter has no bfloat16 arithmetic: widen the values first")
        result = super().binary_op(left, right, operation)
        # The stock one gives a comparison its operands' type, and a broadcast then makes it a number.
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _from_bfloat16(handle: Any) -> Any:
    if not handle.dtype.scalar.is_bf16():
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _checked_mask(pointers: Any, mask: Any, extents: list[range], access: str) -> Any:
    live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
    addresses = pointers.data[live]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        if not any(low in extent and high in extent for extent in extents):
            raise KernelError(f"a {access} is out of bounds")
    return interpreter.TensorHandle(live, tl.int1)


def _runs_of(values: tl.tensor, lengths: Sequence[int]) -> Any:
    """A 2D tensor with the axis that a claim is about cut into runs, which become the last axis."""
    length = max(lengths)
    data = np.broadcast_to(values.handle.data, [int(size) for size in values.shape])
    data = np.moveaxis(data, list(lengths).index(length), -1)
    return data.reshape(-1, min(length, data.shape[-1]))


def _checked_runs(offsets: tl.tensor, lengths: Sequence[int]) -> tl.tensor:
    """The compiler believes `indexing.in_runs`, so a false claim would go wrong on a GPU alone."""
    if (multiple := max(offsets.handle.attr["tt.divisibility"])) > 1:
        runs = _runs_of(offsets, lengths)
        if (np.diff(runs) != 1).any() or (runs[:, 0] % multiple).any():
            raise KernelError(f"offsets do not lie in the aligned runs of {multiple} that the kernel claims")
    return offsets


def _checked_constancy(mask: tl.tensor, lengths: Sequence[int]) -> tl.tensor:
    runs = _runs_of(mask, lengths)
    if (runs != runs[:, :1]).any():
        raise KernelError("a mask changes within a run that the kernel claims is constant")
    return mask


def _extent(tensor: torch.Tensor) -> range:
    return range(
        tensor.data_ptr(), tensor.data_ptr() + Layout.of(tensor).span(tensor.shape) * tensor.itemsize
    )


_rewritten: dict[Callable[..., Any], Callable[..., Any]] = {}


def _call_interpreted(function: JITFunction, *arguments: Any, **named: Any) -> Any:
    # Keyed on the Python function: a JITFunction cannot be hashed while the language is patched.
    if function.fn not in _rewritten:
        _rewritten[function.fn] = interpreter.InterpretedFunction(function.fn).rewrite()
    return _rewritten[function.fn](*arguments, **named)


@contextlib.contextmanager
def _interpreting(tensors: dict[int, torch.Tensor], writes: Sequence[int]) -> Iterator[Any]:
    """Makes jitted functions run as Python, without TRITON_INTERPRET, and undoes it all afterwards."""
    builder = interpreter.interpreter_builder
    state = {
        "readable": [_extent(tensor) for tensor in tensors.values()],
        "writable": [_extent(tensors[slot]) for slot in writes if slot in tensors],
        # Its overflow checks assert nothing outside debug mode, and take half of the time.
        "options": dataclasses.replace(builder.options, sanitize_overflow=False),
    }
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, builder, "__class__", type(builder))
        builder.__class__ = _StrictBuilder
        undo.enter_context(mock.patch.dict(vars(builder), state))
        undo.enter_context(mock.patch.object(JITFunction, "__call__", _call_interpreted))
        undo.enter_context(np.errstate(all="ignore"))
        patches = interpreter._patch_lang(tl.standard.sum.fn)
        undo.callback(patches.restore)
        for module in (tl, tl.math):
            interpreter._patch_builtin(module, builder, patches)
        interpreter._patch_lang_core(tl, patches)
        patches.set_attr(tl, "max_contiguous", _checked_runs)
        patches.set_attr(tl, "max_constancy", _checked_constancy)
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.5 refuses.
        patches.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        yield builder
