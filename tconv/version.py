"""The version of tconv, and of the libraries that a tuning result depends on."""

import functools
from importlib import metadata

import torch

__version__ = "0.1.0"


@functools.cache
def library_versions() -> dict[str, str]:
    """The versions that a cache entry records. Does not import Triton."""
    return {"tconv": __version__, "torch": str(torch.__version__), "triton": _triton_version()}


def is_installed(versions: dict[str, str]) -> bool:
    """Whether these are this process's versions of torch and Triton."""
    return all(versions.get(name) == library_versions()[name] for name in ("torch", "triton"))


def _triton_version() -> str:
    # PyTorch's nightly and ROCm builds ship Triton under other names.
    for distribution in ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return "unknown"
