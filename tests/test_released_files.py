"""Journals and pickled models that release 0.1.0 wrote still open and serve.

That release's own code made the files, so they must never be made again with newer code.
"""

import json
import shutil
from pathlib import Path

import optuna
import pytest
import torch
import torch.nn.functional as F
from optuna.storages.journal import JournalFileBackend, JournalStorage

import tconv
from tconv.cache.store import Store
from tconv.version import library_versions
from tconv.workloads import workload
from tests import commands
from tests.runtime.support import CARD, Times, decide, rename_card

DATA = Path(__file__).parent / "data" / "released_0.1.0"
RELEASED = CARD._replace(name="Fake GPU")
"""The card that the files name."""
TRIALS = 4
"""What each stored journal holds."""


def trials_in(journal):
    """The configs of a journal's trials, in all its studies."""
    storage = JournalStorage(JournalFileBackend(str(journal)))
    studies = [
        optuna.load_study(study_name=name, storage=storage) for name in optuna.get_all_study_names(storage)
    ]
    return [json.dumps(trial.params, sort_keys=True) for study in studies for trial in study.trials]


@pytest.fixture
def times(simulator, inline_workers, monkeypatch):
    rename_card(monkeypatch, RELEASED.name)
    return Times(monkeypatch)


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """The folder of `tconv tune layers.json --trials 4`, under the libraries that ran it."""
    # A journal's name hashes these.
    monkeypatch.setitem(library_versions(), "torch", "2.14.1+cu130")
    monkeypatch.setitem(library_versions(), "triton", "3.8.0")
    return shutil.copytree(DATA / "cache", tmp_path / "tuned")


def tune(folder, trials):
    return commands.rows("tune", DATA / "layers.json", "--trials", trials, "--cache", folder)


def test_every_tuned_entry_serves_with_no_race(tuned):
    (layer,) = workload.read(DATA / "layers.json")
    decisions = [decide(layer.problem(name), RELEASED, cache=str(tuned)) for name in layer.passes]
    assert (
        sorted((decision.entry for decision in decisions), key=lambda entry: entry.key)
        == Store(tuned).entries()
    )
    for decision in decisions:
        assert (decision.candidate.family.name, decision.to_race) == (decision.entry.family, ())
        assert decision.entry.config.items() <= decision.candidate.config.items()


@pytest.mark.cuda
def test_a_finished_tune_has_nothing_to_do(tuned, times):
    rows = tune(tuned, TRIALS)
    assert [(row["trials"], row["triton_us"]) for row in rows] == [(0, 135), (0, 135), (0, 101)]
    assert not times.timed


@pytest.mark.cuda
@pytest.mark.parametrize("has_entries", [True, False], ids=["with its entries", "from its journals alone"])
def test_a_tune_goes_on_and_runs_no_trial_again(has_entries, tuned, times):
    before = {journal: trials_in(journal) for journal in tuned.rglob("*.log")}
    if not has_entries:
        for entry in list(tuned.rglob("*.json")):
            entry.unlink()
    rows = tune(tuned, TRIALS + 2)
    assert [(row["trials"], row["failures"]) for row in rows] == [(2, [])] * 3
    assert {Path(row["study"]) for row in rows} == set(tuned.rglob("*.log")) == set(before)
    assert [entry.trials for entry in Store(tuned).entries()] == [TRIALS + 2] * 3
    for journal, old in before.items():
        trials = trials_in(journal)
        assert trials[:TRIALS] == old
        assert len(set(trials)) == len(trials) == TRIALS + 2


CANDIDATES = [
    *({"block": block, "warps": warps} for block in (16, 32, 64) for warps in (1, 2)),
    *({"family": "split", "parts": parts} for parts in (2, 4)),
]
FAILED, BEST = {"block": 64, "warps": 1}, {"block": 16, "warps": 2}
SEARCHED = [FAILED, *CANDIDATES[-2:], BEST]
"""The trials in search.log. The best took 8."""


@pytest.mark.parametrize("trials", [TRIALS, len(CANDIDATES)])
def test_a_search_goes_on_and_measures_no_config_again(trials, tmp_path):
    journal, measured = shutil.copy(DATA / "search.log", tmp_path), []

    def measure(config):
        measured.append(config)
        return 50.0

    result = tconv.tuning.search(CANDIDATES, measure, trials=trials, storage=journal)
    assert (result.config, result.time, result.trials) == (BEST, 8, trials)
    assert len(measured) == trials - TRIALS
    assert not [config for config in SEARCHED if config in measured]


def by_torch(x, weights):
    """The stored model. Its first and third layers were converted, and the others built from tconv.nn."""
    first, second, third, fourth = ((weights[f"{at}.weight"], weights[f"{at}.bias"]) for at in range(4))
    x = F.conv2d(x, *first, padding=1, groups=4)
    x = F.leaky_relu(F.conv2d(x, *second, stride=2, padding=1, groups=2), 0.25)
    x = F.conv_transpose2d(x, *third, stride=2)
    return F.silu(F.conv_transpose2d(x, *fourth, groups=2))


@pytest.mark.parametrize("name", ["model.pt", "traced.pt"])
def test_a_pickled_model_runs_on_the_kernels(name, launched):
    """traced.pt is the model after `torch.fx.symbolic_trace`. Its code calls into tconv.nn by name."""
    model = torch.load(DATA / name, weights_only=False)
    weights, x = dict(model.named_parameters()), torch.randn(1, 4, 6, 5, requires_grad=True)
    leaves = [x, *weights.values()]
    with tconv.options(backend="triton"):
        y = model(x)
        assert launched.kinds == ["fprop", "fprop", "dgrad", "dgrad"]
        gradients = torch.autograd.grad(y.sin().sum(), leaves)
    assert sorted(launched.kinds) == ["dgrad"] * 4 + ["fprop"] * 4 + ["wgrad"] * 4
    expected = by_torch(x, weights)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sin().sum(), leaves))
