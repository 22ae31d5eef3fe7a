"""Who wins, given the two device times: in eager calls, under graph capture, and by the objective."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tconv
from tconv.cache.store import Store
from tconv.launch.plan import launches_for
from tconv.ops import task_of
from tconv.ops.causal.op import CAUSAL_OP
from tconv.runtime import plan_cache
from tconv.settings import current
from tconv.tuning.timing import Quartiles
from tests import commands
from tests.kernels.contract import problems
from tests.oracle import Case
from tests.runtime.support import CARD, CASE, DEFAULT, decide, forward, measured, replayed, restart, stored


def kernel_serves(launched, capture=False):
    forward()
    launched.clear()
    forward(capture=capture)
    return bool(launched)


@pytest.mark.parametrize(
    ("triton_us", "torch_us", "in_eager", "on_the_device"),
    [
        (10, 30, True, True),
        (11, 30, False, True),
        (25, 5, False, False),
        (8, 10, False, True),
        (8.5, 10, False, False),
        (950, 1000, True, True),
        (951, 1000, False, False),
    ],
)
def test_a_kernel_serves_by_what_it_saves(triton_us, torch_us, in_eager, on_the_device, cache):
    Store(cache).write(measured(triton_us=triton_us, torch_us=torch_us))
    for objective, wins in (("auto", in_eager), ("device", on_the_device)):
        with tconv.options(objective=objective):
            assert (decide().candidate, decide().to_race) == (DEFAULT if wins else None, ())
            assert (commands.rows("cache", "show")[0]["family"] != "torch") == wins


@pytest.mark.cuda
def test_a_kernel_that_saves_less_than_the_hosts_time_serves_under_capture(torch_us, launched, cache):
    torch_us(10)
    assert [kernel_serves(launched, capture) for capture in (False, True, False)] == [False, True, False]
    (entry,) = stored(cache)
    assert (entry.winner, entry.config, entry.clock) == ("torch", DEFAULT.config, "device")
    with tconv.options(objective="device"):
        assert kernel_serves(launched)
    with torch.no_grad():
        (row,) = tconv.explain(tconv.nn.Conv1d(4, 4, 3, 1, 1, groups=4).cuda(), CASE.tensors("cuda")[0]).rows
    assert (row.kernel, row.triton_us, row.torch_us) == ("torch", entry.triton_us, entry.torch_us)
    assert "saves less than it costs the host" in row.reason
    assert stored(cache) == [entry]


@pytest.mark.cuda
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("is_new_process", [False, True])
def test_a_warm_site_holds_both_steps(activation, is_new_process, times, launched, monkeypatch):
    times.kernel_us, times.torch_us = lambda plan: 5, lambda call: 15
    case = Case((4, 4, 12), (4, 1, 3), padding=1, groups=4, layout="contiguous", activation=activation)
    values = case.tensors("cuda")

    def step(convolve=case.run):
        y = convolve(*(leaves := [value.detach().requires_grad_() for value in values]))
        return y, *torch.autograd.grad(y, leaves, torch.ones_like(y))

    expected = step(case.reference)
    step()
    if is_new_process:
        restart()
        step()
    asked, select = set(), plan_cache.select
    monkeypatch.setattr(
        plan_cache, "select", lambda op, *rest, **named: asked.add(op) or select(op, *rest, **named)
    )
    times.timed.clear()
    for capture in (True, False, True):
        launched.clear()
        results = replayed(step) if capture else step()
        torch.testing.assert_close(results, expected)
        is_ours = isinstance(results[0].grad_fn, torch.autograd.function.BackwardCFunction)
        assert (launched.kinds, is_ours) == (["fprop", "backward"] * capture, capture)
    # Whether the backward pass may recompute the activation is asked only where the forward pass fuses it.
    assert (asked, times.timed) == ({CAUSAL_OP} if activation else set(), [])


def test_the_variable_sets_the_objective(monkeypatch):
    monkeypatch.setenv("TCONV_OBJECTIVE", "device")
    assert current().objective == "device"
    with pytest.raises(ValueError, match="objective must be one of auto, device, not 'host'"):
        tconv.configure(objective="host")


@pytest.mark.cuda
def test_a_saving_within_the_noise_is_torchs(times, launched, cache):
    times.kernel_us = lambda plan: Quartiles(850, 920, 990)
    times.torch_us = lambda call: Quartiles(930, 1000, 1070)
    with tconv.options(objective="device"):
        assert not kernel_serves(launched)
    (entry,) = stored(cache)
    assert (entry.triton_us, entry.torch_us, entry.noise_us) == (920, 1000, 140)


@pytest.mark.cuda
def test_a_race_on_a_busy_gpu_serves_this_process_and_is_not_stored(times, launched, cache):
    times.torch_us = lambda call: Quartiles(1000, 1000, 3000)
    assert kernel_serves(launched)
    assert (stored(cache), len(times.timed)) == ([], 2)


@pytest.mark.cuda
def test_nothing_is_timed_while_launches_block(times, launched, cache, monkeypatch):
    torch.cuda.init()
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    with pytest.warns(UserWarning, match="races nothing while CUDA_LAUNCH_BLOCKING is set"):
        forward()
    assert (launched, times.timed, stored(cache)) == ([], [], [])
    for command in ("tune", "bench"):
        assert "CUDA_LAUNCH_BLOCKING is set" in commands.tconv(command, status=2).stderr


@pytest.mark.parametrize("padding", [1, [(0, 2), 1]])
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_the_rival_of_each_pass_is_the_operator_of_torchs_own_layer(op, padding):
    case, seen = Case((2, 4, 6, 5), (4, 1, 3, 3), op, stride=2, padding=padding, groups=4), []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, named=None):
            if "convolution" in str(function):
                seen.append((function.__name__, next(flag for flag in arguments if isinstance(flag, bool))))
            return function(*arguments, **(named or {}))

    for task in map(task_of, problems(case)):
        baseline = task.baseline(task.make_inputs(torch.device("cpu")))
        with Operators():
            baseline()
    names = ["convolution.default", *["convolution_backward.default"] * 2]
    assert seen == [(name, case.transposed) for name in names]


@pytest.mark.parametrize(
    ("weight", "groups", "is_raced"),
    [((32, 1, 3, 3), 32, True), ((32, 1, 9, 9), 32, True), ((32, 16, 3, 3), 2, False)],
)
def test_below_sm_80_no_kernel_with_dots_is_raced(weight, groups, is_raced):
    card = CARD._replace(arch="sm_75")
    problem = problems(Case((1, 32, 24, 24), weight, groups=groups, dtype="float16", layout="contiguous"))[0]
    decision = decide(problem, card, strict=True)
    assert (bool(decision.to_race), bool(decision.candidate), "sm_80 or" not in decision.reason) == (
        is_raced,
    ) * 3
    for candidate in decision.to_race:
        assert not any(launch.dot_multiply_adds for launch in launches_for(problem, candidate, card))
