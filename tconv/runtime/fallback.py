"""What becomes of a failure within a call: torch serves, with a warning, unless the GPU has crashed."""

import functools
import logging
import threading
import warnings
from typing import Any

import torch

from tconv import memos
from tconv.cache import crashes
from tconv.cache.store import Store, open_store
from tconv.errors import CrashError, KernelError, TransientError, UnsupportedError
from tconv.hardware import gpu
from tconv.runtime import eligibility
from tconv.runtime.decision import Decision
from tconv.runtime.op import Op
from tconv.settings import Options
from tconv.tuning.task import Task

log = logging.getLogger("tconv")

_warned: dict[tuple[Store, bool], bool] = memos.new()
_has_warned_of_triton = threading.Event()
_lacking: dict[Store, bool] = memos.new()


def after_error(error: Exception, doing: str, task: Task, device: torch.device, store: Store) -> str:
    """Warns, and returns the reason why torch serves. After a crash nothing can serve, so that is raised."""
    if isinstance(error, CrashError):
        raise noted(error, task, device, store, "restart with TCONV_BACKEND=torch") from error
    if gpu.is_crash(error):
        raise error
    if isinstance(error, KernelError) and not isinstance(error, TransientError):
        return leave_to_torch(task, f"{doing}: {error}")
    is_memory = isinstance(error, torch.OutOfMemoryError)
    cause = str(error) if isinstance(error, (RuntimeError, OSError)) else f"{type(error).__name__}: {error}"
    reason = "there is not enough free GPU memory to try a kernel" if is_memory else f"{doing}: {cause}"
    # A fault of the machine's meets every layer alike.
    if (store, is_memory) in _warned:
        log.info("%s: torch (%s)", task, reason)
    else:
        _warned[store, is_memory] = True
        leave_to_torch(
            task, f'{reason}\nNothing is stored. Further passes that fail so go to the "tconv" logger.'
        )
    return reason


def noted(error: CrashError, task: Task, device: torch.device, store: Store, last_resort: str) -> CrashError:
    """Notes a crash for later processes, and gives the error that says so."""
    files = [
        crashes.note(store, gpu.describe(device).name, task.key, kernel, str(error))
        for kernel in error.kernels
    ]
    remedy = (
        f"After a restart tconv skips that config, as {files[0]} notes"
        if all(files)
        else f"No cache can be written to note that, so {last_resort}"
    )
    message = f"{error}. It was tried for {task}, and this process can no longer use the GPU. {remedy}."
    return CrashError(message, error.kernels)


def warn_of_miss(decision: Decision, op: Op, problem: Any, options: Options) -> None:
    """Says once that a pass has no entry, unless the user has turned the races off."""
    if not decision.is_miss or options.strict or not decision.cacheable:
        return
    store = open_store(options.cache)
    if store not in _lacking and (store.read_only or options.on_miss not in ("torch", "error")):
        _lacking[store] = True
        advice = "This is said once. tconv.explain lists every such layer, and strict=True raises instead."
        leave_to_torch(op.task(problem), f"{store.path} has {decision.reason}. {advice}")


def leave_to_torch(task: Task, reason: str) -> str:
    log.info("%s: torch (%s)", task, reason)
    warnings.warn(f"tconv leaves {task} to torch: {reason}", stacklevel=2)
    return reason


def triton_obstacle(op: Op, options: Options) -> str | None:
    """`triton_fault`, with a warning. Under `backend="triton"` or `strict`, None or an error."""
    if fault := triton_fault(op):
        if options.backend == "triton":
            raise UnsupportedError(f'backend="triton" cannot serve: {fault}')
        if options.strict:
            raise UnsupportedError(f"strict is set, and no kernel can serve: {fault}")
        if not _has_warned_of_triton.is_set():  # Each operator's import may fail in other words.
            _has_warned_of_triton.set()
            warnings.warn(f"tconv leaves every layer to torch: {fault}", stacklevel=2)
    return fault


@functools.cache
def triton_fault(op: Op) -> str | None:
    """Imports Triton and the operator's kernels, and says why if that fails."""
    if not eligibility.has_triton():
        return "Triton is not installed"
    try:
        op.families()
    except Exception as error:  # A half-removed Triton, or a frozen program that lacks the kernels' source.
        return f"Triton does not load the kernels ({type(error).__name__}: {error}); `tconv doctor` says more"
    return None
