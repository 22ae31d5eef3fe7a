"""After `tconv compile`, a new process compiles nothing."""

import json
import os

import pytest
import torch

import tconv
from tconv.hardware import gpu
from tconv.kernels import default_choice
from tconv.launch.plan import Plan
from tconv.tuning import policy
from tests import commands
from tests.fake_gpu import FakeGpu
from tools import stand_in_driver

LAYER = {
    "input": [2, 8, 32],
    "weight": [8, 1, 3],
    "groups": 8,
    "bias": True,
    "activation": "prelu",
    "dtype": "float32",
}


@pytest.fixture
def layers(tmp_path):
    (path := tmp_path / "layers.json").write_text(json.dumps([LAYER | {"tf32": True}]))
    return path


@pytest.mark.long
@pytest.mark.oldest
def test_a_new_process_loads_the_winners_even_beside_inductor(layers, fake_gpu, tmp_path, monkeypatch):
    fake_gpu.skip_the_interpreter()
    fake_gpu.kernel_time = lambda plan: gpu.Timing(
        100 + (plan.choice == default_choice(plan.problem, plan.device)), 1
    )
    tuned = commands.rows("tune", layers, "--trials", 2)
    commands.tconv("cache", "export", file := tmp_path / "tuned.json")
    for name in ("TRITON_CACHE_DIR", "TRITON_PTXAS_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.setenv("TCONV_CACHE", str(file))
    (driver := tmp_path / "driver").mkdir()
    command = f"from tconv.cli import app; app(['compile', {str(layers)!r}, '--json'])"
    rows = json.loads(stand_in_driver.run(command, driver))
    assert [(row["family"], row["config"]) for row in rows] == [
        (row["family"], row["config"]) for row in tuned
    ]
    binaries = set(tmp_path.rglob("*.cubin"))
    assert len(binaries) >= 4

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "inductor" / "triton" / "0"))
    launches = stand_in_driver.run("from tests.cli.test_compile_command import serve; serve()", tmp_path)
    assert int(launches) >= 4  # Three passes, and the activation's gradient.
    assert set(tmp_path.rglob("*.cubin")) == binaries


def serve():
    """A training step through Triton's launcher. The driver computes nothing, so nothing is checked."""
    from torch._inductor.runtime import compile_tasks

    library, patch = stand_in_driver.activate(), pytest.MonkeyPatch()
    compile_tasks._set_triton_ptxas_path()
    before = dict(os.environ)
    FakeGpu(patch)
    patch.setattr(policy.Vetted, "check", lambda *_: None)
    bind = lambda task, choice, device, where: Plan(task.problem, choice, device, torch.device("cuda", 0))  # noqa: E731
    patch.setattr("tconv.kernels.task.FamilyTask.bind", bind)
    x, w, bias, slope = (torch.ones(shape, requires_grad=True) for shape in ((2, 8, 32), (8, 1, 3), 8, 8))
    with tconv.options(strict=True):
        tconv.conv1d(x, w, bias, groups=8, activation="prelu", slope=slope).square().sum().backward()
    assert dict(os.environ) == before
    print(stand_in_driver.launch_counter(library).value)


def test_without_entries_it_takes_the_defaults_and_where_torch_has_won_nothing(layers, fake_gpu, monkeypatch):
    monkeypatch.setattr("tconv.workloads.compiling.launches_of", lambda *_: [])
    (first, *_), (default, *_) = (
        commands.rows(name, layers, "--target", "sm_90") for name in ("compile", "inspect")
    )
    assert (first["family"], first["config"], first["device"]) == (
        default["family"],
        default["config"],
        "sm_90",
    )
    fake_gpu.skip_the_interpreter()
    fake_gpu.torch_time = gpu.Timing(1.0, 1.0)
    commands.tconv("tune", layers, "--trials", 1)
    assert {(row["family"], row["device"]) for row in commands.rows("compile", layers)} == {
        ("torch", "Fake GPU")
    }
