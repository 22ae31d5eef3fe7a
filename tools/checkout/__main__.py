"""Runs a module of a checkout as `python -m` does, in a Python where tconv need not be installed."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from tools.checkout import add_to_path, declare_backend

NEEDED = ("filelock", "msgspec", "numpy", "packaging", "pytimeparse2", "rich", "torch", "triton", "typer")
"""tconv's dependencies, but for Optuna, which only a search needs."""
TARGET = Path(__file__).parents[2] / ".packages"


def is_installed(name: str) -> bool:
    return any(metadata.distributions(name=name))


def install_missing(folder: Path) -> None:
    """The wheel of a package that this Python has is passed over, so torch keeps the NumPy that it has."""
    if not (wheels := sorted(folder.glob("*.whl"))):
        sys.exit(f"{folder} is not a folder of wheels.")
    if missing := [str(wheel) for wheel in wheels if not is_installed(wheel.name.partition("-")[0])]:
        shutil.rmtree(TARGET, ignore_errors=True)
        flags = ["--quiet", "--disable-pip-version-check", "--no-index", "--no-deps", "--target", str(TARGET)]
        if subprocess.run([sys.executable, "-m", "pip", "install", *flags, *missing]).returncode:
            sys.exit(f"pip could not install the wheels in {folder} for {sys.executable}.")
        add_to_path(TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.checkout", description=__doc__)
    parser.add_argument("--wheels", type=Path, help=f"installs what this Python lacks into {TARGET.name}")
    parser.add_argument("module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if given.wheels:
        install_missing(given.wheels)
    if missing := [name for name in NEEDED if not is_installed(name)]:
        download = ["pip", "download", "--only-binary=:all:", "-d", str(given.wheels or ".wheels"), *missing]
        sys.exit(
            f"tconv needs {', '.join(missing)}, which {sys.executable} lacks. On a machine with a network, "
            f"run `{shlex.join(download)}`. Then give that folder to make as WHEELS=folder."
        )
    declare_backend()
    os.execv(sys.executable, [sys.executable, "-m", given.module, *given.arguments])


if __name__ == "__main__":
    main()
