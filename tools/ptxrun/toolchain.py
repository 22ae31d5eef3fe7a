"""Compiles C++ into a shared library, and keeps it under the digest of what it was made from."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

_OLDEST_GXX = 12


class BuildError(RuntimeError):
    """A tool's native part cannot be built. It says nothing about any kernel."""


def gxx_fault() -> str | None:
    """Why this machine's g++ will not do, or None."""
    if not shutil.which("g++"):
        return f"needs g++ {_OLDEST_GXX} or later, and there is none on PATH"
    done = subprocess.run(["g++", "-dumpversion"], capture_output=True, text=True)
    major = done.stdout.strip().partition(".")[0]
    if not (major.isdigit() and int(major) >= _OLDEST_GXX):
        return f"needs g++ {_OLDEST_GXX} or later, and this one says: {(done.stdout + done.stderr).strip()}"
    return None


def gxx(*arguments: str) -> str:
    done = subprocess.run(["g++", *arguments], capture_output=True, text=True)
    if done.returncode:
        reason = next((line for line in done.stderr.splitlines() if "error" in line), "no reason given")
        raise BuildError(f"g++ failed: {reason}")
    return done.stdout


def library(name: str, folder: Path, flags: Sequence[str], home: Path, context: Iterable[str] = ()) -> Path:
    """Compiles a folder's .cpp files, once. `context` is whatever else the result depends on."""
    digest = hashlib.sha256(" ".join([*flags, *context]).encode())
    digest.update(b"".join(path.read_bytes() for path in sorted(folder.iterdir())))
    path = home / digest.hexdigest()[:16] / name
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name("lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                sources, draft = sorted(map(str, folder.glob("*.cpp"))), path.with_name(f"{os.getpid()}")
                gxx("-std=c++20", "-shared", "-fPIC", *sources, *flags, "-o", str(draft))
                draft.replace(path)
    except OSError as error:
        raise BuildError(f"cannot write to {home}: {error.strerror}") from None
    return path
