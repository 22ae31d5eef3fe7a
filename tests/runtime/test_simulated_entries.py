"""A simulated GPU's entries guide no other card, and its times are never shown as timings."""

import json

import pytest

import tconv
from tconv.bench import roofline
from tconv.cache.store import Store
from tconv.hardware.device import SIMULATION_NOTE, target
from tconv.ops import task_of
from tconv.runtime.select import cards_of
from tconv.tuning import entries
from tests import commands
from tests.runtime.support import (
    CARD,
    CASE,
    FORWARD,
    LAYER,
    OTHER,
    SIMULATED,
    decide,
    deploy,
    measured,
    rename_card,
    stored,
)

SIBLING = CARD._replace(name="H200", bandwidth=4800)


@pytest.mark.parametrize(("owner", "is_lent"), [(SIMULATED, False), (SIBLING, True)])
def test_a_deployed_file_lends_only_a_real_cards_entries(owner, is_lent, tmp_path):
    deploy(tmp_path, measured(card=owner))
    assert bool(decide().candidate) == is_lent
    assert ("Simulated H100, which serve no other GPU" in decide().reason) != is_lent


@pytest.mark.parametrize(("owner", "guides"), [(SIMULATED, False), (SIBLING, True)])
def test_races_and_searches_start_only_from_a_real_cards_winner(owner, guides, cache):
    Store(cache).write(measured(candidate=OTHER, card=owner))
    assert (OTHER in decide().to_race) == guides
    assert (OTHER in entries.starting_candidates(task_of(FORWARD), CARD, stored(cache), 3)) == guides


def cards_after(owner, cache):
    Store(cache).write(measured(card=owner))
    return [(card.name, card.bandwidth) for card in cards_of(target("sm_90"), Store(cache))]


def test_a_plan_for_a_target_follows_real_cards_alone(cache):
    assert cards_after(SIMULATED, cache) == [("sm_90", 3000)]
    assert cards_after(SIBLING, cache) == [("H200", 4800)]


@pytest.mark.cuda
def test_but_on_the_simulator_it_follows_that_too(simulator, cache):
    assert cards_after(SIMULATED, cache) == [("Simulated H100", 3000)]


@pytest.mark.cuda
@pytest.mark.parametrize("card", [SIMULATED, CARD], ids=lambda card: card.name)
def test_every_output_with_times_says_whether_they_are_simulated(
    card, times, inline_workers, cache, tmp_path, monkeypatch
):
    rename_card(monkeypatch, card.name)
    monkeypatch.setitem(roofline._SIZES, True, (2**12, 16))
    (layers := tmp_path / "layers.json").write_text(json.dumps(LAYER))
    (empty := tmp_path / "empty").mkdir()
    with_rows = [("tune", layers, "--trials", 1), ("bench", layers), ("cache", "show")]
    with_rows += [("cache", "diff", empty, cache)]
    model, x = tconv.nn.Conv1d(4, 4, 3, padding=1, groups=4).cuda(), CASE.tensors("cuda")[0]
    texts = [commands.tconv(*words).stdout for words in with_rows]
    texts += [str(tconv.warm_up(model, x)), str(tconv.explain(model, x))]
    for text in (" ".join(output.split()) for output in texts):
        assert (SIMULATION_NOTE in text) == (card is SIMULATED), text
        assert card is CARD or not any(word in text for word in ("Measured", "GPU timing", " as timed")), text
    for words in with_rows:
        assert {row.get("simulated", False) for row in commands.rows(*words)} == {card is SIMULATED}, words
