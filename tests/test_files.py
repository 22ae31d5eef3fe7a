"""Files as people keep them: behind links, with modes of their own, or not to be read or replaced."""

import json
import os
import re
import stat

import pytest
import torch

import tconv
from tconv.bench import report, tables
from tconv.cache.store import Store
from tests import commands
from tests.runtime.support import measured


@pytest.fixture
def raced(cache):
    Store(cache).write(measured())
    return Store(cache).entries()


def step():
    tconv.conv1d(torch.ones(1, 2, 9), torch.ones(2, 1, 3), groups=2)


def export(path):
    commands.tconv("cache", "export", path)


def record(path):
    with tconv.record(path):
        step()


@pytest.mark.parametrize("write", [export, record])
@pytest.mark.parametrize("name", ["real.json", "link.json"])
def test_a_writer_follows_a_link_and_keeps_the_mode(write, name, raced, tmp_path):
    (real := tmp_path / "real.json").touch()
    (link := tmp_path / "link.json").symlink_to(real.name)
    real.chmod(0o700)  # No umask gives a new file this mode.
    write(tmp_path / name)
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o700
    assert json.loads(real.read_text())["version"]


def test_a_pipe_is_never_replaced(raced, tmp_path):
    os.mkfifo(pipe := tmp_path / "bench.json")
    assert "a pipe or a device" in commands.tconv("cache", "export", pipe, status=2).stderr
    assert (
        "a pipe or a device" in commands.tconv("bench", "--device", "cpu", "--out", tmp_path, status=2).stderr
    )
    assert pipe.is_fifo()


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_folder_that_cannot_be_read_is_reported(depth, raced, cache, tmp_path, monkeypatch):
    locked, listdir = [cache, *sorted(cache.rglob("*"))][depth], os.listdir

    def refusing(folder):  # Root may read anything, so a mode would not do.
        if folder == locked:
            raise PermissionError(13, "Permission denied", str(folder))
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", refusing)
    message = f"cannot read {locked}: Permission denied"
    assert message in commands.tconv("cache", "show").stderr
    for command in (["export", tmp_path / "out.json"], ["merge", cache], ["diff", cache, cache], ["prune"]):
        assert message in commands.tconv("cache", *command, status=2).stderr


@pytest.mark.filterwarnings("error")
def test_an_export_whose_whole_numbers_all_have_a_point_reads_the_same(raced, tmp_path):
    export(path := tmp_path / "tuned.json")
    text = path.read_text()
    path.write_text(json.dumps(json.loads(text, parse_int=float)))
    assert Store(path).entries() == raced
    commands.tconv("cache", "export", again := tmp_path / "again.json", "--cache", path)
    assert again.read_text() == text


@pytest.mark.parametrize("field", ["input", "weight", "stride", "groups"])
@pytest.mark.parametrize("digits", [250, 4000, 5000])
def test_a_size_of_thousands_of_digits_is_refused_in_one_line(field, digits, tmp_path):
    layer = {"input": [1, 2, 9], "weight": [2, 1, 3], "groups": 2}
    layer[field] = "N" if field == "groups" else ["N"] if field == "stride" else [2, "N", "N"]
    (path := tmp_path / "layers.json").write_text(json.dumps([layer]).replace('"N"', "8" * digits))
    (line,) = commands.tconv("inspect", path, status=2).stderr.splitlines()
    assert len(line) < 600


@pytest.mark.parametrize(
    "name", ["__init__", "_a_", "a.__b__.c", "~~a~~", "$a$", "&amp;", "a+-b", "*a*", "[a](b)", "a_b"]
)
def test_a_name_stays_literal_in_markdown(name):
    markdown_it = pytest.importorskip("markdown_it")
    page = report.markdown_table(tables.Table("title", ["name"], [[name]], []))
    (cell,) = markdown_it.MarkdownIt().enable(["table", "strikethrough"]).parse(page)[-5].children
    assert cell.content == name and not re.search(r"(?<!\\)\$", page)
