"""Who wins, given the two device times: in eager calls, under graph capture, and by the objective."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tconv
from tconv.hardware import gpu
from tconv.ops import task_of
from tconv.ops.conv.op import CONV
from tconv.runtime import plan_cache
from tconv.runtime.select import select
from tconv.settings import current
from tests import commands
from tests.kernels.contract import problems
from tests.oracle import Case, check
from tests.tasks import default_candidate
from tests.runtime.support import CASE, FORWARD, forward, restart, stored

CPU = torch.device("cpu")


def kernel_serves(launched):
    forward()
    launched.clear()
    forward()
    return bool(launched)


@pytest.mark.parametrize(
    ("kernel", "rival", "in_eager", "on_the_device"),
    [
        ((10, 30), (30, 5), True, True),
        ((11, 5), (30, 5), False, True),
        ((25, 5), (5, 90), False, False),  # A rival that is slow on the host is not slow.
        ((8, 5), (10, 5), False, True),
        ((8.5, 5), (10, 5), False, False),
        ((950, 5), (1000, 5), True, True),
        ((951, 5), (1000, 5), False, False),
    ],
)
def test_a_kernel_serves_by_what_it_saves(kernel, rival, in_eager, on_the_device, fake_gpu, launched, cache):
    fake_gpu.kernel_time, fake_gpu.torch_time = lambda plan: gpu.Timing(*kernel), gpu.Timing(*rival)
    assert kernel_serves(launched) == in_eager
    (entry,) = stored(cache)
    assert (entry.triton_us, entry.torch_us, entry.clock) == (kernel[0], rival[0], "device")
    assert entry.config == default_candidate(FORWARD, fake_gpu.info).config
    assert (entry.winner == "triton") == in_eager != has_torch_won(task_of(FORWARD), fake_gpu.info, current())
    fake_gpu.capturing = True
    assert kernel_serves(launched) == on_the_device
    fake_gpu.capturing = False
    assert kernel_serves(launched) == in_eager
    restart()
    with tconv.options(objective="device"):
        assert (
            kernel_serves(launched)
            == on_the_device
            != has_torch_won(task_of(FORWARD), fake_gpu.info, current())
        )
        assert (commands.rows("cache", "show")[0]["family"] != "torch") == on_the_device
    assert len(fake_gpu.timed) == 2


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("is_new_process", [False, True])
def test_a_warm_site_holds_both_steps(activation, is_new_process, fake_gpu, launched, monkeypatch):
    fake_gpu.kernel_time, fake_gpu.torch_time = lambda plan: gpu.Timing(5, 5), gpu.Timing(15, 5)
    case = Case((4, 4, 12), (4, 1, 3), padding=1, groups=4, activation=activation)
    check(case, "cpu")
    if is_new_process:
        restart()
        check(case, "cpu")
    monkeypatch.setattr(plan_cache, "select", None)
    for fake_gpu.capturing in (True, False, True):
        launched.clear()
        is_torchs = not isinstance(check(case, "cpu").grad_fn, torch.autograd.function.BackwardCFunction)
        assert (launched.kinds, is_torchs) == (
            (["fprop", "backward"], False) if fake_gpu.capturing else ([], True)
        )


def test_the_variable_sets_the_objective(monkeypatch):
    monkeypatch.setenv("TCONV_OBJECTIVE", "device")
    assert current().objective == "device"
    with pytest.raises(ValueError, match="objective must be one of auto, device, not 'host'"):
        tconv.configure(objective="host")


def test_a_saving_within_the_noise_is_torchs(fake_gpu, launched, cache):
    kernel, rival = itertools.cycle((850, 920, 990)), itertools.cycle((930, 1000, 1070))
    fake_gpu.kernel_time = lambda plan: gpu.Timing(next(kernel), 1)
    fake_gpu.call_time = lambda call: gpu.Timing(next(rival), 1)
    with tconv.options(objective="device"):
        assert not kernel_serves(launched)
    assert [(entry.triton_us, entry.torch_us, entry.noise_us) for entry in stored(cache)] == [
        (920, 1000, 140)
    ]


def test_a_verdict_from_a_busy_gpu_serves_this_process_and_is_not_stored(fake_gpu, launched, cache):
    times = itertools.cycle((1000, 3000))
    fake_gpu.call_time = lambda call: gpu.Timing(next(times), 1)
    assert kernel_serves(launched)
    assert (stored(cache), len(fake_gpu.timed)) == ([], 2)


def test_nothing_is_timed_while_launches_block(fake_gpu, launched, cache, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    forward()
    assert (launched, fake_gpu.timed, stored(cache)) == ([], [], [])
    for command in ("tune", "bench"):
        assert "CUDA_LAUNCH_BLOCKING is set" in commands.tconv(command, status=2).stderr


@pytest.mark.parametrize("padding", [1, [(0, 2), 1]])
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_the_rival_of_each_pass_is_the_operator_of_torchs_own_layer(op, padding, fake_gpu):
    case, seen = Case((2, 4, 6, 5), (4, 1, 3, 3), op, stride=2, padding=padding, groups=4), []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, named=None):
            if "convolution" in str(function):
                seen.append((function.__name__, next(own for own in arguments if isinstance(own, bool))))
            return function(*arguments, **(named or {}))

    def time(call):
        if call not in fake_gpu.warm:
            with Operators():
                call()
        return gpu.Timing(1, 1)

    fake_gpu.call_time = time
    check(case, "cpu")
    names = ["convolution.default", *["convolution_backward.default"] * 2]
    assert seen == [(name, case.transposed) for name in names]


@pytest.mark.parametrize("is_on", [False, True])
def test_a_race_meets_cudnn_as_the_caller_has_set_it(is_on, fake_gpu, cache, monkeypatch):
    seen = set()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", is_on)
    fake_gpu.call_time = lambda call: seen.add(torch.backends.cudnn.benchmark) or gpu.Timing(1, 1)
    forward()
    assert seen == {entry.cudnn_benchmark for entry in stored(cache)} == {is_on}


@pytest.mark.parametrize(
    ("weight", "groups", "is_raced"),
    [((32, 1, 3, 3), 32, True), ((32, 1, 9, 9), 32, True), ((32, 16, 3, 3), 2, False)],
)
def test_below_sm_80_no_kernel_with_dots_is_raced(weight, groups, is_raced, fake_gpu):
    fake_gpu.info = fake_gpu.info._replace(arch="sm_75")
    fake_gpu.skip_the_interpreter(in_calls_too=True)
    plans = []
    fake_gpu.kernel_time = lambda plan: plans.append(plan) or gpu.Timing(1, 1)
    layer = tconv.nn.Conv2d(32, 32, weight[2:], groups=groups).half()
    with torch.no_grad():
        (row,) = tconv.explain(layer, torch.ones(1, 32, 24, 24).half()).rows
    assert (bool(plans), row.kernel != "torch", "sm_80 or later" not in row.reason) == (is_raced,) * 3
    assert not any(launch.dot_multiply_adds for plan in plans for launch in plan.launches)


def test_explain_says_why_a_faster_kernel_does_not_serve(fake_gpu):
    fake_gpu.kernel_time, fake_gpu.torch_time = lambda plan: gpu.Timing(5, 5), gpu.Timing(15, 5)
    with torch.no_grad():
        (row,) = tconv.explain(tconv.nn.Conv1d(4, 4, 3, groups=4), CASE.tensors("cpu")[0]).rows
    assert (row.kernel, row.triton_us, row.torch_us) == ("torch", 5, 15)
    assert "saves less than it costs the host" in row.reason


@pytest.mark.parametrize("obstacle", ["determinism", "no tensor cores"])
def test_where_no_race_can_run_a_traced_graph_gets_torchs_operator(obstacle, fake_gpu, monkeypatch):
    dense = problems(Case((2, 16, 12), (16, 16, 3), "conv_transpose"))[0]
    assert not has_torch_won(task_of(dense), fake_gpu.info, current())
    if obstacle == "determinism":
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    else:
        fake_gpu.info = fake_gpu.info._replace(arch="sm_75")
    assert has_torch_won(task_of(dense), fake_gpu.info, current())
    assert not has_torch_won(task_of(dense), fake_gpu.info, current()._replace(on_miss="error"))


def has_torch_won(task, info, options):
    decision = select(CONV, task.problem, info, options)
    return not (decision.candidate or decision.to_race)
