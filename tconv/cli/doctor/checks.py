"""What `tconv doctor` can learn without running a kernel. None of it creates or changes a file."""

import difflib
import importlib.util
import os
import platform
import shutil
import sysconfig
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from tconv import settings
from tconv.cache.entry import Entry
from tconv.cache.store import Store
from tconv.cli import output
from tconv.errors import ArgumentError
from tconv.hardware import gpu
from tconv.hardware.device import SIMULATION_NOTE, is_simulated
from tconv.version import is_installed, is_older, library_versions

# Each library's oldest release that works, what is lost without it, and how much that matters.
_LIBRARIES: dict[str, tuple[str, str, Literal["note", "problem"]]] = {
    "torch": ("2.11", "nothing runs", "problem"),
    "triton": ("3.6", "every call goes to PyTorch", "note"),
    "optuna": ("4.0", "`tconv tune` cannot search", "problem"),
    "matplotlib": ("3.7", "the reports of `tconv bench` have no plots", "note"),
}


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "note", "problem"]
    detail: str
    advice: str | None = None


def has(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def versions() -> Iterator[Finding]:
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Finding("tconv", "ok", f"{library_versions()['tconv']}, {system}")
    for name, (oldest, loss, status) in _LIBRARIES.items():
        install = f"pip install '{name}>={oldest}'"
        if not has(name):
            if name == "triton" and platform.system() != "Linux":
                install = "use Linux, which Triton needs"
            yield Finding(name, status, f"not installed, so {loss}", install)
            continue
        version = library_versions().get(name) or metadata.version(name)
        if is_older(version, oldest):
            yield Finding(
                name,
                status if name == "matplotlib" else "problem",
                f"{version} is older than {oldest}",
                install,
            )
        else:
            yield Finding(name, "ok", version)


def variables() -> Iterator[Finding]:
    """Removes each bad one from the environment."""
    options = {f"TCONV_{name.upper()}": name for name in settings.Options._fields}
    given = {name: value for name, value in sorted(os.environ.items()) if name.startswith("TCONV_") and value}
    for name, value in given.items():
        if name not in options:
            meant = " or ".join(difflib.get_close_matches(name, options, 1, 0.75) or options)
            yield Finding(name, "note", "is not read by tconv", f"unset it, or rename it to {meant}")
            continue
        try:
            settings.require_variable(options[name], value)
        except ArgumentError as error:
            del os.environ[name]
            yield Finding(name, "problem", f"{error}, so every call fails", f"correct {name}, or unset it")
        else:
            yield Finding(name, "ok", value)
    if not given:
        yield Finding("variables", "ok", "no TCONV_ variable is set")
    if blocking := gpu.launches_block():
        yield Finding(blocking, "note", "is set, so nothing is raced or timed", "unset it before tuning")
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        del os.environ["TRITON_INTERPRET"]
        advice = 'unset it: backend="triton" interprets CPU tensors without it'
        yield Finding("TRITON_INTERPRET", "problem", "is set, so no kernel can be compiled", advice)


def gpus() -> Iterator[Finding]:
    if gpu.current() is None:
        hidden = [name for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") if name in os.environ]
        if not (torch.version.cuda or torch.version.hip):
            advice = "on a machine with a GPU, install a CUDA or ROCm build of torch: this one has neither"
        elif hidden:
            advice = f"check {hidden[0]}={os.environ[hidden[0]]!r}, which may hide it"
        else:
            advice = "if there is one, check its driver with nvidia-smi; `tconv inspect` needs none"
        yield Finding("gpu", "note", "torch sees none, so calls go to PyTorch and nothing is timed", advice)
        return
    for device in gpu.on_this_host():
        info = gpu.describe(device)
        name, detail = f"gpu {device.index}", f"{info.name}, {info.arch}, {info.sms} SMs"
        if is_simulated(info.name):
            yield Finding(name, "note", f"{detail}. {SIMULATION_NOTE}")
        elif info.has_tensor_cores:
            yield Finding(name, "ok", detail)
        else:
            loss = "Triton uses no tensor cores below sm_80, so only kernels that need none are raced"
            yield Finding(
                name, "note", f"{detail}: {loss}", "expect gains in small depthwise filters at most"
            )
    yield Finding("gpu software", "ok", ", ".join(f"{name} {text}" for name, text in gpu.software().items()))
    if not has("triton"):
        yield Finding("gpu", "problem", "no kernel can use it without Triton", "install Triton, as above")


def toolchain() -> Iterator[Finding]:
    """What Triton needs: a folder for its binaries, and on a GPU a C compiler for its launcher."""
    if not has("triton"):
        return
    home = os.environ.get("TRITON_HOME") or "~"
    folder = Path(os.path.expanduser(os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache"))  # noqa: PTH111
    if _can_write(folder):
        yield Finding("triton cache", "ok", str(folder))
    else:
        advice = "set TRITON_CACHE_DIR to a folder that you can write to"
        yield Finding("triton cache", "problem", f"{folder} cannot be written, so nothing compiles", advice)
    if (device := gpu.current()) is None:
        return
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    # On NVIDIA's GPUs, tconv launches its own kernels without Triton's launcher.
    is_amd = gpu.describe(device).is_amd
    status: Literal["note", "problem"] = "problem" if is_amd else "note"
    who = "every kernel needs" if is_amd else "torch.compile and tconv.autotune need"
    if not (compiler := next(filter(None, map(shutil.which, names)), None)):
        detail = f"{' or '.join(names)} is not found, and {who} it"
        yield Finding("c compiler", status, detail, "install gcc, or set CC to a C compiler")
    elif not Path(sysconfig.get_path("include"), "Python.h").exists():
        advice = "install Python's headers, such as Debian's python3-dev"
        yield Finding("c compiler", status, f"Python.h is not found, and {who} it", advice)
    else:
        yield Finding("c compiler", "ok", compiler)


def cache(path: Path | None) -> Iterator[Finding]:
    elsewhere = "set TCONV_CACHE to a folder that you can write to, or to a file from `tconv cache export`"
    try:
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            store = Store(output.store_at(path).path)  # A store warns of each file only once.
            entries = store.entries()
    except (ArgumentError, OSError) as error:
        yield Finding("cache", "problem", str(error), elsewhere)
        return
    kind = "an exported file" if store.read_only else "a folder"
    kind += "" if os.path.lexists(store.path) else " yet to be made"
    detail = f"{store.path}: {kind}, {len(entries)} entries"
    if store.read_only or _can_write(store.path):
        yield Finding("cache", "ok", detail)
    else:
        yield Finding(
            "cache", "problem", f"{detail}; it cannot be written, so each process races anew", elsewhere
        )
    if heard:
        first, *more = dict.fromkeys(str(warning.message).removeprefix("tconv cache: ") for warning in heard)
        advice = (
            "export it again"
            if store.read_only
            else "`tconv cache prune` removes torn files; move others away"
        )
        yield Finding("cache", "problem", first + (f", and {len(more)} more" if more else ""), advice)
    yield from _entries(entries)


def _entries(entries: list[Entry]) -> Iterator[Finding]:
    if stale := sum(not is_installed(entry.versions) for entry in entries):
        detail = f"{stale} entries were made with another torch or Triton, and may be raced again"
        yield Finding("cache", "note", detail, "run `tconv tune` again, then `tconv cache prune --stale`")
    if (device := gpu.current()) is None:
        return
    name = gpu.describe(device).name
    matching = [entry for entry in entries if entry.device == name]
    if not matching:
        others = ", ".join(sorted({entry.device for entry in entries}))
        detail = f"no entry was measured on {name}" + (f"; it has some for {others}" if others else "")
        yield Finding("cache", "note", detail, "run `tconv tune WORKLOAD` on this GPU")
    if failed := [entry for entry in matching if entry.family is None]:
        detail = f"no kernel worked for {len(failed)} passes, which PyTorch serves: {failed[0].note}"
        yield Finding("cache", "note", detail, "once the cause is mended, `tconv tune WORKLOAD` tries again")


def _can_write(folder: Path) -> bool:
    """Whether it could be made and written to."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)  # noqa: PTH112
