"""A simulated CUDA device, for running tconv with `cuda` tensors where there is no GPU. See README.md."""

from tools.cudasim.kernels import Launch, dry_run, is_active, launches

__all__ = ["Launch", "dry_run", "is_active", "launches"]
