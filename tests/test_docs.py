import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_code_in_the_manual_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "sample.py").write_text(code)  # Triton reads a kernel's source from its file.
    assert "tconv" in runpy.run_path(str(path))
