"""Whatever tconv writes it reads, and a write that fails names its file and loses nothing."""

import contextlib
import errno
import json
import math
import re
import resource
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tconv
from tconv.bench import files, roofline
from tconv.cache import crashes
from tconv.cache import entry as entries
from tconv.cache.store import Store
from tconv.ops.conv.key import ConvKey
from tconv.workloads import workload
from tests import commands

DATA = Path(__file__).parent / "data"
EXPORT, RUN = DATA / "exported_v2.json", DATA / "bench_v1.json"
ENTRY = Store(EXPORT).entries()[0]


@contextlib.contextmanager
def room_for(size):
    """No file grows past this size."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def record(path, paths=("a",), lengths=(9,), dilations=(1,)):
    """Records a layer at each of these module paths, and returns the warnings."""
    model = nn.Sequential()
    for name in paths:
        model.add_module(name, nn.Conv1d(2, 2, 1, groups=2))
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        with tconv.record(path):
            for dilation in dilations:
                for layer in model:
                    layer.dilation = (dilation,)
                for length in lengths:
                    model(torch.ones(1, 2, length))
    return [str(warning.message) for warning in caught]


def keys_in(*paths):
    return {ConvKey.of(layer.problem("forward")) for layer in workload.read_all(paths)}


@pytest.mark.parametrize(
    ("step", "modules", "file_count", "warning"),
    [
        ({"paths": ["a", "b"], "lengths": range(9, 40)}, 2, 1, None),
        ({"paths": [letter * 2000 for letter in "abc"]}, 1, 1, "all but each layer's first module path"),
        ({"paths": ["\u00e9" * 1000]}, 0, 1, "left out the modules' paths"),
        ({"dilations": range(1, 20)}, 1, 2, r"give `tconv tune` .*layers\.more1\.json too"),
    ],
    ids=["lengths", "many paths", "one long path", "many buckets"],
)
def test_a_record_past_the_size_limit_keeps_every_key(
    step, modules, file_count, warning, tmp_path, monkeypatch
):
    assert record(tmp_path / "whole.json", **step) == []
    wanted = keys_in(tmp_path / "whole.json")
    (mine := tmp_path / "layers.more.json").write_text("mine")
    monkeypatch.setattr(workload, "MOST_BYTES", 4096)
    said = record(tmp_path / "layers.json", **step)
    written = sorted(set(tmp_path.glob("layers*")) - {mine})
    assert (keys_in(*written), len(written), mine.read_text()) == (wanted, file_count, "mine")
    assert {len(layer.modules) for layer in workload.read_all(written)} == {modules}
    assert [bool(re.search(warning, message)) for message in said] == [True] * bool(warning)


@pytest.mark.parametrize(("count", "sizes"), [(3, [3]), (4, [3, 1]), (7, [3, 3, 1])])
def test_a_record_of_too_many_buckets_goes_on_in_further_files(count, sizes, tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "MOST_LAYERS", 3)
    assert len(record(tmp_path / "layers.json", dilations=range(1, count + 1))) == len(sizes) - 1
    written = sorted(tmp_path.glob("layers*"), key=lambda path: len(path.name))
    assert ([len(workload.read(path)) for path in written], len(keys_in(*written))) == (sizes, count)


def test_the_record_of_a_block_that_raises_is_readable_too(tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "MOST_BYTES", 4096)
    with (
        pytest.warns(UserWarning, match="so far"),
        pytest.raises(KeyError),
        tconv.record(tmp_path / "a.json"),
    ):
        for length in range(9, 40):
            F.conv1d(torch.ones(1, 2, length), torch.ones(2, 1, 3), groups=2)
        raise KeyError
    assert len(workload.read(tmp_path / "a.json")) == 3


def test_a_layer_that_the_reader_would_refuse_does_not_spoil_the_record(tmp_path, monkeypatch):
    monkeypatch.setattr("tconv.runtime.fields.MOST_ELEMENTS", 100)
    (said,) = record(path := tmp_path / "layers.json", lengths=(9, 90))
    assert "left out depthwise_c2_k1_s1_i90" in said
    assert [layer.name for layer in workload.read(path)] == ["depthwise_c2_k1_s1_i9"]


def test_an_entry_with_a_huge_note_reads_back(cache):
    Store(cache).write(ENTRY._replace(note="ptxas says " * 2**17))
    (entry,) = Store(cache).entries()
    assert entry.note.startswith("ptxas says") and entry._replace(note=None) == ENTRY


@pytest.mark.parametrize(
    "change",
    [{"triton_us": math.inf}, {"noise_us": math.nan}, {"config": {"warps": 2**64}}, {"family": "f" * 2**20}],
    ids=lambda change: next(iter(change)),
)
def test_an_entry_that_would_not_read_back_stays_in_memory(change, cache):
    (store := Store(cache)).write(ENTRY)
    with pytest.warns(UserWarning, match=r"cannot write .*\.json, since tconv could not read it back"):
        store.put(odd := ENTRY._replace(**change))
    assert odd in store.entries() and Store(cache).entries() == [ENTRY]


def test_an_export_past_the_limit_is_not_written(cache, tmp_path, monkeypatch):
    commands.tconv("cache", "merge", EXPORT)
    monkeypatch.setitem(entries._MOST_BYTES, entries.EXPORT_FORMAT, 4096)
    entries.write_export(path := tmp_path / "tuned.json", [ENTRY])
    assert f"cannot write {path}" in commands.tconv("cache", "export", path, status=2).stderr
    assert Store(path).entries() == [ENTRY]


@pytest.mark.parametrize("value", ["[],", "{},", "0,", '"ab",', "[", "        [],\n"])
@pytest.mark.parametrize("reader", ["export", "run", "journal"])
def test_millions_of_small_values_are_refused_before_they_are_parsed(reader, value, tmp_path, monkeypatch):
    start = {
        "export": '{"format": "tconv-cache", "version": 2, "entries": [',
        "run": '{"format": "tconv-bench", "version": 1, "rows": [',
        "journal": '{"op_code": [',
    }[reader]
    value = value.rstrip() if reader == "journal" else value
    (path := tmp_path / "a.json").write_text(start + value * 2**20 + "0]}\n")
    read = {
        "export": Store,
        "run": files.read,
        "journal": lambda path: tconv.tuning.search([{"a": 1}], len, trials=1, storage=path),
    }[reader]
    monkeypatch.setattr(json, "loads", lambda *_, **__: pytest.fail("it was parsed"))
    with pytest.raises(tconv.errors.ArgumentError, match=r"a\.json.*past the limit of \d+ values"):
        read(path)


@pytest.mark.parametrize("name", ["exported_v1_fresh.json", "exported_v2.json", "bench_v1.json"])
def test_real_files_keep_to_the_limit_on_values_at_any_size(name, tmp_path, monkeypatch):
    monkeypatch.setattr("tconv.files._FEW_VALUES", 0)
    (path := tmp_path / name).write_text(json.dumps(json.loads((DATA / name).read_text()), separators=",:"))
    read = files.read if "bench" in name else lambda path: Store(path).entries()
    assert read(path) == read(DATA / name)


@pytest.mark.parametrize("writer", ["record", "export", "entry", "report"])
def test_a_full_disk_names_the_file_and_keeps_the_earlier_one(writer, cache, tmp_path, monkeypatch):
    monkeypatch.setattr("tconv.bench.report.can_plot", lambda: False)
    write = {
        "record": lambda: record(tmp_path / "layers.json"),
        "export": lambda: entries.write_export(tmp_path / "tuned.json", [ENTRY]),
        "entry": lambda: Store(cache).write(ENTRY),
        "report": lambda: tconv.bench.report.write(files.read(RUN), tmp_path / "bench.md"),
    }[writer]
    write()
    (path,) = before = contents(tmp_path)
    with pytest.raises(OSError) as caught, room_for(20):
        write()
    assert (caught.value.errno, caught.value.filename, contents(tmp_path)) == (errno.EFBIG, str(path), before)


def test_a_crash_note_that_cannot_be_written_is_named(cache, caplog):
    with room_for(5):
        written = crashes.note(Store(cache), ENTRY.device, ENTRY.key, "a kernel", "it crashed")
    assert written is None and re.search(r"File too large.*crash-\w+\.txt", caplog.text)


@pytest.mark.parametrize("room", range(0, 1600, 100))
def test_a_journal_on_a_full_disk_is_named_and_resumes(room, tmp_path):
    def search(trials):
        candidates = [{"a": number} for number in range(12)]
        return tconv.tuning.search(candidates, lambda config: config["a"] + 1, trials=trials, storage=path)

    path = tmp_path / "study.log"
    search(2)
    before = path.read_bytes()
    with pytest.raises(OSError, match=r"study\.log"), room_for(len(before) + room):
        search(12)
    assert path.read_bytes().startswith(before) and path.read_bytes().endswith(b"}\n")
    values = [trial.value for trial in search(12).study.trials if trial.value]
    assert sorted(values) == list(range(1, 13)), "no config is blamed for the disk"


@pytest.mark.parametrize("room", [-10, 0, 2, 100])
def test_a_run_on_a_full_disk_is_named_and_keeps_its_rows(room, tmp_path):
    results, path = files.read(RUN), tmp_path / "bench.json"
    with (
        files.saving(results, path) as save,
        pytest.raises(OSError, match=r"bench\.json"),
        room_for(path.stat().st_size + room),
    ):
        save(results.rows[0])
    assert files.read(path) == results


@pytest.mark.parametrize("change", [{"floor_us": math.nan}, {"name": "n" * 2**20}], ids=["value", "size"])
def test_a_row_that_would_spoil_the_run_is_not_written(change, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_BYTES", 2**20)
    results, path = files.read(RUN), tmp_path / "bench.json"
    with files.saving(results, path) as save, pytest.raises(OSError, match=r"bench\.json, since tconv could"):
        save(results.rows[0]._replace(**change))
    assert files.read(path) == results


def test_bench_adds_each_row_to_one_file_that_is_always_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("tconv.bench.report.can_plot", lambda: False)
    monkeypatch.setattr(roofline, "_SIZES", {False: (2**12, 16)})
    layer = {"input": [1, 2, 9], "weight": [2, 1, 3], "groups": 2, "dtype": "float32"}
    (layers := tmp_path / "layers.json").write_text(json.dumps(layer))
    path, seen, row_json = tmp_path / "bench.json", [], files.row_json
    with contextlib.ExitStack() as held:

        def watch(row):
            # A file that was replaced would stay as it was when it was opened.
            first = seen[0][0] if seen else held.enter_context(path.open())
            first.seek(0)
            seen.append((first, len(json.load(first)["rows"])))
            return row_json(row)

        monkeypatch.setattr(files, "row_json", watch)
        commands.tconv("bench", layers, "--device", "cpu", "--out", tmp_path)
    assert ([count for _, count in seen], len(files.read(path).rows)) == ([0, 1, 2, 3], 4)


def test_a_report_never_replaces_its_run(tmp_path):
    (path := tmp_path / "run.md").write_bytes(RUN.read_bytes())
    assert "would replace the run" in commands.tconv("bench", "--render", path, status=2).stderr
    assert path.read_bytes() == RUN.read_bytes()
