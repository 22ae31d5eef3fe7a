"""Stands in for `pip install`, so that a checkout runs on a machine with no network.

It imports only the standard library, since the rest may be missing.
"""

import os
import sys
from importlib import metadata
from pathlib import Path


def add_to_path(folder: Path) -> None:
    """For this process, and for those that it starts."""
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))


def declare_backend() -> None:
    """torch finds `backend="tconv"` by an entry point. This folder has one, for want of an install."""
    if "tconv" not in metadata.entry_points(group="torch_dynamo_backends").names:
        add_to_path(Path(__file__).parent)
