"""Takes a call to a worker process, for `isolate`.

The worker imports the module that holds the kernel, and finds its functions there. The rest, tensors
included, goes through a file.
"""

import contextlib
import dataclasses
import functools
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from tconv.errors import UnsupportedError
from tconv.files import naming
from tconv.ops.user_kernel import locators, source
from tconv.ops.user_kernel.locators import Locator
from tconv.ops.user_kernel.task import KernelCall


@dataclasses.dataclass(eq=False)
class _FileBacked(KernelCall):
    path: str = ""

    def __reduce__(self) -> tuple[object, ...]:
        return _load, (self.path,)


@contextlib.contextmanager
def by_file(kernel_call: KernelCall) -> Iterator[KernelCall]:
    """The same call, which now pickles as the name of a file."""
    sample = kernel_call.sample.with_fixed_grids()
    spec = dataclasses.replace(sample.spec, reference=None)
    sample = dataclasses.replace(sample, spec=spec)
    with tempfile.TemporaryDirectory(prefix="tconv-") as folder:
        with naming(path := Path(folder, "call.pickle")), path.open("wb") as file:
            try:
                _Pickler(file, spec.home).dump(KernelCall(kernel_call.key, sample, kernel_call.reference))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise UnsupportedError(
                    f"isolate=True cannot take {spec.name} to another process: {error}"
                ) from None
        yield _FileBacked(kernel_call.key, sample, kernel_call.reference, str(path))


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, home: str) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._locators: dict[int, Locator] = {}
        self._scanned: set[str] = set()
        self._scan(home)

    def persistent_id(self, value: object) -> Locator | None:
        is_jitted = source.is_jitted(value)
        function = source.function_of(value) if is_jitted else value
        if is_jitted:
            self._scan(function.__module__)
        if locator := self._locators.get(id(value)):
            return locator
        if is_jitted or (callable(value) and getattr(value, "__module__", None) in locators.SCRIPTS):
            name = getattr(function, "__name__", function)
            raise pickle.PicklingError(
                f"{name} {locators.OUT_OF_REACH}; move it to the top level of a module"
            )
        return None

    def reducer_override(self, value: object) -> Any:
        """Plain pickle cannot read back tensors of the newer dtypes, so all go as bytes."""
        if not isinstance(value, Tensor) or value.dtype is torch.uint8:
            return NotImplemented
        cells = value.new_empty(value.numel()).copy_(value.reshape(-1))
        return _from_bytes, (cells.view(torch.uint8), value.dtype, tuple(value.shape))

    def _scan(self, module: str) -> None:
        if module not in self._scanned:
            self._scanned.add(module)
            self._locators = locators.locators_in(module) | self._locators


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, locator: Locator) -> object:
        return locators.resolve(locator)


def _from_bytes(memory: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return memory.view(dtype).view(shape)


@functools.lru_cache(1)
def _load(path: str) -> KernelCall:
    # For descriptors. A program often sets one just before its launch, which does not run here.
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    with Path(path).open("rb") as file:
        return _Unpickler(file).load()
