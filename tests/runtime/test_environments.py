"""Entries that were made under other switches of cuDNN's, with other libraries or by another tconv."""

import pytest
import torch

import tconv
from tconv.cache.store import Store
from tconv.errors import CacheMissError
from tconv.hardware.cudnn import Switches
from tconv.version import library_versions
from tests.rigged import after_each_plan
from tests.runtime.support import (
    CARD,
    DEFAULT,
    OTHER,
    OTHER_LIBRARIES,
    SIMULATED,
    decide,
    deploy,
    forward,
    measured,
    restart,
    stored,
)

cudnn = torch.backends.cudnn

# Each switch, with the values under which PyTorch is slower and faster. torch 2.11 lacks the last.
SWITCHES = [
    switch
    for switch in [
        ("enabled", False, True),
        ("benchmark", False, True),
        ("depthwise_kernel", "native", "auto"),
    ]
    if hasattr(cudnn, switch[0])
]
NARROWING = [switch for switch in SWITCHES if switch[0] != "benchmark"]
own_and_borrowed = pytest.mark.parametrize(
    "card", [CARD, CARD._replace(name="H200")], ids=["own", "borrowed"]
)


@pytest.fixture(autouse=True)
def switches():
    before = Switches.current()
    yield
    before.apply()


@own_and_borrowed
@pytest.mark.parametrize(("name", "slow", "fast"), SWITCHES)
def test_a_deployed_win_over_a_slower_torch_is_a_miss(name, slow, fast, card, tmp_path):
    deploy(tmp_path, measured(card=card, **{f"cudnn_{name}": slow}))
    setattr(cudnn, name, slow)
    assert decide(strict=True).candidate == DEFAULT
    setattr(cudnn, name, fast)
    decision = decide()
    assert decision.is_miss and f"under cudnn.{name}={slow} (here cudnn.{name}={fast})" in decision.reason
    for options in ({"strict": True}, {"on_miss": "error"}):
        with pytest.raises(CacheMissError):
            decide(**options)
    assert decide(backend="triton").entry is not None


@own_and_borrowed
@pytest.mark.parametrize(("name", "slow", "fast"), SWITCHES)
def test_a_deployed_win_over_a_faster_torch_serves(name, slow, fast, card, tmp_path):
    deploy(tmp_path, measured(card=card, **{f"cudnn_{name}": fast}))
    setattr(cudnn, name, slow)
    assert decide(strict=True, on_miss="error" if card is CARD else None).candidate == DEFAULT


@pytest.mark.parametrize("torch_us", [50.0, 1000.0], ids=["loss", "win"])
@pytest.mark.parametrize(("name", "slow", "fast"), NARROWING)
def test_a_folder_races_again_where_torch_has_other_kernels(name, slow, fast, torch_us, cache):
    Store(cache).write(measured(torch_us=torch_us))
    assert not decide().to_race
    setattr(cudnn, name, slow)
    assert decide().to_race


@pytest.mark.parametrize("torch_us", [50.0, 1000.0], ids=["loss", "win"])
@pytest.mark.parametrize("then", [False, True, None])
@pytest.mark.parametrize("now", [False, True])
def test_benchmark_has_only_a_win_without_it_raced_again(then, now, torch_us, cache):
    Store(cache).write(measured(torch_us=torch_us, cudnn_benchmark=then))
    cudnn.benchmark = now
    assert bool(decide().to_race) == ((then, now, torch_us) == (False, True, 1000))


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "slow", "fast"), SWITCHES)
def test_a_switch_that_is_toggled_in_one_process_has_one_race_for_each_value(
    name, slow, fast, times, launched, cache
):
    times.torch_us = lambda call: 1000 if getattr(cudnn, name) == slow else 50
    served = []
    for value in (slow, fast, slow, fast):
        setattr(cudnn, name, value)
        forward()
        launched.clear()
        forward()
        served.append(bool(launched))
    assert times.timed == [None, DEFAULT] * 2
    winners = {getattr(entry.rival, name): entry.winner for entry in stored(cache)}
    if name == "benchmark":  # The race against cuDNN at its best answers for both values.
        assert (served[:2], served[3], winners) == ([True, False], False, {True: "torch"})
    else:
        assert (served, winners) == ([True, False] * 2, {slow: "triton", fast: "torch"})


@pytest.mark.cuda
def test_two_environments_share_a_folder_and_each_races_once(times, launched, cache, monkeypatch):
    times.torch_us = lambda call: 1000 if library_versions()["torch"] == "1.0" else 50
    served = []
    for version in ("1.0", "2.0") * 2:
        monkeypatch.setitem(library_versions(), "torch", version)
        restart()
        forward()
        launched.clear()
        forward()
        served.append(bool(launched))
    assert (served, times.timed) == ([True, False] * 2, [None, DEFAULT] * 2)
    assert {entry.versions["torch"]: entry.winner for entry in stored(cache)} == {
        "1.0": "triton",
        "2.0": "torch",
    }


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("changes", "raced"),
    [
        ({"versions": OTHER_LIBRARIES}, [OTHER, DEFAULT]),
        ({"cudnn_enabled": False}, [OTHER, DEFAULT]),
        ({"cudnn_benchmark": False}, [OTHER, DEFAULT]),
        ({"revision": OTHER.family.revision + 1}, [DEFAULT]),
        (
            {"revision": OTHER.family.revision + 1, "versions": library_versions() | {"tconv": "99.0"}},
            [DEFAULT],
        ),
    ],
    ids=["other libraries", "cuDNN off", "no benchmark", "a later revision", "a later release"],
)
def test_a_race_runs_once_beside_a_search_that_does_not_hold_here(changes, raced, times, cache):
    Store(cache).write(searched := measured(candidate=OTHER, card=SIMULATED, trials=48, **changes))
    cudnn.benchmark = True
    for _ in range(2):
        restart()
        forward()
    assert times.timed == [None, *raced]
    assert searched in stored(cache) and len(stored(cache)) == 2


def test_an_entry_of_other_libraries_serves_where_nothing_is_timed(cache):
    Store(cache).write(measured(candidate=OTHER, versions=OTHER_LIBRARIES, trials=48))
    assert decide().to_race == [OTHER, DEFAULT]
    assert [decide(on_miss=on_miss, strict=True).candidate for on_miss in ("torch", "error")] == [OTHER] * 2


@pytest.mark.parametrize("on_miss", ["race", "torch", "error"])
def test_the_entry_of_these_libraries_goes_before_a_longer_search_with_others(on_miss, cache):
    for entry in (ours := measured(), measured(candidate=OTHER, versions=OTHER_LIBRARIES, trials=48)):
        Store(cache).write(entry)
    decision = decide(on_miss=on_miss)
    assert (decision.entry, decision.to_race) == (ours, ())


@pytest.mark.cuda
def test_an_entry_of_other_libraries_is_checked_even_where_nothing_is_timed(times, cache, monkeypatch):
    Store(cache).write(measured(card=SIMULATED, versions=OTHER_LIBRARIES))
    after_each_plan(monkeypatch, lambda plan, result: result.add_(1))
    with tconv.options(on_miss="torch"), pytest.warns(UserWarning, match="values differ"):
        forward()
    assert not times.timed
