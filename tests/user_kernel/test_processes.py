"""Decorated kernels in processes of their own: isolated, interpreted, deployed and really compiled."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

from tconv.ops.user_kernel import pickling
from tconv.tuning import workers
from tests import commands
from tests.user_kernel import isolated
from tests.user_kernel.kernels import double, faulty, grid_for, run, tuned

INSTALL = "from tests.user_kernel import isolated; rig = isolated.install()"


def output_of(*arguments, **variables):
    environment = {**os.environ, **variables}
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, *arguments], cwd=root, env=environment, text=True)


@pytest.mark.long
@pytest.mark.cuda
def test_with_isolate_a_hang_and_a_crash_each_cost_one_trial(rig, monkeypatch):
    monkeypatch.setattr(workers, "_PROGRAM", f"{INSTALL}; {workers._PROGRAM}")
    assert (isolated.launch("cuda"), len(rig.launches)) == (32, 1)
    trials = isolated.double.study.trials
    assert {trial.params["BLOCK"]: trial.user_attrs.get("reason") for trial in trials} == {
        256: "it ran past the time limit of 5 s",
        128: "CrashError: tconv's kernel double BLOCK=128 FAULT=crash num_warps=4 num_ctas=1 num_stages=3 "
        "crashed: CUDA error: an illegal memory access was encountered",
        64: "in out, 100 of 100 values differ from the reference's",
        32: None,
        16: None,
    }
    assert len(trials) == 5


@pytest.mark.long
@pytest.mark.oldest
def test_in_the_interpreter_the_first_right_config_serves_and_nothing_is_stored(cache):
    program = "from tests.user_kernel import isolated; print(isolated.launch('cpu'))"
    assert output_of("-c", program, TRITON_INTERPRET="1") == "32\n"
    assert not list(cache.rglob("*.json"))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.bool, torch.float64])
def test_a_reference_of_any_dtype_reaches_the_worker(dtype):
    pickling._Pickler(file := io.BytesIO(), "").dump(values := torch.ones(2, 3).to(dtype).T)
    assert pickle.loads(file.getvalue()).float().equal(values.float())


@pytest.mark.oldest
def test_without_a_gpu_a_whole_graph_is_refused_with_the_way_out():
    kernel, grid = tuned(), grid_for(100)
    launch = torch.compile(lambda x, out: kernel[grid](x, out, 100), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"launch it inside a torch\.library\.custom_op"):
        launch(torch.ones(100), torch.zeros(100))


@pytest.mark.cuda
def test_a_kernel_that_no_other_process_can_import_is_not_isolated(rig, monkeypatch):
    monkeypatch.setattr(double.fn, "__module__", "__main__")
    monkeypatch.delattr("tests.user_kernel.kernels.double")
    with pytest.raises(RuntimeError, match=r"double is defined in __main__ .* top level of a module"):
        run(tuned(isolate=True))
    assert not rig.launches


@pytest.mark.cuda
def test_a_second_process_launches_the_exported_winner_without_optuna(rig, tmp_path):
    run(tuned())
    commands.tconv("cache", "export", tmp_path / "tuned.json")
    program = (
        f"{INSTALL}; import sys; from tests.user_kernel.kernels import run, tuned;"
        "print(run(tuned()), len(rig.launches), 'optuna' in sys.modules)"
    )
    assert output_of("-c", program, TCONV_CACHE=str(tmp_path / "tuned.json")) == "64 1 False\n"


@pytest.mark.long
@pytest.mark.cuda
def test_a_processs_first_search_keeps_no_tensor_alive(simulator):
    program = f"""{INSTALL}; import gc, torch, weakref; from tests.user_kernel.kernels import run, tuned
def step():
    local = torch.ones(1)
    run(tuned())
    return weakref.ref(local)
held = step(); gc.collect(); print(held())"""
    assert output_of("-c", program) == "None\n"


@pytest.mark.cuda
@pytest.mark.oldest
def test_a_config_that_triton_cannot_compile_costs_one_trial():
    kernel = tuned([*faulty("", "assert"), triton.Config({"BLOCK": 17, "FAULT": ""})])
    assert run(kernel) == 8
    trials = sorted(kernel.study.trials, key=lambda trial: trial.params["BLOCK"])
    first, second, third = (trial.user_attrs.get("reason") for trial in trials)
    assert first is None
    assert second.startswith("CompileTimeAssertionFailure")
    assert "power of 2" in third


@pytest.mark.kernel
@pytest.mark.long
def test_the_example_runs(device):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0") if device.type != "cpu" else ""
    lines = output_of("-m", "examples.own_kernel", "--size", "70", CUDA_VISIBLE_DEVICES=visible).splitlines()
    assert [line.split(": ")[:2] for line in lines] == [["matmul", "ROWS"], ["softmax", "ROWS"]]
