"""The errors that tconv raises on purpose. `except RuntimeError` catches each, as it does torch's."""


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


class BusyError(TconvError):
    """A study that another process is running."""
