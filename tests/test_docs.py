"""Runs every code block of the manual, as a reader would, and follows its links."""

import ast
import inspect
import json
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tconv.workloads import workload

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs" / "tutorial.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_DIAGRAMS = ("architecture.md", "kernels.md")

# The `layers.json` of a reference page, whose reader has recorded one.
LAYER = {"input": [2, 8, 8, 8], "weight": [8, 1, 3, 3], "padding": 1, "groups": 8, "passes": ["forward"]}
# The `finetune.py` of a reader who uses a library of kernels.
FINETUNE = "from tests.adoption import library; library.served(library.twice)"
# Only a GPU races and searches. The README has three of the commands of adopt.md.
MARKS = {"README.md": [pytest.mark.cuda], "adopt.md": [pytest.mark.cuda, pytest.mark.slow]}


class Block(NamedTuple):
    kind: str
    text: str


def blocks(page):
    """A `text` block is a list of signatures, the output of the Python before it, or a diagram."""
    found = []
    for _, kind, text in re.findall(r"^( *)```(.*?)\n(.*?)^\1```$", page.read_text(), re.DOTALL | re.M):
        if kind == "text" and re.match(r"tconv\.[\w.]+\(", text):
            kind = "signatures"
        elif kind == "text" and page == TUTORIAL and found[-1].kind == "python":
            kind = "output"
        elif kind == "text" and page.name in PAGES_WITH_DIAGRAMS and not re.search(r"^\$ ", text, re.M):
            kind = "diagram"
        found.append(Block(kind, text))
    return found


def each(kind, but=None):
    return [
        pytest.param(
            block.text,
            id=f"{page.name}-{number}",
            marks=[pytest.mark.long] * ("torch.compile(" in block.text),
        )
        for page in PAGES
        for number, block in enumerate(blocks(page))
        if block.kind == kind and page != but
    ]


def commands(block):
    """Each line of a shell block, with the output that a `console` block shows for it."""
    if block.kind == "console":
        return [tuple(part.split("\n", 1)) for part in re.split(r"^\$ ", block.text, flags=re.M)[1:]]
    return [(line, None) for line in block.text.splitlines()] if block.kind == "sh" else []


def is_for_the_checkout(command):
    """These install tconv or run its tests, so a test can only look at them."""
    return command.split()[0] in ("pip", "make", ".ci/run")


def run_python(code, folder, names=None):
    """Saves the block under the name in its first comment, if any. Triton reads a kernel from its file."""
    named = re.match(r"# (\w+\.py)\n", code)
    (path := folder / (named[1] if named else "sample.py")).write_text(code)
    return runpy.run_path(str(path), names)


def run_command(command, folder):
    """Gives the standard output. A search gets two trials, and the benchmark the CPU."""
    if "--trials" not in command:
        command = command.replace("tconv tune ", "tconv tune --trials 2 ")
    if "--render" not in command:
        command = command.replace("tconv bench ", "tconv bench --device cpu ")
    python = shlex.quote(sys.executable)
    script = f'python() {{ {python} "$@"; }}; tconv() {{ python -m tconv "$@"; }}; {command}'
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        ["bash", "-c", script],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout.replace(str(folder), "...")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_of_a_kind_that_is_tested(page):
    found = blocks(page)
    assert {block.kind for block in found} <= {
        "python",
        "output",
        "sh",
        "console",
        "json",
        "signatures",
        "diagram",
    }
    assert 2 * len(found) == page.read_text().count("```")


@pytest.mark.parametrize("code", each("python", but=TUTORIAL))
def test_python_runs_by_itself(code, folder):
    assert "tconv" in run_python(code, folder)


