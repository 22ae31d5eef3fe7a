"""Says what a first call waits for."""

import contextlib
import logging
import threading
from collections.abc import Iterator

log = logging.getLogger("tconv")

_PATIENCE_SECONDS = 2.0
_WARM_UP = "tconv.warm_up does this for a whole model, sooner and with progress."

_is_explained = threading.Event()


@contextlib.contextmanager
def waiting_for(work: str, advice: str = _WARM_UP) -> Iterator[None]:
    """The first long wait of a process is a warning, since a training run would seem to hang."""

    def explain() -> None:
        if not _is_explained.is_set():
            _is_explained.set()
            log.warning(
                'tconv is %s. %s The "tconv" logger has further waits at the level INFO.', work, advice
            )

    log.info("%s", work)
    timer = threading.Timer(_PATIENCE_SECONDS, explain)
    if not _is_explained.is_set():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def expected() -> Iterator[None]:
    """For a caller that shows its own progress."""
    was_explained = _is_explained.is_set()
    _is_explained.set()
    try:
        yield
    finally:
        if not was_explained:
            _is_explained.clear()
