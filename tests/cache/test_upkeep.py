"""`tconv cache export`, `merge` and `prune`."""

import itertools
import os

import pytest

from tconv.cache.entry import dump_export
from tconv.cache.store import Store
from tests.cache.test_store import entry
from tests.commands import rows, tconv

OLD = {"tconv": "0.0.1", "torch": "1.0", "triton": "1.0"}


def measured(**changes):
    return entry()._replace(kind="measured", bound_us=None, triton_us=5.0, torch_us=9.0)._replace(**changes)


def folder_of(path, *entries):
    for item in entries:
        Store(path).write(item)
    return path


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (measured(trials=1), entry()._replace(trials=99)),
        (measured(trials=1), measured(versions=OLD)),
        (measured(trials=48), measured(trials=2, triton_us=1.0)),
        (measured(triton_us=4.0), measured()),
    ],
)
def test_a_merge_keeps_the_better_entry_in_any_order(better, worse, tmp_path):
    for number, (held, *added) in enumerate(itertools.permutations([better, worse, worse])):
        sources = [folder_of(tmp_path / f"source {number} {n}", item) for n, item in enumerate(added)]
        target = folder_of(tmp_path / f"target {number}", held)
        tconv("cache", "merge", *sources, "--cache", target)
        assert Store(target).entries() == [better]


def test_a_merge_keeps_devices_apart_and_survives_an_export(cache, tmp_path):
    entries = [measured(device="A100 80GB"), measured(device="A100-80GB", trials=1), entry()]
    (exported := tmp_path / "theirs.json").write_text(dump_export(entries[:1]))
    command = ("cache", "merge", exported, folder_of(tmp_path / "ours", *entries[1:]))
    assert "Merged 3 of 3 entries" in tconv(*command).stdout
    assert "Merged 0 of 3 entries" in tconv(*command).stdout
    tconv("cache", "export", exported)
    assert Store(cache).entries() == Store(exported).entries() == entries
    assert exported.read_text() == dump_export(entries[::-1])
    assert rows("cache", "show") == rows("cache", "show", "--cache", exported)


def test_a_bad_source_merges_nothing(cache, tmp_path):
    tconv("cache", "merge", folder_of(tmp_path / "good", entry()), tmp_path / "missing", status=2)
    assert not cache.exists()


def test_prune_removes_only_what_no_release_can_use(cache):
    kept = [
        entry(),
        entry(stride=2)._replace(versions=OLD),
        entry(stride=3)._replace(family="new", versions={**entry().versions, "tconv": "99.0"}),
    ]
    retired, store = entry(stride=4)._replace(revision=-1), Store(folder_of(cache, *kept))
    study = store.stem("sm_90", retired.key).with_suffix(".0123456789ab.log")
    study.parent.mkdir()
    study.touch()
    store.write(retired)
    shelf = store.stem("sm_90", entry().key).parent
    staying = {
        "notes.json": "{",
        f"n1-{'a' * 12}.json": '{"format": "tconv-cache-entry", "version": 2}',
        f"n2-{'a' * 12}.json": "[]",
        f".{'a' * 32}.tmp": "{",
    }
    for name, text in (staying | {f"n4-{'a' * 12}.json": "{", f".{'b' * 32}.tmp": "{"}).items():
        (shelf / name).write_text(text)
    os.utime(shelf / f".{'b' * 32}.tmp", (0, 0))

    before = set(cache.rglob("*"))
    assert "Would remove 4 files" in tconv("cache", "prune", "--dry-run").stdout
    assert set(cache.rglob("*")) == before
    assert "Removed 4 files" in tconv("cache", "prune").stdout
    assert not study.parent.exists()
    shown = tconv("cache", "show")
    assert ("3 entries" in shown.stdout, shown.stderr.count("\n")) == (True, 3)
    assert "Removed 2 files" in tconv("cache", "prune", "--stale").stdout
    assert {path.name for path in shelf.iterdir()} > staying.keys()
    assert len(rows("cache", "show")) == 1
