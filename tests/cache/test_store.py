import dataclasses
import json
import math
import os
from pathlib import Path

import pytest

from tconv.cache.entry import dump_export
from tconv.cache.store import Store, open_store
from tconv.hardware.device import target
from tconv.ops import task_of
from tconv.ops.conv.key import ConvKey
from tconv.tuning.entries import entry_for
from tests.kernels.contract import problems
from tests.oracle import Case
from tests.tasks import default_candidate

DATA = Path(__file__).parents[1] / "data"
CASE = Case((8, 16, 30, 30), (16, 4, 3, 3), padding=1, groups=4, dtype="bfloat16")
SM_90 = target("sm_90")


def entry(**changes):
    problem = problems(dataclasses.replace(CASE, **changes))[0]
    return entry_for(task_of(problem), SM_90, "estimated", default_candidate(problem, SM_90), 8)._replace(
        bound_us=1.5
    )


def test_an_entry_is_one_file_that_reads_back(cache):
    Store(cache).put(entry())
    Store(cache).put(entry()._replace(trials=9))
    (path,) = (path for path in cache.rglob("*") if path.is_file())
    assert json.loads(path.read_text())["config"] == entry().config
    assert Store(cache).exact("sm_90", entry().key) == entry()._replace(trials=9)


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "float16"},
        {"bias": False},
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2, "weight": (16, 8, 3, 3)},
        {"weight": (32, 4, 3, 3)},
        {"input": (8, 16, 14, 14)},
        {"layout": "contiguous"},
    ],
)
def test_another_problem_is_no_neighbour(changes, cache):
    Store(cache).put(entry())
    assert Store(cache).neighbours("sm_90", entry(**changes).key) == []


SEARCHED = entry()._replace(kind="measured", trials=48, cudnn_benchmark=False)


@pytest.mark.parametrize("keep", [Store.write, Store.remember])
@pytest.mark.parametrize(
    ("changes", "replaces"),
    [
        ({"triton_us": 9.0}, True),
        ({"cudnn_benchmark": True}, True),
        ({"trials": 2, "cudnn_benchmark": True}, False),
        ({"cudnn_enabled": False}, False),
        ({"cudnn_depthwise_kernel": "native"}, False),
        ({"revision": SEARCHED.revision + 1}, False),
        *(
            ({"versions": SEARCHED.versions | {name: "0.0.1"}}, False)
            for name in ("tconv", "torch", "triton")
        ),
    ],
)
def test_an_entry_replaces_only_one_of_its_environment_that_had_no_more_trials(
    changes, replaces, keep, cache
):
    store, new = Store(cache), SEARCHED._replace(**changes)
    for item in (SEARCHED, new, new):
        keep(store, item)
    assert new in store.entries() and (SEARCHED in store.entries()) != replaces
    assert len(list(cache.rglob("*.json"))) == (2 - replaces if keep is Store.write else 0)


def test_of_one_keys_entries_the_longest_search_with_these_libraries_comes_first(cache):
    foreign = SEARCHED._replace(trials=99, versions=SEARCHED.versions | {"torch": "1.0"})
    for item in (foreign, SEARCHED, raced := SEARCHED._replace(trials=2)):
        Store(cache).write(item)
    assert Store(cache).neighbours("sm_90", SEARCHED.key) == [SEARCHED, raced, foreign]


def test_neighbours_come_nearest_first(cache):
    for batch in (1, 8, 128):
        Store(cache).put(entry(input=(batch, 16, 30, 30)))
    near = Store(cache).neighbours("sm_90", entry(input=(50, 16, 29, 32)).key)
    assert [found.key.bucket.batch for found in near] == [128, 8, 1]


