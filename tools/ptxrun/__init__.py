"""Executes Triton's compiled PTX on the CPU. README.md says how to use it."""

from tools.ptxrun.hook import compiled, run_launch
from tools.ptxrun.machine import CoreError, Counts, Pointer, Run, require_core, run
from tools.ptxrun.ptx import PtxError, parse

__all__ = [
    "CoreError",
    "Counts",
    "Pointer",
    "PtxError",
    "Run",
    "compiled",
    "parse",
    "require_core",
    "run",
    "run_launch",
]