@pytest.mark.long
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.name, ()))
        for page in PAGES
        if any(not is_for_the_checkout(line) for block in blocks(page) for line, _ in commands(block))
    ],
)
def test_a_pages_steps_work_in_order_and_print_what_it_shows(page, folder, capsys):
    if page not in (README, TUTORIAL):  # The reader of those two has nothing else at hand.
        (folder / "layers.json").write_text(json.dumps(LAYER))
    (folder / "finetune.py").write_text(FINETUNE)
    names, printed = {}, ""
    for block in blocks(page):
        if block.kind == "python":
            names = run_python(block.text, folder, names)
            printed = capsys.readouterr().out
        elif block.kind == "output":
            assert printed == block.text
        for command, shown in commands(block):
            if not is_for_the_checkout(command):
                output = run_command(command, folder)
                # The folder's path moves the line breaks.
                assert shown is None or output.split() == shown.split()


WAYS_IN = {
    "eager": "tconv.convert(model)",
    "converted and compiled": "tconv.convert(model); model = torch.compile(model)",
    "tconv's compiler": 'model = torch.compile(model, backend="tconv")',
}
LAYOUTS = {
    "NCHW": "",
    "channels-last": "batch = batch.to(memory_format=torch.channels_last); "
    "model.to(memory_format=torch.channels_last); ",
}
LAST_STEP = """
with tconv.explain() as report:
    model(batch).square().mean().backward()
print(*(f"{row.pass_}: {row.kernel.partition('_')[0]}, {row.reason}" for row in report.rows), sep="\\n")
"""


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("way", "layout"),
    [
        # Only in the long ones does the compiler change the layout.
        pytest.param(
            way, layout, marks=pytest.mark.long if way != "eager" and layout == "NCHW" else pytest.mark.slow
        )
        for way in WAYS_IN
        for layout in LAYOUTS
    ],
)
def test_the_readmes_recipe_ends_with_kernels_serving_from_the_file(way, layout, folder):
    _, code, recipe, _ = blocks(README)
    assert "tconv.convert(model)" in code.text
    # Layers this wide have Inductor run an NCHW model channels-last.
    text = code.text.replace("nn.Conv2d(3, 16, 1)", "nn.Conv2d(3, 72, 1), nn.Conv2d(72, 16, 1)")
    text = text.replace("tconv.convert(model)", LAYOUTS[layout] + WAYS_IN[way])
    (folder / "train.py").write_text(text + LAST_STEP)
    *_, deployed = [run_command(command, folder) for command, _ in commands(recipe)]
    assert [line.partition(";")[0] for line in deployed.splitlines()[-3:]] == [
        f"{name}: depthwise, measured entry" for name in ("forward", "input_grad", "weight_grad")
    ]


def test_the_causes_in_the_troubleshooting_table_are_worded_as_in_the_code():
    source = re.sub(r"""["']\s*\n\s*f?["']""", "", "".join(map(Path.read_text, ROOT.glob("tconv/**/*.py"))))
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.M)
    phrases = [part for row in rows for cause in row.split("`")[1::2] for part in cause.split("...")]
    assert len(rows) > 15 and [phrase for phrase in phrases if phrase not in source] == []


@pytest.mark.parametrize("text", each("sh"))
def test_commands_for_the_checkout_name_what_it_has(text):
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.M)
    for command in filter(is_for_the_checkout, text.splitlines()):
        program, *words = shlex.split(command, comments=True)
        if program == "make":
            assert set(words) <= set(targets)
        elif program == "pip":
            assert words == ["install", "."]
        else:
            assert os.access(ROOT / program, os.X_OK)


@pytest.mark.parametrize("text", each("json"))
def test_workloads_are_read(text, folder):
    (path := folder / "layers.json").write_text(text)
    assert len(workload.read(path)) == len(json.loads(text))


@pytest.mark.parametrize("text", each("signatures"))
def test_signatures_are_the_codes(text):
    for line in re.split(r"\n(?=\S)", text.strip()):
        name, shown = line.split("(", 1)
        signature = inspect.signature(pkgutil.resolve_name(name))
        bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
        arguments = ast.parse(f"def f({shown}: ...").body[0].args
        assert f"({ast.unparse(arguments)})" == str(inspect.Signature(bare))


@pytest.mark.parametrize(
    "page",
    [*PAGES, *sorted(ROOT.glob("results/*.md")), *sorted(ROOT.glob("tools/*/README.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    prose = re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings]
