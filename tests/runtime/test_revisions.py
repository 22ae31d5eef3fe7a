"""`Family.upgrade` carries entries and journals across a kernel's revision."""

import dataclasses
import json

import pytest

from tconv.cache.store import Store
from tconv.errors import CacheMissError
from tconv.launch.family import Candidate
from tconv.ops import task_of
from tconv.ops.conv.task import ConvTask
from tconv.tuning.entries import is_current, starting_candidates
from tconv.tuning.studies.study import Study
from tests import commands
from tests.runtime.support import CARD, DEFAULT, FORWARD, LAYER, OTHER, decide, deploy, measured, stored

OLD = OTHER.family


def upgrade(config, revision):
    """The earlier revision counted threads."""
    assert revision == OLD.revision
    return {"warps": config.pop("threads") // 32, **config}


def in_threads(config):
    return {name: value for name, value in config.items() if name != "warps"} | {
        "threads": 32 * config["warps"]
    }


def revise(monkeypatch, family, **changes):
    revised = dataclasses.replace(family, revision=family.revision + 1, **changes)
    families = tuple(revised if each is family else each for each in ConvTask.FAMILIES)
    monkeypatch.setattr(ConvTask, "FAMILIES", families)
    return revised


ENTRY = measured(candidate=OTHER, trials=48, config=in_threads(OTHER.config))


@pytest.fixture
def carried(monkeypatch):
    return Candidate(revise(monkeypatch, OLD, upgrade=upgrade), OTHER.config)


def test_a_carried_entry_is_stale_and_seeds_the_race_and_the_search(carried, cache):
    Store(cache).write(ENTRY)
    assert not is_current(ENTRY, task := task_of(FORWARD))
    assert decide().to_race == [carried, task.default(CARD)]
    assert starting_candidates(task, CARD, [ENTRY], 1) == [task.default(CARD), carried]


@pytest.mark.parametrize("options", [{"strict": True}, {"on_miss": "error"}, {"backend": "triton"}], ids=str)
def test_it_serves_from_a_file(options, carried, tmp_path):
    deploy(tmp_path, ENTRY)
    decision = decide(**options)
    assert (decision.candidate, decision.entry) == (carried, ENTRY)


def test_and_is_borrowed(carried, tmp_path):
    deploy(tmp_path, ENTRY)
    assert decide(card=CARD._replace(name="H200")).candidate == carried


def test_prune_spares_it(carried, cache):
    Store(cache).write(ENTRY)
    commands.tconv("cache", "prune")
    assert stored(cache) == [ENTRY]


@pytest.mark.parametrize("how", [{}, {"upgrade": upgrade}], ids=["no upgrade", "a key is missing"])
def test_an_entry_that_is_not_carried_is_a_miss_and_is_pruned(how, cache, monkeypatch):
    revise(monkeypatch, OLD, **how)
    Store(cache).write(measured(candidate=OTHER))
    with pytest.raises(CacheMissError, match="no entry"):
        decide(on_miss="error")
    commands.tconv("cache", "prune")
    assert stored(cache) == []


def test_a_later_revisions_entry_is_not_upgraded_replaced_or_pruned(carried, cache):
    Store(cache).write(later := measured(candidate=OTHER, revision=carried.family.revision + 1))
    assert decide(on_miss="torch").is_miss
    Store(cache).write(ours := measured(candidate=carried, trials=48))
    commands.tconv("cache", "prune")
    assert (stored(cache), decide().entry) == ([ours, later], ours)


class TestAJournal:
    KEPT = dataclasses.replace(OLD, name="kept")
    REVISED = dataclasses.replace(OLD, revision=OLD.revision + 1, upgrade=upgrade)
    BEFORE = (
        *({"family": "kept", "warps": warps} for warps in (1, 2)),
        *({"family": OLD.name, "threads": 32 * warps} for warps in (1, 2, 4, 8, 16)),
    )
    AFTER = (*BEFORE[:2], *({"family": OLD.name, "warps": warps} for warps in (1, 2, 4, 8, 16)))
    TIMES = (20, 30, 5, 2, 4, 1, 3)

    @pytest.fixture
    def journal(self, tmp_path):
        with Study(self.BEFORE, 7, journal=(path := tmp_path / "s.log"), families=[self.KEPT, OLD]) as study:
            for index in study.ask(7):
                study.tell(index, self.TIMES[index])
        return path

    def test_keeps_the_other_families_trials_and_tries_the_best_upgraded_configs_first(self, journal):
        families = [self.KEPT, self.REVISED]
        with Study(self.AFTER, 7, journal=journal, families=families) as study:
            assert study.times == {0: 20, 1: 30}
            assert study.ask(3) == [5, 3, 6]
            for index in (5, 3, 6):
                study.tell(index, 25)
        with Study(self.AFTER, 7, journal=journal, families=families) as study:
            assert (study.ranked(), sorted(study.ask(7))) == ([0, 5, 3, 6, 1], [2, 4])

    def test_counts_only_the_times_of_the_revision_at_hand(self, journal):
        revised = dataclasses.replace(OLD, revision=OLD.revision + 1)
        with Study(self.BEFORE, 7, journal=journal, families=[self.KEPT, revised]) as study:
            asked = study.ask(7)
            assert sorted(asked) == [2, 3, 4, 5, 6]
            for index in asked:
                study.tell(index, 99)
        with Study(self.BEFORE, 7, journal=journal, families=[self.KEPT, OLD]) as study:
            assert study.times == dict(enumerate(self.TIMES))


@pytest.mark.cuda
def test_tune_goes_on_in_the_same_journal_and_times_a_revised_winner_again(
    times, inline_workers, cache, tmp_path, monkeypatch
):
    (layers := tmp_path / "layers.json").write_text(json.dumps(LAYER))
    (before,) = commands.rows("tune", layers, "--trials", 1)
    revised = revise(monkeypatch, DEFAULT.family, upgrade=lambda config, revision: config)
    times.kernel_us = lambda plan: 200
    (after,) = commands.rows("tune", layers, "--trials", 1)
    assert (after["study"], after["trials"], after["triton_us"]) == (before["study"], 1, 200)
    assert [entry.revision for entry in stored(cache)] == [revised.revision, DEFAULT.family.revision]
