"""Runs a launch on CPU tensors in Triton's interpreter, repaired and with checks added."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from tconv.errors import KernelError
from tconv.launch.launch import Dynamic, Launch
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.launch.tensors import TensorSpec
from tconv.launch.triton_api import language
from tconv.launch.triton_api.compiler import TYPES, map_leaves
from tconv.launch.triton_api.patches import replaced
from tconv.tracing import never_traced


@never_traced
def interpret(launch: Launch, tensors: Mapping[str, torch.Tensor]) -> None:
    """Runs a launch on CPU tensors, given by name. An access outside them raises `KernelError`."""

    def argument(leaf: object, _: tuple[int, ...]) -> object:
        if isinstance(leaf, TensorSpec):
            if leaf.aligned and tensors[leaf.name].data_ptr() % VECTOR_BYTES:
                raise KernelError("a tensor is not as aligned as the kernel is compiled to assume")
            return _scalar(tensors[leaf.name].data_ptr(), "*" + TYPES[leaf.dtype])
        if isinstance(leaf, Dynamic) and leaf.multiple_of > 1 and leaf.value % leaf.multiple_of:
            raise KernelError(
                f"{leaf.value} is not the multiple of {leaf.multiple_of} that the kernel assumes"
            )
        return _scalar(leaf.value, leaf.type) if isinstance(leaf, Dynamic) else leaf

    readable = [_extent(tensors[spec.name]) for spec in launch.tensors]
    writable = [_extent(tensors[spec.name]) for spec in launch.tensors if spec.access != "read"]
    with language.interpreting(), _interpreting(readable, writable) as builder:
        arguments = map_leaves(launch.ordered, argument)
        builder.set_grid_dim(launch.programs, 1, 1)
        for program in range(launch.programs):
            builder.set_grid_idx(program, 0, 0)
            launch.kernel(*arguments)


def _scalar(value: float, type_name: str) -> tl.tensor:
    dtype = tl.str_to_ty(type_name, None)
    data = np.array([value], dtype=interpreter._get_np_dtype(dtype))
    return tl.tensor(TensorHandle(data, dtype), dtype)


class _StrictBuilder(interpreter.InterpreterBuilder):
    """Triton's interpreter with right bfloat16 and with bounds checks.

    The stock one holds bfloat16 as uint16, computes on those integers, and truncates casts.
    """

    readable: Sequence[range] = ()
    writable: Sequence[range] = ()

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, *rest: object, **named: object
    ) -> TensorHandle:
        mask = _checked_mask(pointers, mask, self.readable, "load")
        return super().create_masked_load(pointers, mask, *rest, **named)

    def create_masked_store(
        self, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle, *rest: object, **named: object
    ) -> TensorHandle:
        mask = _checked_mask(pointers, mask, self.writable, "store")
        return super().create_masked_store(pointers, values, mask, *rest, **named)

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        source = _from_bfloat16(source)
        if dtype.scalar != tl.bfloat16:
            return super().cast_impl(source, dtype)
        rounded = torch.from_numpy(np.array(source.data, dtype=np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def create_dot(self, left: TensorHandle, right: TensorHandle, *rest: object) -> TensorHandle:
        return super().create_dot(_from_bfloat16(left), _from_bfloat16(right), *rest)

    def binary_op(self, left: TensorHandle, right: TensorHandle, spec: np.ufunc) -> TensorHandle:
        if left.dtype.scalar.is_bf16():
            raise KernelError("the interpreter has no bfloat16 arithmetic: widen the values first")
        result = super().binary_op(left, right, spec)
        # The stock one gives a comparison its operands' type, and a broadcast then makes it a number.
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _from_bfloat16(handle: TensorHandle) -> TensorHandle:
    if not handle.dtype.scalar.is_bf16():
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _checked_mask(
    pointers: TensorHandle, mask: TensorHandle, extents: Sequence[range], access: str
) -> TensorHandle:
    live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
    addresses = pointers.data[live]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        if not any(low in extent and high in extent for extent in extents):
            raise KernelError(f"a {access} is out of bounds")
    return TensorHandle(live, tl.int1)


def _runs_of(values: tl.tensor, lengths: Sequence[int]) -> np.ndarray:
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


def _assembly(text: str, constraints: str, operands: Sequence[tl.tensor], *rest: object) -> tl.tensor:
    """A dot here multiplies in float32, as torch does on a CPU, so its operands need no rounding to TF32."""
    if not text.startswith("cvt.rna.tf32.f32 "):
        raise KernelError(f"the interpreter cannot run {text!r}")
    return operands[0]


def _extent(tensor: torch.Tensor) -> range:
    return range(
        tensor.data_ptr(), tensor.data_ptr() + Layout.of(tensor).span(tensor.shape) * tensor.itemsize
    )


_rewritten: dict[Callable[..., object], Callable[..., object]] = {}


def _call_interpreted(function: JITFunction, *arguments: object, **named: object) -> object:
    # Keyed on the Python function: a JITFunction cannot be hashed while the language is patched.
    if function.fn not in _rewritten:
        _rewritten[function.fn] = interpreter.InterpretedFunction(function.fn).rewrite()
    return _rewritten[function.fn](*arguments, **named)


@contextlib.contextmanager
def _interpreting(readable: list[range], writable: list[range]) -> Iterator[_StrictBuilder]:
    """Makes jitted functions run as Python, without TRITON_INTERPRET, and undoes it all afterwards."""
    builder = interpreter.interpreter_builder
    changes = {
        "__class__": _StrictBuilder,
        "readable": readable,
        "writable": writable,
        # Its overflow checks assert nothing outside debug mode, and take half of the time.
        "options": dataclasses.replace(builder.options, sanitize_overflow=False),
    }
    with contextlib.ExitStack() as undo:
        for name, value in changes.items():
            undo.enter_context(replaced(builder, name, value))
        undo.enter_context(replaced(JITFunction, "__call__", _call_interpreted))
        undo.enter_context(np.errstate(all="ignore"))
        patches = interpreter._patch_lang(tl.standard.sum.fn)
        undo.callback(patches.restore)
        for module in (tl, tl.math):
            interpreter._patch_builtin(module, builder, patches)
        interpreter._patch_lang_core(tl, patches)
        patches.set_attr(tl, "max_contiguous", _checked_runs)
        patches.set_attr(tl, "max_constancy", _checked_constancy)
        patches.set_attr(tl, "inline_asm_elementwise", _assembly)
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.5 refuses.
        patches.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        yield builder
