"""A machine that has torch and the usual packages, a checkout and some wheels, but no tconv."""

import os
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PACKAGES = ["torch", "triton", "numpy", "rich", "typer", "pytest", "pytest-xdist", "hypothesis"]
PACKAGES += ["matplotlib", "timm", "torchvision", "transformers", "pip"]
CARRIED = ("msgspec", "pytimeparse2")
"""The dependencies that none of those brings with it."""


def with_their_needs(names):
    waiting, found = [(name, "") for name in names], {}
    while waiting:
        name, extra = wanted = waiting.pop()
        if wanted not in found:
            found[wanted] = metadata.distribution(name)
            for need in map(Requirement, found[wanted].requires or []):
                if need.marker is None or need.marker.evaluate({"extra": extra}):
                    waiting += [(need.name, extra) for extra in ("", *need.extras)]
    return found.values()


def python(folder):
    """A virtual environment of links to this one's packages."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for package in with_their_needs(PACKAGES):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
    python = folder / "bin" / "python"
    for name in ("optuna", "colorlog", "expecttest", "tconv", *CARRIED):
        assert subprocess.run([python, "-I", "-c", f"import {name}"], capture_output=True).returncode == 1
    return python


def checkout(folder):
    """A copy, without the metadata that an editable install leaves beside the source."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "venv", "gpu-check*")
    return shutil.copytree(ROOT, folder / "checkout", ignore=ignored)


def wheels(folder, *names):
    """Packs installed packages again."""
    folder.mkdir()
    for name in names:
        package = metadata.distribution(name)
        tag = package.read_text("WHEEL").split("Tag: ")[-1].split()[0]
        with zipfile.ZipFile(folder / f"{name}-{package.version}-{tag}.whl", "w") as wheel:
            for file in package.files:
                if file.suffix != ".pyc" and ".." not in file.parts:
                    wheel.write(file.locate(), file)
    return folder


def variables():
    """This process's, less make's own, and less the paths that lead to tconv or to its entry point."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    kept = [path for path in paths if path and Path(path) not in (ROOT, ROOT / "tools" / "checkout")]
    others = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "WHEELS")}
    return others | {"PYTHONPATH": os.pathsep.join(kept)}


def make(python, checkout, *words):
    command = ["make", "--silent", f"PYTHON={python}", *words]
    return subprocess.run(command, cwd=checkout, env=variables(), text=True, capture_output=True)
