"""Keeps tconv's binaries where every process finds them, whatever its folder, with or without torch.compile.

Inductor points an unset TRITON_CACHE_DIR at a folder of its own, and may point TRITON_PTXAS_PATH at torch's
ptxas, whose version is part of every binary's hash. Either would hide all that `tconv compile` has made.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from triton import knobs


@contextlib.contextmanager
def as_without_inductor() -> Iterator[None]:
    """What the user has set stays. The environment is not touched, since Inductor's workers inherit it."""
    changes = []
    cache, inductors = os.environ.get("TRITON_CACHE_DIR"), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if cache and inductors and Path(cache).parent == Path(inductors, "triton"):
        changes.append((knobs.cache, "dir", knobs.cache.get_triton_dir("cache")))
    elif not Path(knobs.cache.dir).is_absolute():  # Triton's index would hold paths from this folder.
        changes.append((knobs.cache, "dir", str(Path(knobs.cache.dir).absolute())))
    if os.environ.get("TRITON_PTXAS_PATH") == str(Path(torch.__file__).absolute().parent / "bin" / "ptxas"):
        changes.append((knobs.nvidia, "ptxas", None))  # Triton's own.
    with contextlib.ExitStack() as undo:
        for group, name, value in changes:
            if name not in vars(group):
                vars(group)[name] = value
                undo.callback(vars(group).pop, name, None)
        yield
