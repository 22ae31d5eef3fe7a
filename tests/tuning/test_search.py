import json
import math
import random
import signal
import subprocess
import sys

import optuna
import pytest
import torch
from optuna.trial import TrialState

import tconv
from tconv.launch.family import combinations
from tconv.tuning.studies.study import Study

SIZES = (1, 2, 4, 8, 16, 32, 64)
TILES = [row for row in combinations(a=SIZES, b=SIZES, c=SIZES) if row["a"] * row["b"] <= 256]
CANDIDATES = [
    *({"family": "tile", **row} for row in TILES),
    *({"family": "rows", **row} for row in combinations(a=SIZES, d=(1, 2, 3))),
]


def time_of(config):
    if config["family"] == "rows":
        return math.inf if config["d"] == 3 else 9.0
    return 1 + sum(abs(math.log2(config[name] / best)) for name, best in (("a", 4), ("b", 32), ("c", 8)))


def search(candidates=CANDIDATES, measure=time_of, **arguments):
    """The result, and the configs that were measured."""
    measured = []
    result = tconv.tuning.search(candidates, lambda c: measured.append(dict(c)) or measure(c), **arguments)
    return result, measured


def trials_in(path):
    """Read as optuna-dashboard reads them."""
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(path)))
    return optuna.load_study(study_name=None, storage=storage).trials


def test_the_start_goes_first_and_nothing_is_illegal_or_measured_twice():
    illegal = [{"family": "tile", "a": 64, "b": 64, "c": 1}, {"family": "tile"}, {**CANDIDATES[0], "e": 1}]
    start = [CANDIDATES[7], *illegal, dict(reversed(CANDIDATES[3].items())), CANDIDATES[7]]
    result, measured = search(CANDIDATES * 2, trials=150, start=start)
    positions = [CANDIDATES.index(config) for config in measured]
    assert (positions[:2], len(positions), len(set(positions))) == ([7, 3], 150, 150)
    assert (result.config, result.time, result.trials) == (
        {"family": "tile", "a": 4, "b": 32, "c": 8},
        1,
        150,
    )


def test_batches_hold_different_candidates():
    with Study(CANDIDATES, 42) as study:
        sizes = []
        while batch := study.ask(8):
            sizes.append(len(batch))
            for index in reversed(batch):
                study.tell(index, time_of(CANDIDATES[index]))
    assert (sizes, len(study.times)) == ([8] * 5 + [2], 42)
    assert study.times[study.ranked()[0]] <= 2


@pytest.mark.parametrize(
    "candidates",
    [
        CANDIDATES[:9],
        [{}],
        [{}, {"a": None}, {"a": 0}, {"a": -1.5}, {"a": "x"}, {"a": (1, 2)}, {"a": [1]}, {"a": torch.float16}],
        [{"a": value, "b": flag} for value in (0, 0.5, math.inf, 10**30) for flag in (False, True)],
    ],
)
def test_a_small_space_of_any_values_is_searched_in_full_and_resumed(candidates, tmp_path):
    arguments = {"measure": lambda config: candidates.index(config), "storage": tmp_path / "s.log"}
    result, measured = search(candidates, trials=100, **arguments)
    assert sorted(map(candidates.index, measured)) == list(range(len(candidates)))
    assert result == (candidates[0], 0, len(candidates))
    assert search(candidates, trials=100, **arguments) == (result, [])


def test_a_small_family_is_not_missed():
    candidates = [*CANDIDATES, {"family": "lone"}]
    for seed in range(5):
        result, _ = search(candidates, lambda c: 0.5 if c["family"] == "lone" else 1, trials=4, seed=seed)
        assert result.config == {"family": "lone"}


def test_a_seed_fixes_the_search():
    assert search(trials=20, seed=1) == search(trials=20, seed=1) != search(trials=20, seed=2)


def test_it_beats_chance_with_a_third_of_the_trials():
    ours = sum(search(trials=25, seed=seed)[0].time for seed in range(8)) / 8
    draws = (random.Random(seed).sample(CANDIDATES, 75) for seed in range(200))
    assert ours < sum(min(map(time_of, draw)) for draw in draws) / 200


@pytest.mark.parametrize("time", [math.inf, math.nan])
def test_failures_do_not_stop_the_search_and_never_win(time):
    measured = []
    with pytest.raises(RuntimeError, match="all 12 configs tried have failed"):
        tconv.tuning.search(CANDIDATES, lambda config: measured.append(config) or time, trials=12)
    assert len(measured) == 12


