"""What a search tells its user: the study, the progress and the plots."""

import json
import pickle

import optuna
import pytest

import tconv
from tests import commands
from tests.runtime.support import LAYER, SIMULATED
from tests.tasks import default_candidate

CANDIDATES = [{"n": n} for n in range(1, 5)]


def latency(config):
    return 1.0 / config["n"]


def test_the_result_of_search_has_its_study_and_is_still_three_values(tmp_path):
    result = tconv.tuning.search(CANDIDATES, latency, trials=4, start=[{"n": 2}], storage=tmp_path / "s.log")
    config, time, trials = result
    assert result == (config, time, trials) == ({"n": 4}, 0.25, 4) == pickle.loads(pickle.dumps(result))
    assert (result.study.best_params, len(result.study.trials)) == ({"n": 4}, 4)
    assert result.study.user_attrs == {
        "problem": "latency",
        "device": "unknown",
        "unit": "that of measure",
        "baseline": "the first of start",
    }


def test_a_storage_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="not a database's URL"):
        tconv.tuning.search(CANDIDATES, latency, trials=1, storage="sqlite:///study.db")
    assert not (tmp_path / "sqlite:").exists()


@pytest.fixture
def layers(times, tmp_path):
    times.kernel_us = lambda plan: (
        300 if plan.candidate == default_candidate(plan.problem, SIMULATED) else 200
    )
    layer = LAYER | {"name": "a/$b$"}
    (path := tmp_path / "layers.json").write_text(json.dumps([layer | {"passes": ["forward", "input_grad"]}]))
    return path


@pytest.mark.cuda
def test_each_pass_has_a_study_that_names_it(layers):
    studies = [
        optuna.load_study(
            study_name=None,
            storage=optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(row["study"])),
        )
        for row in commands.rows("tune", layers, "--trials", 2)
    ]
    for study, pass_name in zip(studies, ("forward", "input_grad"), strict=True):
        notes = dict(study.user_attrs)
        assert study.study_name.endswith(f"{notes['problem']} on Simulated H100")
        assert f" {pass_name} " in notes.pop("problem")
        unit = "microseconds on the device"
        assert notes == {"device": "Simulated H100", "unit": unit, "baseline": "torch", "baseline_us": 1000}


@pytest.mark.cuda
def test_progress_holds_the_best_against_the_default_and_torch(layers):
    said = commands.tconv("tune", layers, "--trials", 2).stderr
    assert "a/$b$ forward: 2 of 2 trials; best 200.0, default 300.0, torch 1000.0 us" in said


@pytest.mark.cuda
def test_plot_draws_each_pass_also_from_an_earlier_run(layers, tmp_path):
    pytest.importorskip("matplotlib")
    pictures = []
    for folder in (tmp_path / "new" / "plots", tmp_path / "again"):
        commands.tconv("tune", layers, "--trials", 2, "--plot", folder)
        pictures.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert sorted(pictures[0]) == ["1.a_b_.forward.png", "2.a_b_.input_grad.png"]
    assert pictures[0] == pictures[1]


@pytest.mark.cuda
def test_plot_without_matplotlib_is_refused_before_any_work(layers, tmp_path, monkeypatch, times):
    monkeypatch.setattr("tconv.cli.tune.can_plot", lambda: False)
    assert "plot extra" in commands.tconv("tune", layers, "--plot", tmp_path, status=2).stderr
    assert not times.timed
