"""The files that earlier releases stored open whole, and their kernels serve."""

import shutil
from pathlib import Path

import pytest

import tconv
from tconv.cache.entry import dump_export
from tconv.cache.store import Store
from tconv.ops.conv.key import ConvKey
from tests import commands
from tests.kernels.contract import CASES, problems
from tests.oracle import Case, check
from tests.runtime.support import CARD, Times, decide, rename_card
from tests.tasks import default_candidate

DATA = Path(__file__).parents[1] / "data"
# The exports hold these cases, and the folders the first. No entry has its pass's default config.
STORED = [
    "depthwise_3x3",
    "depthwise_causal",
    "aligned_rows",
    "large_filter",
    "tiny_plane",
    "narrow_groups",
    "unet",
]
RELEASED = CARD._replace(name="Fake GPU")
"""The card that the files name."""
STALE = Case((8, 16, 30, 30), (16, 4, 3, 3), padding=1, groups=4, dtype="bfloat16")


def copied(name, folder):
    return (shutil.copytree if (DATA / name).is_dir() else shutil.copy)(DATA / name, folder / name)


def assert_serves(entry, candidate, problem):
    assert (candidate.family.name, candidate.family.revision) == (entry.family, entry.revision)
    assert entry.config.items() <= candidate.config.items()
    assert candidate != default_candidate(problem, RELEASED)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("cache_v1_fresh", STORED[:1]),
        ("cache_v2", STORED[:1]),
        pytest.param("exported_v1_fresh.json", STORED, marks=pytest.mark.long),
        pytest.param("exported_v2.json", STORED, marks=pytest.mark.long),
    ],
)
def test_every_stored_kernel_serves(name, cases, simulator, launched, tmp_path, monkeypatch):
    rename_card(monkeypatch, RELEASED.name)
    times = Times(monkeypatch)
    path = copied(name, tmp_path)
    entries = {entry.key: entry for entry in Store(path).entries()}
    assert len(entries) == 3 * len(cases)
    with tconv.options(cache=path, on_miss="error"):
        for case in cases:
            check(CASES[case], "cuda")
    served = {ConvKey.of(plan.problem): plan for plan in launched}
    for key, entry in entries.items():
        assert_serves(entry, served[key].candidate, served[key].problem)
    assert not times.timed


@pytest.mark.parametrize("name", ["exported_v1_fresh.json", "exported_v2.json"])
def test_every_exported_entry_is_selected(name):
    entries = {entry.key: entry for entry in Store(DATA / name).entries()}
    for case in STORED:
        for problem in problems(CASES[case]):
            decision = decide(problem, RELEASED, cache=str(DATA / name), on_miss="error")
            assert_serves(entries.pop(ConvKey.of(problem)), decision.candidate, problem)
    assert not entries


@pytest.mark.parametrize("objective", ["auto", "device"])
def test_format_1_keeps_its_winner_through_a_merge_and_an_export(objective, tmp_path):
    """Its kernels save 6 us, which a device time would have to exceed."""
    commands.tconv("cache", "merge", DATA / "exported_v1_fresh.json")
    commands.tconv("cache", "export", exported := tmp_path / "tuned.json")
    entries = Store(exported).entries()
    assert entries == Store(DATA / "exported_v1_fresh.json").entries()
    assert {(entry.clock, entry.triton_us, entry.torch_us) for entry in entries} == {("slower", 94, 100)}
    case, lost = CASES[STORED[0]], tmp_path / "lost.json"
    lost.write_text(dump_export([entry._replace(winner="torch", triton_us=1.0) for entry in entries]))
    for path, wins in ((exported, True), (lost, False)):
        for problem in problems(case):
            decision = decide(problem, RELEASED, cache=str(path), objective=objective, strict=True)
            assert (decision.entry.key, bool(decision.candidate)) == (ConvKey.of(problem), wins)


def test_stale_files_read_whole_and_their_configs_are_passed_over(tmp_path):
    folder, exported = (Store(copied(name, tmp_path)) for name in ("cache_v1", "exported_v1.json"))
    assert folder.entries() == exported.entries()
    forward = problems(STALE)[0]
    for store in (folder, exported):
        estimated, measured = (store.exact(device, ConvKey.of(forward)) for device in ("sm_90", "Fake GPU"))
        assert (estimated.kind, estimated.family, estimated.bound_us) == ("estimated", "gemm_gather", 1.5)
        assert estimated.config == {"block_m": 128, "block_n": 16, "block_k": 32, "warps": 4, "stages": 3}
        assert (measured.winner, measured.triton_us, measured.torch_us) == ("torch", 20.0, 10.0)
    decision = decide(forward, RELEASED, cache=str(exported.path), backend="triton")
    assert (decision.candidate, decision.reason) == (default_candidate(forward, RELEASED), "default config")
