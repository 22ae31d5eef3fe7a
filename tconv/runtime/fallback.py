"""What becomes of a failure within a call: torch serves, with a warning, unless the GPU has crashed."""

import logging
import warnings

import torch

from tconv import memos
from tconv.cache import crashes
from tconv.cache.key import Key
from tconv.cache.store import Store
from tconv.errors import CrashError, KernelError, TransientError
from tconv.hardware import gpu

log = logging.getLogger("tconv")

_warned: dict[tuple[Store, bool], bool] = memos.new()
_lacking: dict[Store, bool] = memos.new()


def after_error(error: Exception, doing: str, key: Key, device: torch.device, store: Store) -> str:
    """Warns, and returns the reason why torch serves. After a crash nothing can serve, so that is raised."""
    if isinstance(error, CrashError):
        raise noted(error, key, device, store, "restart with TCONV_BACKEND=torch") from error
    if gpu.is_crash(error):
        raise error
    if isinstance(error, KernelError) and not isinstance(error, TransientError):
        return leave_to_torch(key, f"{doing}: {error}")
    is_memory = isinstance(error, torch.OutOfMemoryError)
    cause = str(error) if isinstance(error, (RuntimeError, OSError)) else f"{type(error).__name__}: {error}"
    reason = "there is not enough free GPU memory to try a kernel" if is_memory else f"{doing}: {cause}"
    # A fault of the machine's meets every layer alike.
    if (store, is_memory) in _warned:
        log.info("%s: torch (%s)", key, reason)
    else:
        _warned[store, is_memory] = True
        leave_to_torch(
            key, f'{reason}\nNothing is stored. Further passes that fail so go to the "tconv" logger.'
        )
    return reason


def noted(error: CrashError, key: Key, device: torch.device, store: Store, last_resort: str) -> CrashError:
    """Notes a crash for later processes, and gives the error that says so."""
    files = [
        crashes.note(store, gpu.describe(device).name, key, kernel, str(error)) for kernel in error.kernels
    ]
    remedy = (
        f"After a restart tconv skips that config, as {files[0]} notes"
        if all(files)
        else f"No cache can be written to note that, so {last_resort}"
    )
    message = f"{error}. It was tried for {key}, and this process can no longer use the GPU. {remedy}."
    return CrashError(message, error.kernels)


def lacking(key: Key, reason: str, store: Store) -> None:
    """Warns of the first pass that an exported file lacks."""
    if store not in _lacking:
        _lacking[store] = True
        advice = "This is said once. tconv.explain lists every such layer, and strict=True raises instead."
        leave_to_torch(key, f"{store.path} has {reason}. {advice}")


def leave_to_torch(key: Key, reason: str) -> str:
    log.info("%s: torch (%s)", key, reason)
    warnings.warn(f"tconv leaves {key} to torch: {reason}", stacklevel=2)
    return reason
