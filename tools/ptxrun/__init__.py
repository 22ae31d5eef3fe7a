"""Executes Triton's compiled PTX on the CPU. README.md says how to use it."""

import importlib
from typing import TYPE_CHECKING

from tools.ptxrun.executor import Counts, require_core
from tools.ptxrun.ptx import PtxError, parse
from tools.ptxrun.toolchain import BuildError

if TYPE_CHECKING:
    from tools.ptxrun.hook import compiled
    from tools.ptxrun.machine import Pointer, run

__all__ = ["BuildError", "Counts", "Pointer", "PtxError", "compiled", "parse", "require_core", "run"]

_NEED_TORCH = {"compiled": "hook", "Pointer": "machine", "run": "machine"}


def __getattr__(name: str) -> object:
    """These are imported late, since cudasim needs the parser and the executor before torch is loaded."""
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
