"""`tconv tune` in one process: what it tunes, in what order, and for how long."""

import json
import types
from pathlib import Path

import pytest
import torch

from tconv.cache.store import Store, digest
from tconv.cli import ranks, tune
from tconv.errors import KernelError
from tconv.hardware.device import target
from tconv.launch.floor import floor_us
from tconv.ops import task_of
from tconv.tuning.entries import entry_for, starting_candidates
from tconv.tuning.studies.study import Study
from tconv.tuning.tuner import MEASURED_TRIALS, Estimating
from tconv.version import library_versions
from tconv.workloads import jobs, workload
from tests.commands import rows, tconv
from tests.rigged import after_each_plan, plant_estimates, plant_kernel_times
from tests.tasks import all_candidates, default_candidate

TARGET = target("sm_90")


def layer(name, length=64, channels=32, **changes):
    shapes = {"input": [2, channels, length], "weight": [channels, 16, 3], "groups": channels // 16}
    return {"name": name, **shapes, "passes": ["forward"], **changes}


@pytest.fixture
def save(tmp_path):
    def write(*layers):
        (path := tmp_path / "my layers.json").write_text(json.dumps(layers))
        return path

    return write


@pytest.fixture
def search(inline_workers, monkeypatch):
    """Estimates are planted. `tried` has each one's length and candidate, and is the budget's clock."""
    search = types.SimpleNamespace(tried=[], bound_us=lambda length, candidate: length / 4)

    def bound_us(problem, candidate):
        search.tried.append((length := problem.geometry.x_size[0], candidate))
        return search.bound_us(length, candidate)

    plant_estimates(monkeypatch, bound_us)
    slept = []
    clock = types.SimpleNamespace(monotonic=lambda: len(search.tried) + sum(slept), sleep=slept.append)
    for module in (jobs, tune):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1})
    return search


def refused_if(condition):
    if condition:
        raise KernelError("it does not compile")
    return 1.0


def test_repeated_layers_are_tuned_once_and_count_as_heavier(save, search):
    path = save(layer("once", 128), *(layer(f"thrice{n}", 64 - n) for n in range(3)))
    assert [row["trials"] for row in rows("tune", path, "--trials", 2)] == [2, 2, 0, 0]
    assert list(dict.fromkeys(length for length, _ in search.tried)) == [64, 128]


def test_a_short_budget_goes_to_the_heaviest_layer_and_the_same_command_goes_on(save, search):
    path = save(layer("light", 16), layer("heavy", 1024))
    light, heavy = rows("tune", path, "--budget", "1s", "--trials", 4)
    assert (light["kind"], light["trials"], heavy["kind"], heavy["trials"]) == (None, 0, "estimated", 2)
    assert "1 tuned, 1 left untuned" in tconv("tune", path, "--budget", "1s", "--trials", 4).stdout
    assert [row["trials"] for row in rows("tune", path, "--budget", "1m", "--trials", 4)] == [4, 0]


@pytest.mark.long
def test_a_long_budget_is_used_and_shared_by_where_the_time_is(save, search):
    shape = {"weight": [64, 64, 3], "groups": 1, "channels": 64}
    path = save(layer("light", 128, **shape), layer("heavy", 2048, **shape))
    light, heavy = (row["trials"] for row in rows("tune", path, "--budget", "150s"))
    assert heavy > max(2 * light, 48)
    assert light >= 8
    assert 150 <= len(search.tried) <= 150 + 2 + 1  # A last batch, and its winner's check.


def test_more_trials_add_to_the_study(save, search):
    path = save(layer("a"))
    (first,), (second,) = (rows("tune", path, "--trials", trials) for trials in (3, 5))
    assert (first["trials"], second["trials"], first["study"]) == (3, 2, second["study"])
    assert len({str(candidate) for _, candidate in search.tried}) == 5


def test_a_search_starts_from_the_default_and_the_most_alike_problems_winners():
    device = TARGET._replace(name="A card")

    def problem(pass_name="forward", **changes):
        return workload.parse_layer(layer("a", **changes)).problem(pass_name)

    default = default_candidate(problem(), device)
    a, b, c, d = [candidate for candidate in all_candidates(problem(), device) if candidate != default][:4]
    tuned = [
        entry_for(task_of(problem("input_grad")), device, "measured", d, 8),
        entry_for(task_of(problem(channels=512, dtype="float16")), device, "measured", c, 8),
        entry_for(task_of(problem(channels=64)), device, "measured", b, 8),
        entry_for(task_of(problem(length=100)), device, "measured", a, 8),
        entry_for(task_of(problem()), device, "measured", a._replace(config={**a.config, "warps": 3}), 8),
    ]
    assert starting_candidates(task_of(problem()), device, tuned, winners=9) == [default, a, b, c]
    assert starting_candidates(task_of(problem()), device, tuned, winners=1) == [default, a]


def test_one_layers_winner_is_tried_on_the_next(save, search):
    path = save(layer("first", 256), layer("second"))
    defaults = [default_candidate(each.problem("forward"), TARGET) for each in workload.read(path)]
    search.bound_us = lambda length, candidate: 900 if candidate in defaults else 800
    first, _ = rows("tune", path, "--trials", 8)
    default, winner = [candidate for length, candidate in search.tried if length == 64][:2]
    assert default == defaults[1]
    assert winner.config == first["config"] != default.config


