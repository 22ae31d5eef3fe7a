"""After `tconv compile`, a new process compiles nothing."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tconv
from tconv.cache.store import Store
from tconv.hardware.device import target
from tconv.ops import task_of
from tconv.tuning.entries import entry_for
from tconv.workloads import workload
from tests import commands
from tools import cudasim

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


@pytest.mark.cuda
@pytest.mark.long
@pytest.mark.oldest
def test_a_new_process_loads_the_winners_with_no_compiler_even_beside_inductor(
    layers, simulator, tmp_path, monkeypatch
):
    def output_of(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=Path(__file__).parents[2], text=True)

    tuned = commands.rows("tune", layers, "--trials", 3)
    assert any(row["triton_us"] < row["default_us"] for row in tuned)
    commands.tconv("cache", "export", file := tmp_path / "tuned.json")
    for name in ("TRITON_CACHE_DIR", "TRITON_PTXAS_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.setenv("TCONV_CACHE", str(file))
    rows = json.loads(output_of("-m", "tconv", "compile", layers, "--target", "sm_90", "--json"))
    assert [(row["family"], row["config"]) for row in rows] == [
        (row["family"], row["config"]) for row in tuned
    ]
    binaries = set(tmp_path.rglob("*.cubin"))
    assert len(binaries) >= 4

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "inductor" / "triton" / "0"))
    monkeypatch.setenv("PATH", str(tmp_path))  # No compiler.
    monkeypatch.delenv("CC", raising=False)
    kernels = output_of("-c", "from tests.cli.test_compile_command import serve; serve()").split()
    assert {*(row["family"] for row in tuned), "activation_gradient"} <= set(kernels)
    assert set(tmp_path.rglob("*.cubin")) == binaries
    assert not list(tmp_path.rglob("*.so"))


def serve():
    """A training step under the default backend. Prints the kernels that ran."""
    from torch._inductor.runtime import compile_tasks

    compile_tasks._set_triton_ptxas_path()
    torch.cuda.init()
    before = dict(os.environ)
    x, w, bias, slope = (
        torch.ones(shape, device="cuda", requires_grad=True) for shape in ((2, 8, 32), (8, 1, 3), 8, 8)
    )
    with tconv.options(strict=True):
        tconv.conv1d(x, w, bias, groups=8, activation="prelu", slope=slope).square().sum().backward()
    assert dict(os.environ) == before
    print(*(launch.kernel for launch in cudasim.launches))


def test_a_kernel_that_does_not_compile_is_named(layers, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("no room")

    monkeypatch.setattr("triton.compile", refuse)
    monkeypatch.setattr("tconv.launch.triton_api.compiler._binaries", {})
    result = commands.tconv("compile", layers, "--target", "sm_90", status=1)
    assert re.search(r"tconv: depthwise_\w+ does not compile for sm_90: no room", result.stderr)
    assert not result.stdout


def test_without_entries_it_takes_the_defaults_and_where_torch_has_won_nothing(layers, cache, monkeypatch):
    monkeypatch.setattr("tconv.workloads.compiling.launches_of", lambda *_: [])
    (first, *_), (default, *_) = (
        commands.rows(name, layers, "--target", "sm_90") for name in ("compile", "inspect")
    )
    assert (first["family"], first["config"], first["device"]) == (
        default["family"],
        default["config"],
        "sm_90",
    )
    (layer,), card = workload.read(layers), target("sm_90")._replace(name="A card")
    for pass_name in layer.with_alternatives().passes:
        task = task_of(layer.problem(pass_name))
        entry = entry_for(task, card, "measured", task.default(card), 1)
        Store(cache).write(entry._replace(winner="torch", triton_us=100.0, torch_us=1.0))
    assert {(row["family"], row["device"]) for row in commands.rows("compile", layers)} == {
        ("torch", "A card")
    }
