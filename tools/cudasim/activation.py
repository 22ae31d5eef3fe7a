"""Puts the simulated device into a process, before torch is imported."""

import atexit
import ctypes
import importlib.abc
import importlib.machinery
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tools.cudasim import kernels
from tools.cudasim.files import Files

# Operators whose CUDA code launches nothing itself, and so stays torch's own.
_KEPT = """
    empty empty_strided resize_ set_ record_stream is_set_to _efficientzerotensor _local_scalar_dense
    convolution_backward _fused_sdp_choice _use_cudnn_ctc_loss _lazy_clone
"""


def activate() -> None:
    # In the global scope, and so found before libcudart by every library that is loaded later.
    kernels.connect(ctypes.CDLL(Files.inherited().device, ctypes.RTLD_GLOBAL))
    _hide_simulation_from_perf_counter(ctypes.PyDLL(Files.inherited().device))
    sys.meta_path.insert(0, _AfterImport("torch", _attach))


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo would trace a kernel's Python, where that runs between a compiled function's graphs."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _hide_simulation_from_perf_counter(device: ctypes.CDLL) -> None:
    """A launch costs a host microseconds. `time.monotonic`, by which deadlines go, stays true."""
    real, simulating = time.perf_counter, device.cudasim_simulating_seconds
    simulating.restype = ctypes.c_double

    def perf_counter() -> float:
        return real() - simulating()

    time.perf_counter = perf_counter


def _attach(torch: Any) -> None:
    # Autograd's device thread frees Python objects for some milliseconds after `backward` has returned. If
    # Python ends by then, the process aborts (pytorch/pytorch#38228).
    atexit.register(time.sleep, 0.1)
    importlib.import_module("tools.cudasim.operators")
    unchecked = " ".join(_unchecked_operators())
    # In the global scope too, for the sake of shims.cpp.
    aten = ctypes.CDLL(Files.inherited().aten, ctypes.RTLD_GLOBAL)
    aten.cudasim_replace_kernels(_KEPT.encode(), unchecked.encode())
    hide_from_dynamo(kernels.load)
    hide_from_dynamo(kernels.execute)
    # NVML would count the machine's real cards. With this answer torch asks the runtime.
    torch.cuda._device_count_nvml = lambda: -1
    # Attention is left to the composite of ordinary operators.
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)


def _unchecked_operators() -> set[str]:
    """Those whose CUDA kernel gets its arguments with no check of their devices."""
    entries = Path(Files.inherited().operators).read_text().split("\n- func: ")[1:]
    return {re.split(r"[.(]", entry)[0] for entry in entries if "device_check: NoCheck" in entry}


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function with a module as soon as that has been imported."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            self._then(module)

        loader.exec_module = exec_module
        return spec
