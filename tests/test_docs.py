import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run(code, folder):
    (path := folder / "sample.py").write_text(code)  # Triton reads a kernel's source from its file.
    return runpy.run_path(str(path))


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, "python"))
        if page != TUTORIAL
    ],
)
def test_code_in_the_manual_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "tconv" in run(code, tmp_path)


@pytest.mark.long
def test_the_tutorials_python_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    run("".join(blocks(TUTORIAL, "python")), tmp_path)
    assert capsys.readouterr().out == "".join(own for own in blocks(TUTORIAL, "text") if own[0] != "$")
    assert (tmp_path / "layers.json").exists()


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("results/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings]
