"""The example of `search`, and the benchmarks under tuning/, at small sizes."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("optuna")

from tests.tuning.test_search import TILES, time_of, trials_in

ROOT = Path(__file__).parents[2]


@pytest.mark.kernel
def test_a_users_own_search_is_tuned(tmp_path):
    """In a process of its own, since Triton reads TRITON_INTERPRET as it is imported."""
    command = [sys.executable, "-m", "examples.own_search", "--trials", "6", "--small"]
    output = subprocess.check_output([*command, "--journal", tmp_path / "s.log"], cwd=ROOT, text=True)
    trials = trials_in(tmp_path / "s.log")
    assert len(trials) == 6
    assert str(min(trials, key=lambda trial: trial.value).params) in output


def test_a_replay_gives_the_share_of_the_optimum_after_each_measurement(tmp_path):
    replay = runpy.run_path(str(ROOT / "tuning/replay.py"))
    rows = [f"{row['a']},{row['b']},{row['c']},{time_of(row | {'family': 'tile'})}" for row in TILES[:30]]
    (path := tmp_path / "table.csv").write_text("\n".join(["a,b,c,time_ms", *rows, "3,3,3,invalid"]))
    table = replay["Table"](path)
    for batch in (1, 8):
        shares, _ = replay["searched"](table, seed=0, trials=40, batch=batch)
        assert (len(shares), list(shares), shares[-1]) == (40, sorted(shares), 1)
    assert replay["drawn"](table, seed=0, trials=40)[-1] == 1
    start = table.winners_of([table, replay["Table"](path)])
    assert (len(start), replay["searched"](table, 0, 40, 1, start)[0][0]) == (1, 1)


@pytest.mark.slow
def test_the_lookup_benchmark_finds_its_entry_in_both_kinds_of_cache():
    command = [sys.executable, "tuning/lookup.py", "--entries", "40", "--runs", "1"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert [line.split("|")[1].strip() for line in lines[-2:]] == ["folder", "exported file"]
