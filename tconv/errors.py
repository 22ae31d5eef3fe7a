"""The errors that tconv raises on purpose. `except RuntimeError` catches each, as it does torch's."""

from collections.abc import Sequence


class TconvError(RuntimeError):
    """A failure whose message is meant for the user."""


class ArgumentError(TconvError, ValueError):
    """An argument, option or input file that cannot be right."""


class UnsupportedError(TconvError):
    """`backend="triton"` was asked for something that only torch can do."""


class CacheMissError(TconvError):
    """`on_miss="error"` met a problem that the cache does not hold."""


class KernelError(TconvError):
    """A config that does not compile, does not fit the GPU, or gives wrong values."""


class MismatchError(KernelError):
    """A config that runs, and does not write what it should."""


class TransientError(KernelError):
    """A failure that may be the machine's, as of a compile or on a busy GPU. It is never stored."""


class CrashError(TconvError):
    """A kernel has made an illegal access, after which the process cannot use the GPU."""

    def __init__(self, message: str, kernels: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.kernels = kernels


class OutOfTimeError(TconvError):
    """An offline search that its budget has ended. A later run resumes it."""


class BusyError(TconvError):
    """A study that another process is running."""