@pytest.mark.cuda
def test_a_layer_that_fails_stops_no_other_and_is_tried_afresh(save, simulator, inline_workers, monkeypatch):
    broken, thin = [True], {"channels": 8, "weight": [8, 1, 3], "groups": 8}
    plant_kernel_times(monkeypatch)
    after_each_plan(monkeypatch, lambda plan, result: result.add_(broken[0] and result.shape[2] > 16))
    path = save(layer("bad", 32, **thin), layer("good", 16, **thin))
    result = tconv("tune", path, "--trials", 2, "--json", status=1)
    found = [(row["family"] == "torch", len(row["failures"])) for row in json.loads(result.stdout)]
    assert found == [(True, 2), (False, 0)]
    assert "bad forward: none of 2 configs works on Simulated H100" in result.stderr
    broken[0] = False
    found = [(row["family"] == "torch", row["trials"]) for row in rows("tune", path, "--trials", 2)]
    assert found == [(False, 2), (False, 0)]


def test_a_study_that_another_run_holds_is_left_for_later(save, search, cache):
    path = save(layer("held", 128), layer("free"))
    job = jobs.share_of([(workload.read(path)[0], "forward")], jobs.Rank())[0]
    with Study([{}], 1, journal=jobs.journal_of(job, TARGET, Store(cache))):
        assert [row["trials"] for row in rows("tune", path, "--trials", 2, "--budget", "9s")] == [0, 2]
    assert [row["trials"] for row in rows("tune", path, "--trials", 2)] == [2, 0]


def test_a_merged_entry_is_not_replaced_by_a_shorter_search(save, search, cache):
    path = save(layer("a"))
    problem = workload.read(path)[0].problem("forward")
    merged = entry_for(task_of(problem), TARGET, "estimated", default_candidate(problem, TARGET), 20)
    Store(cache).write(merged)
    assert rows("tune", path, "--budget", "1s")[0]["trials"] == 2
    assert Store(cache).entries() == [merged]


def test_ranks_share_out_every_problem_once(request):
    layers = workload.read(request.config.rootpath / "tuning/real_layers.json")
    passes = [(layer, name) for layer in layers * 2 for name in layer.passes]
    shares = [jobs.share_of(passes, jobs.Rank(number, 8)) for number in range(8)]
    assert sorted(use for share in shares for job in share for use in job.uses) == list(range(len(passes)))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize(
    ("rank", "local", "message"), [("4", "0", "name no rank"), ("2", "2", "has no GPU of its own")]
)
@pytest.mark.cuda
def test_a_rank_without_a_place_is_refused(rank, local, message, simulator, monkeypatch):
    for name, value in {"RANK": rank, "WORLD_SIZE": "4", "LOCAL_RANK": local}.items():
        monkeypatch.setenv(name, value)
    assert message in tconv("tune", status=2).stderr


@pytest.mark.parametrize("has_torchrun", [False, True])
def test_a_rank_whose_pass_fails_exits_with_1_once_the_others_have_ended(
    has_torchrun, save, search, monkeypatch
):
    search.bound_us = lambda length, candidate: refused_if(length == 128)
    command, others = ("tune", save(layer("wrong", 128), layer("right")), "--trials", 1), []
    variables = {"RANK": "0", "WORLD_SIZE": "2"}
    if has_torchrun:
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
        variables |= {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def run_the_other_rank(seconds):
        monkeypatch.setenv("RANK", "1")
        others.extend(row["name"] for row in rows(*command))

    monkeypatch.setattr(ranks, "time", types.SimpleNamespace(monotonic=lambda: 0, sleep=run_the_other_rank))
    assert "wrong forward: none of 1 configs works" in tconv(*command, status=1).stderr
    assert others == ["right"] * has_torchrun


def test_a_batch_goes_on_until_a_config_works(save, search, monkeypatch):
    monkeypatch.setattr(Estimating, "default_trials", MEASURED_TRIALS)
    search.bound_us = lambda length, candidate: refused_if(len(search.tried) <= 10)
    (row,) = rows("tune", save(layer("a")), "--trials", 12, "--budget", "1h")
    assert (row["family"], row["trials"], len(row["failures"])) == ("gemm_gather", 12, 10)


def test_a_card_that_is_no_target_has_rates_for_its_spill_check():
    card = TARGET._replace(name="New GPU", arch="sm_121")
    assert floor_us(workload.parse_layer(layer("a")).problem("forward"), card) > 0


def test_a_journal_goes_on_after_another_family_has_learnt_its_problem(cache, monkeypatch):
    layer = workload.parse_layer({"input": [2, 4, 16, 16], "weight": [4, 1, 7, 7], "groups": 4})
    job, place = (
        jobs.Job(task_of(layer.problem("forward")), layer, "forward"),
        (TARGET, Store(cache)),
    )
    fewer = [family for family in job.task.families if family.name != "depthwise_loop"]
    with monkeypatch.context() as patch:
        patch.setattr(type(job.task), "FAMILIES", fewer)
        begun = jobs.journal_of(job, *place)
    assert len(fewer) < len(job.task.families)
    assert jobs.journal_of(job, *place) == begun

    problem, libraries = job.task.problem, [library_versions()[name] for name in ("torch", "triton")]
    name = digest([problem.geometry, problem.x, problem.y, [(family.name, 1) for family in fewer], libraries])
    named_after_families = Path(f"{Store(cache).stem('sm_90', job.task.key)}.{name}.log")
    named_after_families.parent.mkdir(parents=True)
    named_after_families.touch()
    assert jobs.journal_of(job, *place) == named_after_families != begun
