"""The version of tconv, and of the libraries that a tuning result depends on."""

import functools
from importlib import metadata

import torch
from packaging.version import InvalidVersion, Version

__version__ = "0.1.0"


@functools.cache
def library_versions() -> dict[str, str]:
    """The versions that a cache entry records. Does not import Triton."""
    return {"tconv": __version__, "torch": str(torch.__version__), "triton": _triton_version()}


def is_installed(versions: dict[str, str]) -> bool:
    """Whether these are this process's versions of torch and Triton."""
    return all(versions.get(name) == library_versions()[name] for name in ("torch", "triton"))


def is_older(version: str, release: str) -> bool:
    """A nightly build counts as the release that it leads to. Text that is no version is not older."""
    try:
        return Version(Version(version).base_version) < Version(release)
    except InvalidVersion:
        return False


def _triton_version() -> str:
    # PyTorch's nightly and ROCm builds ship Triton under other names.
    for distribution in ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return "unknown"
