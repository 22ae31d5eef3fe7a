"""Other devices' winners are tried early, the most alike device's first."""

from tconv.cache.store import Store
from tconv.hardware.device import target
from tconv.ops import task_of
from tconv.tuning.entries import entry_for, first_candidates, starting_candidates
from tests.runtime.support import FORWARD

HERE = target("sm_90")._replace(name="NVIDIA H100 80GB HBM3")
BY_LIKENESS = [
    HERE._replace(name="NVIDIA H200"),
    HERE._replace(name="NVIDIA H100 PCIe", sms=114),
    target("sm_89")._replace(name="NVIDIA L40S"),
    target("sm_80")._replace(name="NVIDIA A100"),
    target("gfx942")._replace(name="AMD Instinct MI300X"),
]
TASK = task_of(FORWARD)
DEFAULT = TASK.default(HERE)
WINNERS = [candidate for candidate in TASK.candidates(HERE) if candidate != DEFAULT][: len(BY_LIKENESS)]
ENTRIES = [
    entry_for(TASK, card, "measured", candidate, 8)
    for card, candidate in zip(BY_LIKENESS, WINNERS, strict=True)
]


def test_a_search_starts_from_them_in_the_order_of_likeness():
    assert starting_candidates(TASK, HERE, ENTRIES[::-1], winners=5) == [DEFAULT, *WINNERS]


def test_entries_of_format_1_are_ranked_by_their_devices_names():
    bare = [entry._replace(arch=None, sms=None) for entry in (ENTRIES[4], ENTRIES[1])]
    assert starting_candidates(TASK, HERE, bare, winners=2) == [DEFAULT, WINNERS[1], WINNERS[4]]


def test_a_race_takes_the_most_alike_devices_until_this_one_has_an_entry(cache):
    store = Store(cache)
    for entry in ENTRIES[1:]:
        store.write(entry)
    assert first_candidates(TASK, HERE, store) == [WINNERS[1], DEFAULT]
    store.write(entry_for(TASK, HERE, "measured", WINNERS[3], 8))
    assert first_candidates(TASK, HERE, store) == [WINNERS[3], DEFAULT]
