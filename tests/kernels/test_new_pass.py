"""A pass that is no convolution needs only a place among the families to be checked, tuned and cached."""

import dataclasses
import math
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from tconv import memos, settings
from tconv.cache import key as keys
from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.hardware.device import target
from tconv.launch.family import Family, Scope, combinations
from tconv.launch.launch import Dynamic, Launch
from tconv.launch.layout import Layout
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv import kernels
from tconv.tuning import policy
from tconv.tuning.family_task import FamilyTask
from tconv.tuning.task import Expected
from tconv.tuning.tuner import Estimating
from tests import commands
from tests.kernels.contract import CASES, problems

CPU = torch.device("cpu")


class Tally(NamedTuple):
    """Adds x to a running total in place, and gives the total's square and x's signs."""

    length: int
    features: frozenset = frozenset()
    kind: str = "tally"

    @property
    def tensors(self):
        x = TensorSpec("x", "read", torch.float16, (self.length,))
        return (
            x,
            x._replace(name="total", access="update", dtype=torch.float32, layout=Layout((1,))),
            x._replace(name="square", access="write"),
            x._replace(name="signs", access="write", dtype=torch.int32),
        )


@triton.jit
def tally(length, signs, square, total, x, BLOCK: tl.constexpr, GAIN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < length).to(tl.float32)
    before = tl.load(total + at, at < length)
    tl.store(total + at, before + GAIN * values, at < length)
    tl.store(square + at, ((before + values) * (before + values)).to(tl.float16), at < length)
    tl.store(signs + at, tl.where(values < 0, -1, 1), at < length)


def family(gain=1, **changes):
    def launches(problem, config, device):
        arguments = {spec.name: spec for spec in problem.tensors} | changes
        arguments |= {"length": Dynamic(problem.length), "BLOCK": config["block"], "GAIN": gain}
        return [Launch(tally, ceil_div(problem.length, config["block"]), arguments, 1)]

    space = list(combinations(block=(32, 64, 128)))
    return Family(
        "tally", 1, Scope(("tally",)), lambda _: True, lambda *_: space, lambda *_: space[0], launches
    )


class Identity(NamedTuple):
    dtype: str


class Bucket(NamedTuple):
    length: int


class TallyKey(NamedTuple):
    identity: Identity
    bucket: Bucket

    kind = label = "tally"
    form = layouts = ()
    sizes = property(lambda key: key.bucket)

    def distance(self, other):
        return abs(math.log2(self.bucket.length / other.bucket.length))

    def unlikeness(self, other):
        return self.distance(other) if isinstance(other, TallyKey) else math.inf


class TallyTask(FamilyTask):
    @property
    def key(self):
        return TallyKey(Identity("float16"), Bucket(next_power_of_2(self.problem.length)))

    def expected(self, inputs):
        x, total = (own.double() for own in inputs)
        total = total + x
        return [Expected("total", total), Expected("square", total**2), Expected("signs", 1 - 2 * (x < 0))]


TASK = TallyTask(Tally(100))


@pytest.fixture
def listed(monkeypatch):
    monkeypatch.setitem(keys.KEY_TYPES, "tally", TallyKey)
    monkeypatch.setitem(keys.CONFIG_TYPES, "tally", dict[str, int])
    others = kernels.FAMILIES
    return lambda own: monkeypatch.setattr(kernels, "FAMILIES", (own, *others))


def serve(device=CPU, **changes):
    plan, _ = policy.run_for(TASK, device, settings.current()._replace(**changes))
    x, total = torch.arange(-50.0, 50).to(device).half() / 8, torch.ones(100, device=device)
    square, signs = plan(x, total)
    assert torch.equal(total, 1 + x.float())
    assert torch.equal(square, (total**2).half())
    assert (signs.dtype, signs.tolist()) == (torch.int32, [-1] * 50 + [1] * 50)
    return plan


@pytest.mark.kernel
def test_it_runs(listed, launched, device):
    listed(family())
    serve(device, backend="triton")
    assert launched.kernels == ["tally"]


def test_it_is_searched_stored_exported_and_served(listed, fake_gpu, cache, tmp_path):
    listed(family())
    fake_gpu.kernel_time = lambda plan: gpu.Timing(10 + abs(plan.candidate.config["block"] - 64), 1)
    assert serve(on_miss="tune").candidate.config == {"block": 64}
    (row,) = commands.rows("cache", "show")
    assert (row["pass"], row["family"], row["triton_us"], row["trials"]) == ("tally", "tally", 10, 3)
    commands.tconv("cache", "export", exported := tmp_path / "tuned.json")
    assert Store(exported).entries() == Store(cache).entries()
    memos.forget()
    fake_gpu.timed.clear()
    assert serve(cache=str(exported), on_miss="error").candidate.config == {"block": 64}
    assert not fake_gpu.timed


def test_it_is_estimated_without_a_gpu(listed, inline_workers):
    listed(family())
    with Estimating(target("sm_90"), 60) as tuner:
        entry = tuner.tune(TASK, [], 2)
    assert (entry.kind, entry.family, entry.trials) == ("estimated", "tally", 2)
    assert entry.bound_us > 0


def test_a_wrong_update_fails_the_race(listed, fake_gpu):
    listed(family(gain=2))
    with pytest.warns(UserWarning, match="of 100 values differ"):
        assert policy.run_for(TASK, CPU, settings.current()) == (None, True)


def test_families_get_only_the_passes_and_features_that_they_declare(listed):
    listed(own := family())
    assert kernels.families_for(Tally(100)) == [own]
    assert kernels.families_for(Tally(100, frozenset({"bias"}))) == []
    forward = problems(CASES["depthwise_3x3"], bias=True)[0]
    assert own not in (general := kernels.families_for(forward))
    assert not dataclasses.replace(general[-1], scope=Scope(("fprop",))).supports(forward)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x": Tally(100).tensors[0]._replace(access="update")}, "where its problem has"),
        ({"x": Tally(100).tensors[0]._replace(name="y")}, "where its problem has None"),
        (
            {name: TensorSpec.scratch("spare", torch.float32, len(name)) for name in ("signs", "square")},
            "where its problem has",
        ),
        ({"WIDTH": 3}, r"differ in \['WIDTH'\]"),
    ],
)
def test_a_launch_that_does_not_match_is_refused(changes, cause, listed):
    listed(family(**changes))
    with pytest.raises(TypeError, match=cause):
        serve(backend="triton")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"is_present": False}, "must be present"), ({"access": "update"}, "x needs a layout")],
)
def test_a_pass_whose_tensors_no_plan_can_take_is_refused(changes, cause, listed, monkeypatch):
    listed(family())
    x, *others = Tally(100).tensors
    monkeypatch.setattr(Tally, "tensors", (x._replace(**changes), *others))
    with pytest.raises(TypeError, match=cause):
        serve(backend="triton")