def test_measure_may_change_its_argument():
    candidates = [{"a": 1}, {"a": 2}]
    assert search(candidates, lambda config: config.pop("a"), trials=2)[0].config == {"a": 1}
    assert candidates == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidates": []}, "candidates is empty"),
        ({"candidates": {"a": [1, 2]}}, "candidates must be a list of dicts"),
        ({"start": CANDIDATES[0]}, "start must be a list of dicts"),
        ({"trials": 0}, "trials must be a whole number"),
        ({"trials": 2.5}, "trials must be a whole number"),
        ({"measure": lambda config: None}, "measure must return a time"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        search(**{"trials": 3, **arguments})


def test_a_journal_is_optunas_own_and_resumes(tmp_path):
    path = tmp_path / "new folder" / "study.log"
    failing = {"family": "rows", "a": 1, "d": 3}
    _, first = search(trials=10, storage=path, start=[failing])
    result, second = search(trials=16, storage=str(path), start=[failing])
    trials = trials_in(path)
    assert [trial.params for trial in trials] == first + second
    assert len({json.dumps(trial.params) for trial in trials}) == result.trials == 16
    assert (trials[0].state, trials[0].user_attrs["reason"]) == (TrialState.FAIL, "measure returned inf")
    assert min(trial.value for trial in trials if trial.value) == result.time


def test_a_journal_serves_a_changed_list_of_candidates(tmp_path):
    arguments = {"measure": lambda config: config["a"], "trials": 9, "storage": tmp_path / "s.log"}
    search([{"a": 1}, {"a": 2}], **arguments)
    assert search([{"a": 2}, {"a": 3}], **arguments) == (({"a": 2}, 2, 2), [{"a": 3}])


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_passes_through_and_costs_no_trial(error, tmp_path):
    def measure(config):
        if config == CANDIDATES[2]:
            raise error
        return 1.0

    arguments = {"trials": 4, "start": CANDIDATES[:4], "storage": tmp_path / "s.log"}
    with pytest.raises(error):
        search(measure=measure, **arguments)
    assert search(**arguments)[1] == CANDIDATES[2:4]


def test_a_candidate_that_kills_the_search_costs_one_trial(tmp_path):
    script = (
        "import os, sys, tconv; candidates = [{'a': a} for a in range(1, 6)];"
        "tconv.tuning.search(candidates, lambda c: os.kill(os.getpid(), 9) if c['a'] == 3 else c['a'],"
        " trials=5, start=candidates, storage=sys.argv[1])"
    )
    path = tmp_path / "s.log"
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    result, measured = search([{"a": a} for a in range(1, 6)], lambda c: c["a"], trials=5, storage=path)
    assert (result, sorted(config["a"] for config in measured)) == (({"a": 1}, 1, 5), [4, 5])
    assert trials_in(path)[2].user_attrs["reason"] == "the search died while it ran"


def test_a_journal_cut_at_any_byte_resumes(tmp_path):
    path, candidates = tmp_path / "s.log", [{"a": 1, "b": 1}, {"a": 2, "b": 1}, {"a": 2}]
    arguments = {"measure": lambda config: config["a"], "trials": 3, "storage": path}
    search(candidates, **arguments)
    whole = path.read_bytes()
    for size in range(3, len(whole), 61):
        path.write_bytes(whole[:size])
        assert search(candidates, **arguments)[0].trials == 3
        assert all(trial.state.is_finished() for trial in trials_in(path))


def test_a_file_that_is_no_journal_is_left_alone(tmp_path):
    for text, message in (
        ("my notes", "not an Optuna journal"),
        ("\0" * 512 + "a disk's image", "not an Optuna journal"),
        ('{"op_code"\nx\ny\n', "is damaged"),
    ):
        (path := tmp_path / "notes.txt").write_text(text)
        with pytest.raises(ValueError, match=message):
            search(trials=1, storage=path)
        assert path.read_text() == text


def test_a_study_has_one_owner(tmp_path):
    with (
        Study(CANDIDATES, 5, journal=tmp_path / "s.log"),
        pytest.raises(RuntimeError, match="another search"),
    ):
        search(trials=1, storage=tmp_path / "s.log")
    assert search(trials=1, storage=tmp_path / "s.log")[0].trials == 1


def test_optunas_logging_is_left_as_it_was(capfd, recwarn):
    before = optuna.logging.get_verbosity()
    search(trials=30)
    assert optuna.logging.get_verbosity() == before
    assert (capfd.readouterr(), list(recwarn)) == (("", ""), [])
