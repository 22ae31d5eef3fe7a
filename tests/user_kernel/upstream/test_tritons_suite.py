"""Triton's own tests of its autotuner, from the checkout that TRITON_CHECKOUT names."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.cuda]


def test_tritons_tests_of_its_autotuner_pass(decorator, checkout, tmp_path):
    path = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    words = [
        *("-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={tmp_path / 'report.xml'}"),
        *("-p", "tests.user_kernel.upstream.plugin", f"--decorator={decorator}"),
        checkout / "test" / "unit" / "runtime" / "test_autotuner.py",
    ]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    assert subprocess.call([sys.executable, "-m", "pytest", *words], cwd=tmp_path, env=environment) == 0
    cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
    assert sum(case.find("skipped") is None for case in cases) >= 10
