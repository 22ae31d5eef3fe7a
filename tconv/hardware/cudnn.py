"""The switches of cuDNN's that PyTorch's time in a race depends on."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tconv import torch_api

_cudnn: Any = torch.backends.cudnn


class Switches(NamedTuple):
    """The defaults are PyTorch's."""

    enabled: bool = True
    depthwise_kernel: str = "auto"
    benchmark: bool = False

    @classmethod
    def current(cls) -> "Switches":
        # torch 2.11 has no `depthwise_kernel`.
        return cls(_cudnn.enabled, getattr(_cudnn, "depthwise_kernel", "auto"), _cudnn.benchmark)

    def apply(self) -> None:
        for name, value, before in zip(self._fields, self, self.current(), strict=True):
            if value != before:
                setattr(_cudnn, name, value)

    def covers(self, other: "Switches") -> bool:
        """Whether PyTorch has the same kernels under these, and searches them at least as well."""
        return self[:2] == other[:2] and (self.benchmark or not (other.benchmark and other.enabled))

    def unlike(self, other: "Switches") -> str:
        """Such as "cudnn.enabled=False"."""
        rows = zip(self._fields, self, other, strict=True)
        return ", ".join(f"cudnn.{name}={value}" for name, value, theirs in rows if value != theirs)


@contextlib.contextmanager
def benchmark(is_on: bool) -> Iterator[None]:
    """Sets whether cuDNN tries its algorithms, for the whole process, while a block runs."""
    if (before := _cudnn.benchmark) == is_on:
        yield  # Another thread's block may end meanwhile, and this one must not undo that.
        return
    torch_api.set_cudnn_benchmark(is_on)
    try:
        yield
    finally:
        torch_api.set_cudnn_benchmark(before)
