import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import tconv

ROOT = Path(__file__).parents[1]
METADATA = f"tconv-{tconv.__version__}.dist-info"

WITHOUT_TRITON = """
import sys

sys.modules["triton"] = None  # Importing it now fails, and looking for it finds nothing.

import torch, torch.nn.functional as F, tconv

for name in ("conv2d", "conv_transpose2d"):
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 4, 6, 6), (4, 2, 3, 3), (4,))]
    ours = getattr(tconv, name)(*leaves, stride=2, groups=2, activation="silu")
    theirs = F.silu(getattr(F, name)(*leaves, stride=2, groups=2))
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), leaves)] for y in (ours, theirs)))

with tconv.options(backend="triton"):
    try:
        tconv.conv2d(*leaves, groups=2)
    except RuntimeError as error:
        print(error)
"""


def run(*command, cwd):
    """Standard output. The command finds the checkout only if it runs there."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_checkout(folder):
    """A build writes beside its source, and would pack whatever an earlier one left there."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv", "gpu-check")
    return shutil.copytree(ROOT, folder / "source", ignore=ignored)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = copy_of_checkout(tmp_path_factory.mktemp("wheel"))
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


@pytest.fixture
def git_url(tmp_path):
    source = copy_of_checkout(tmp_path)
    settings = ("-c", "user.name=tconv", "-c", "user.email=tconv@example.org", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "A copy to install"]):
        run("git", *settings, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def test_a_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("tconv/**/*.py")}
    metadata = {name for name in names if name.startswith(f"{METADATA}/")}
    assert names - metadata == modules | {
        "tconv/py.typed",
        "tconv/compiler/launching.h",
        "tconv/workloads/builtin_workload.json",
        "tconv/ops/causal/layers.json",
    }
    assert any(name.endswith("/LICENSE") for name in metadata)


def test_the_fallback_and_its_gradients_need_no_triton():
    assert "cannot serve a machine without Triton" in run(sys.executable, "-c", WITHOUT_TRITON, cwd=ROOT)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_a_new_environment_gets_only_tconv_and_can_tune(origin, request, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python, (packages,) = home / "bin" / "python", home.glob("lib/*/site-packages")
    # Borrows pip and the dependencies. Their own .pth files are not read, so an editable tconv stays out.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    before = {*packages.iterdir(), *python.parent.iterdir()}

    flags = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")
    run(python, "-m", "pip", "install", *flags, request.getfixturevalue(origin), cwd=home)
    added = {*packages.iterdir(), *python.parent.iterdir()} - before
    assert added == {packages / "tconv", packages / METADATA, python.parent / "tconv"}
    found = run(python, "-c", "import tconv; print(tconv.__file__)", cwd=home)
    assert Path(found.strip()).samefile(packages / "tconv" / "__init__.py")

    rows = json.loads(run(python.parent / "tconv", "tune", "--trials", "1", "--json", cwd=home))
    assert len(rows) == 9 and all(row["config"] and row["trials"] >= 1 for row in rows)
