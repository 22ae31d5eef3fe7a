"""A checkout and a folder of wheels are enough, in a Python that has neither tconv nor a network."""

import re
import subprocess

import pytest

from tests.tools import bare
from tools.checkout.__main__ import NEEDED

PYPROJECT = (bare.ROOT / "pyproject.toml").read_text()
PROGRAM = """
import subprocess, sys
look_up = "import msgspec, pytimeparse2, torch; torch.compile(lambda x: x, backend='tconv')"
subprocess.run([sys.executable, "-c", look_up], check=True)
print(*sys.argv[1:])
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return bare.python(tmp_path_factory.mktemp("bare"))


@pytest.fixture
def checkout(tmp_path):
    return bare.checkout(tmp_path)


def test_the_stand_in_declares_what_pyproject_does():
    listed = re.search(r"^dependencies = \[(.*?)^\]", PYPROJECT, re.S | re.M)[1]
    assert set(re.findall(r'^ +"([\w-]+)', listed, re.M)) == {*NEEDED, "optuna"}
    declared = (bare.ROOT / "tools/checkout/tconv_checkout.dist-info/entry_points.txt").read_text()
    assert declared.replace("[", "[project.entry-points.") in PYPROJECT.replace('"', "")


@pytest.mark.parametrize("target", ["gpu-check", "gpu-check-all", "main-job"])
def test_a_missing_package_is_named_with_the_command_that_fetches_it(target, python, checkout):
    run = bare.make(python, checkout, target)
    assert run.returncode and "Traceback" not in run.stderr
    assert "tconv needs msgspec, pytimeparse2, which" in run.stderr
    assert "`pip download --only-binary=:all: -d .wheels msgspec pytimeparse2`" in run.stderr


def test_a_folder_without_the_right_wheels_is_refused(python, checkout, tmp_path):
    def refusal():
        run = bare.make(python, checkout, "gpu-check", f"WHEELS={tmp_path / 'wheels'}")
        assert run.returncode and "Traceback" not in run.stderr
        return run.stderr

    assert "wheels is not a folder of wheels" in refusal()
    wheels = bare.wheels(tmp_path / "wheels", "pytimeparse2")
    assert "tconv needs msgspec, which" in refusal()
    (wheels / "msgspec-0.18.6-cp38-cp38-win_amd64.whl").touch()
    assert "pip could not install the wheels" in refusal()


@pytest.mark.long
def test_wheels_give_what_is_missing_and_a_child_finds_the_backend(python, checkout, tmp_path):
    wheels = bare.wheels(tmp_path / "wheels", *bare.CARRIED, "packaging")
    (checkout / "program.py").write_text(PROGRAM)
    command = [python, "-m", "tools.checkout", "--wheels", wheels, "program", "--all", "folder"]
    assert subprocess.check_output(command, cwd=checkout, env=bare.variables(), text=True) == "--all folder\n"
    installed = {path.name.partition("-")[0] for path in checkout.glob(".packages/*.dist-info")}
    assert installed == set(bare.CARRIED)