def test_a_gradient_in_another_layout_is_a_far_neighbour():
    dgrad = problems(CASE)[1]
    expanded = dgrad._replace(y=dgrad.y._replace(strides=(0, 0, 0, 0)))
    assert 1 < ConvKey.of(dgrad).distance(ConvKey.of(expanded)) < math.inf


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:100], "not whole JSON"),
        (lambda text: '{"hello": 1}', 'no "format"'),
        (lambda text: text.replace('"version": 2', '"version": 3'), "format version is 3"),
        (
            lambda text: text.replace('"trials": 8', '"trials": "8"'),
            r"Expected `int`, got `str` - at `\$.trials`",
        ),
        (lambda text: text.replace('"batch": 8', '"batch": 0'), "out of range"),
        (
            lambda text: text.replace('"bound_us": 1.5', '"bound_us": NaN'),
            r"Expected `float` >= 0.0 - at `\$.bound_us`",
        ),
        (lambda text: "[" * 100_000, "not whole JSON"),
        (lambda text: text + " " * 2**20, "larger than the limit of 1 MiB"),
    ],
)
def test_an_unreadable_entry_is_a_miss_with_one_warning_and_stays(damage, reason, cache):
    Store(cache).put(entry())
    (path,) = cache.rglob("*.json")
    path.write_text(damaged := damage(path.read_text()))
    store = Store(cache)
    with pytest.warns(UserWarning, match=reason) as caught:
        assert store.exact("sm_90", entry().key) is None
        store.put(entry())
        assert store.exact("sm_90", entry().key) == entry()
    assert len(caught) == 1
    assert path.read_text() == damaged


def test_an_unwritable_folder_means_memory_only(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "cache")
    with pytest.warns(UserWarning, match="stay in memory") as caught:
        store.put(entry())
        store.put(entry(stride=2))
    assert len(caught) == 1
    assert store.exact("sm_90", entry().key) == entry()


def test_a_device_name_is_not_a_path(cache):
    Store(cache).put(entry()._replace(device="../../escape"))
    Store(cache).put(entry()._replace(device="../escape"))
    assert [path.parts[-3][:8] for path in cache.rglob("*.json")] == ["-escape-"] * 2
    assert len(Store(cache).entries()) == 2


def test_an_export_does_not_depend_on_the_order_of_its_entries():
    assert dump_export([entry(), entry(stride=2)]) == dump_export([entry(stride=2), entry()])


def test_a_file_that_is_no_export_and_a_missing_export_are_errors(tmp_path):
    with pytest.raises(ValueError, match="is not a folder or an exported cache"):
        open_store(str(DATA / "workload_v1.json"))
    with pytest.raises(ValueError, match=r"tuned\.json does not exist"):
        open_store(str(tmp_path / "tuned.json"))


def test_a_bad_record_in_an_export_spoils_only_itself(tmp_path):
    document = json.loads(dump_export([entry()]))
    good = document["entries"][0]
    document["entries"] += [3, {"device": [], "problem": good["problem"]}, good | {"config": {"warps": "4"}}]
    (path := tmp_path / "tuned.json").write_text(json.dumps(document, indent=2), "utf-16", newline="\r\n")
    with pytest.warns(UserWarning, match="ignoring entry 2") as caught:
        store = Store(path)
        assert [store.exact("sm_90", entry().key)] == store.entries() == [entry()]
    assert len(caught) == 1


def test_a_pipe_among_the_entries_does_not_block(cache):
    Store(cache).put(entry())
    os.mkfifo(next(cache.glob("*/*")) / "pipe.json")
    with pytest.warns(UserWarning, match="not a plain file"):
        assert Store(cache).exact("sm_90", entry().key) == entry()


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("},\n{", "}, {", 1),
        lambda text: text.replace('"groups": ', '"groups":', 1),
        lambda text: text.replace(', "bucket"', ',\n"bucket"', 1),
        lambda text: json.dumps(json.loads(text), sort_keys=True),
    ],
)
def test_an_export_that_an_editor_has_saved_reads_the_same(edit, tmp_path):
    entries = [entry(), entry(dtype="float16"), entry(stride=2)]
    (path := tmp_path / "tuned.json").write_bytes(edit(dump_export(entries)).encode())
    assert [Store(path).exact("sm_90", item.key) for item in entries] == entries


def test_an_export_that_is_cut_short_or_newer_is_refused(tmp_path):
    text = dump_export([entry(), entry(stride=2)])
    for bad, reason in ((text[:-4], "not whole JSON"), (text.replace(": 2,", ": 3,", 1), "version is 3")):
        (path := tmp_path / "tuned.json").write_text(bad)
        with pytest.raises(ValueError, match=reason):
            Store(path)
