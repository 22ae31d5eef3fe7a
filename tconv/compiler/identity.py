"""How a graph names tconv's code and its cache. Graphs are kept on disk, and copied between machines."""

import functools
import hashlib
from pathlib import Path

from tconv import memos, settings, version
from tconv.torch_api import runs_when_traced

_caches: list[str] = []


@runs_when_traced
def code_version() -> str:
    """A graph holds this, since it has tconv's derivatives and rules built in."""
    return f"{version.__version__}+{_source_digest()}"


@functools.cache
def _source_digest() -> str:
    """Installs from two commits may have one version."""
    paths = sorted(Path(version.__file__).parent.rglob("*"))
    sources = (path.read_bytes() for path in paths if path.suffix in (".py", ".h"))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:8]


@runs_when_traced
def number_of(cache: str) -> int:
    """A process numbers its caches as its traces meet them. Most have one, wherever it lies."""
    with memos.lock_for(number_of):
        if cache not in _caches:
            _caches.append(cache)
        return _caches.index(cache)


def cache_numbered(number: int) -> str:
    """A graph that this process has loaded without tracing it gets the current cache."""
    return _caches[number] if number < len(_caches) else settings.current().cache
