import dataclasses
import json
import math
import shutil
from pathlib import Path

import pytest

from tconv.cache.entry import dump_export
from tconv.cache.key import Key
from tconv.cache.store import Store, open_store
from tconv.device import target
from tconv.kernels import default_choice
from tconv.tuning.entries import entry_for
from tests.kernels.contract import problems
from tests.oracle import Case

DATA = Path(__file__).parents[1] / "data"
CASE = Case((8, 16, 30, 30), (16, 4, 3, 3), padding=1, groups=4, dtype="bfloat16")
SM_90 = target("sm_90")


def entry(**changes):
    problem = problems(dataclasses.replace(CASE, **changes))[0]
    return entry_for(problem, SM_90, "estimated", default_choice(problem, SM_90), 8)._replace(bound_us=1.5)


def test_an_entry_is_one_file_that_reads_back(cache):
    Store(cache).put(entry())
    Store(cache).put(entry()._replace(trials=9))
    (path,) = (path for path in cache.rglob("*") if path.is_file())
    assert json.loads(path.read_text())["config"] == entry().config
    assert Store(cache).exact("sm_90", entry().key) == entry()._replace(trials=9)


def test_files_of_format_1_read_whole(tmp_path):
    shutil.copytree(DATA / "cache_v1", tmp_path / "cache")
    folder, exported = Store(tmp_path / "cache"), Store(DATA / "exported_v1.json")
    assert folder.entries() == exported.entries()
    for store in (folder, exported):
        estimated, measured = (store.exact(device, entry().key) for device in ("sm_90", "Fake GPU"))
        assert (estimated.kind, estimated.family, estimated.bound_us) == ("estimated", "gemm_gather", 1.5)
        assert estimated.config == {"block_m": 128, "block_n": 16, "block_k": 32, "warps": 4, "stages": 3}
        assert (measured.winner, measured.triton_us, measured.torch_us) == ("torch", 20.0, 10.0)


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


def test_neighbours_come_nearest_first(cache):
    for batch in (1, 8, 128):
        Store(cache).put(entry(input=(batch, 16, 30, 30)))
    near = Store(cache).neighbours("sm_90", entry(input=(50, 16, 29, 32)).key)
    assert [found.key.bucket.batch for found in near] == [128, 8, 1]


def test_a_gradient_in_another_layout_is_a_far_neighbour():
    dgrad = problems(CASE)[1]
    expanded = dgrad._replace(y=dgrad.y._replace(strides=(0, 0, 0, 0)))
    assert 1 < Key.of(dgrad).bucket.distance(Key.of(expanded).bucket) < math.inf


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:100], "not whole JSON"),
        (lambda text: '{"hello": 1}', 'no "format"'),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version is 2"),
        (lambda text: text.replace('"trials": 8', '"trials": "8"'), "trials is missing or of the wrong type"),
        (lambda text: text.replace('"batch": 8', '"batch": 0'), "out of range"),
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
    assert [path.parts[-3] for path in cache.rglob("*.json")] == ["-escape"]


def test_an_export_does_not_depend_on_the_order_of_its_entries():
    assert dump_export([entry(), entry(stride=2)]) == dump_export([entry(stride=2), entry()])


def test_a_file_that_is_no_export_and_a_missing_export_are_errors(tmp_path):
    with pytest.raises(ValueError, match="is not a folder or an exported cache"):
        open_store(str(DATA / "workload_v1.json"))
    with pytest.raises(ValueError, match=r"tuned\.json does not exist"):
        open_store(str(tmp_path / "tuned.json"))
