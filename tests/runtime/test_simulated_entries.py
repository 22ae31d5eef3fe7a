"""A simulated GPU's entries guide no other card, and its times are never shown as timings."""

import json

import pytest
import torch

import tconv
from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.hardware.device import SIMULATION_NOTE, target
from tconv.ops import task_of
from tconv.runtime.select import cards_of
from tconv.tuning import entries
from tests import commands
from tests.tasks import all_candidates
from tests.runtime.support import FORWARD, forward, restart, rewrite, stored

SIMULATED, SIBLING, REAL = (
    target("sm_90")._replace(name=name) for name in ("Simulated H100", "H200", "H100")
)


@pytest.fixture
def race_on(fake_gpu):
    def race_on(device):
        fake_gpu.info = device
        fake_gpu.skip_the_interpreter()
        restart()
        forward()

    return race_on


@pytest.mark.parametrize(("owner", "is_lent"), [(SIMULATED, False), (SIBLING, True)])
def test_a_deployed_file_lends_only_a_real_cards_entries(
    owner, is_lent, race_on, fake_gpu, launched, tmp_path, recwarn
):
    race_on(owner)
    commands.tconv("cache", "export", file := tmp_path / "tuned.json")
    tconv.configure(cache=file)
    fake_gpu.info = REAL
    restart()
    launched.clear()
    forward()
    assert bool(launched) == is_lent
    assert any("Simulated H100, which serve no other GPU" in str(own.message) for own in recwarn) != is_lent


@pytest.mark.parametrize(("owner", "guides"), [(SIMULATED, False), (SIBLING, True)])
def test_races_and_searches_start_only_from_a_real_cards_winner(owner, guides, race_on, cache):
    race_on(owner)
    (entry,) = stored(cache)
    unusual = [own for own in all_candidates(FORWARD, REAL) if own.family.name == entry.family][-1]
    assert unusual.config != entry.config
    rewrite(cache, config=unusual.config)
    task = task_of(FORWARD)
    assert task.key == entry.key
    assert (unusual in entries.first_candidates(task, REAL, Store(cache))) == guides
    assert (unusual in entries.starting_candidates(task, REAL, stored(cache), 3)) == guides


def test_a_plan_for_a_target_follows_the_simulator_only_on_it(race_on, cache, monkeypatch):
    def cards():
        return [(own.name, own.bandwidth) for own in cards_of(target("sm_90"), Store(cache))]

    race_on(SIMULATED)
    assert cards() == [("Simulated H100", 3000)]
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "current", lambda: None)
        assert cards() == [("sm_90", 3000)]
    race_on(SIBLING._replace(bandwidth=4800))
    assert cards() == [("H200", 4800)]


@pytest.mark.parametrize("device", [SIMULATED, REAL], ids=lambda own: own.name)
def test_every_output_with_times_says_whether_they_are_simulated(device, race_on, cache, tmp_path):
    race_on(device)
    layer = {"input": [2, 4, 8], "weight": [4, 1, 3], "groups": 4, "passes": ["forward"]}
    (layers := tmp_path / "layers.json").write_text(json.dumps([layer]))
    (empty := tmp_path / "empty").mkdir()
    with_rows = [("tune", layers, "--trials", 1), ("bench", layers), ("cache", "show")]
    with_rows += [("cache", "diff", empty, cache)]
    model, x = tconv.nn.Conv1d(4, 4, 3, groups=4), torch.randn(2, 4, 8)
    texts = [commands.tconv(*words).stdout for words in with_rows]
    texts += [str(tconv.warm_up(model, x)), str(tconv.explain(model, x))]
    for text in (" ".join(own.split()) for own in texts):
        assert (SIMULATION_NOTE in text) == (device is SIMULATED), text
        assert device is REAL or not any(word in text for word in ("Measured", "GPU timing", " as timed")), (
            text
        )
    for words in with_rows:
        assert {row.get("simulated", False) for row in commands.rows(*words)} == {device is SIMULATED}, words
