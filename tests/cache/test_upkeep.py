"""`tconv cache export`, `merge` and `prune`."""

import itertools
import json
import os
import threading

import pytest

from tconv.cache import store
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
        (measured(trials=1), measured(trials=99, winner="torch", family=None, revision=None, config=None)),
        (measured(cudnn_benchmark=True), measured(cudnn_benchmark=False, triton_us=1.0)),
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


@pytest.mark.parametrize(
    "foreign",
    [measured(versions=OLD), measured(cudnn_enabled=False), measured(revision=entry().revision + 1)],
    ids=["libraries", "switches", "revision"],
)
@pytest.mark.parametrize("trials", [1, 48])
def test_a_merge_and_an_export_keep_the_entry_of_each_environment(foreign, trials, cache, tmp_path):
    ours = measured(trials=trials, cudnn_benchmark=True)
    foreign = foreign._replace(cudnn_benchmark=True)
    (file := tmp_path / "tuned.json").write_text(dump_export([foreign]))
    tconv("cache", "export", file, "--cache", folder_of(cache, ours))
    assert "Merged 1 of 2 entries" in tconv("cache", "merge", file).stdout
    assert dump_export(Store(cache).entries()) == file.read_text() == dump_export([ours, foreign])


def test_an_export_adds_to_its_file_unless_it_is_to_replace_it(cache, tmp_path):
    theirs, ours = measured(device="A100"), measured(device="H100")
    (file := tmp_path / "tuned.json").write_text(dump_export([theirs, ours._replace(triton_us=4.0)]))
    folder_of(cache, ours)
    for _ in range(2):
        assert "which keeps 1 of its own" in tconv("cache", "export", file).stdout
        assert file.read_text() == dump_export([theirs, ours])
    tconv("cache", "export", file, "--replace")
    assert file.read_text() == dump_export([ours])


def test_an_exported_race_does_not_take_the_place_of_a_search(cache, tmp_path):
    (file := tmp_path / "tuned.json").write_text(text := dump_export([measured(trials=48)]))
    tconv("cache", "export", file, "--cache", folder_of(cache, measured(trials=2)))
    assert file.read_text() == text


def test_an_export_leaves_a_file_alone_that_has_an_entry_which_it_cannot_read(cache, tmp_path):
    document = json.loads(dump_export([measured(device="A100")] * 2))
    document["entries"][1]["subject"] = "attention"
    (file := tmp_path / "tuned.json").write_text(text := json.dumps(document))
    folder_of(cache, measured())
    assert "its entry 2 cannot be read" in tconv("cache", "export", file, status=2).stderr
    assert file.read_text() == text
    tconv("cache", "export", file, "--replace")
    assert Store(file).entries() == [measured()]


def test_a_later_releases_fields_pass_through_a_merge_and_an_export(cache, tmp_path):
    document = json.loads(dump_export([measured(device="A100")]))
    (record := document["entries"][0])["power"] = {"watts": [300, 1.5]}
    (file := tmp_path / "tuned.json").write_text(json.dumps(document))
    tconv("cache", "export", file, "--cache", folder_of(tmp_path / "ours", measured(device="H100")))
    tconv("cache", "merge", file)
    tconv("cache", "export", again := tmp_path / "again.json")
    assert [json.loads(path.read_text())["entries"][0] for path in (file, again)] == [record] * 2


def test_an_export_says_how_many_of_its_entries_are_estimates(tmp_path):
    def said(name, item):
        folder = folder_of(tmp_path / item.kind, item)
        return tconv("cache", "export", tmp_path / name, "--cache", folder).stderr

    assert said("measured.json", measured(device="H100")) == ""
    assert "All its entries are estimates" in said("estimated.json", entry())
    assert "1 of its entries are estimates" in said("measured.json", entry())


def test_prune_keeps_a_journal_while_one_of_its_keys_entries_stays(cache):
    journal = Store(cache).stem("sm_90", entry().key).with_suffix(".0123456789ab.log")
    journal.parent.mkdir(parents=True)
    journal.touch()
    tconv("cache", "prune", "--stale", "--cache", folder_of(cache, measured(versions=OLD), measured()))
    assert (Store(cache).entries(), journal.exists()) == ([measured()], True)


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


def test_a_failed_search_replaces_no_entry_that_has_a_config(tmp_path):
    failed = measured(winner="torch", family=None, revision=None, config=None)
    tconv(
        "cache", "export", file := tmp_path / "tuned.json", "--cache", folder_of(tmp_path / "a", measured())
    )
    tconv("cache", "export", file, "--cache", folder_of(tmp_path / "b", failed))
    assert Store(file).entries() == [measured()]
    assert measured() in Store(folder_of(tmp_path / "a", failed)).entries()


def test_a_race_does_not_replace_a_search_that_is_stored_while_it_writes(tmp_path, monkeypatch):
    searched, write = measured(trials=48), store.write_entry
    other = threading.Thread(target=Store(tmp_path).write, args=[searched])

    def slowly(path, entry):
        if entry != searched:
            other.start()
            other.join(0.2)
        write(path, entry)

    monkeypatch.setattr(store, "write_entry", slowly)
    Store(tmp_path).write(measured(trials=2))
    other.join()
    assert Store(tmp_path).entries() == [searched]
