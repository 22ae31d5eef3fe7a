import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from tconv import memos
from tconv.cache.store import Store
from tconv.cli.doctor import checks, self_test
from tconv.errors import TconvError
from tconv.hardware import gpu
from tconv.ops import task_of
from tconv.tuning.entries import entry_for
from tconv.tuning.workers import Pool
from tconv.workloads.workload import parse_layer
from tests.commands import rows, tconv
from tests.rigged import after_each_plan, plant_kernel_times

PROBLEM = parse_layer({"input": [2, 8, 16], "weight": [8, 1, 3], "groups": 8}).problem("forward")


@pytest.fixture
def no_self_test(monkeypatch):
    monkeypatch.setattr(self_test, "run", list)


@pytest.fixture
def card(simulator, inline_workers, monkeypatch):
    memos.forget()  # The self-test has one empty cache, whose plans would outlast a test.
    plant_kernel_times(monkeypatch)
    return gpu.describe(gpu.current())


def having(status, findings):
    found = [finding for finding in findings if finding["status"] == status]
    assert status != "problem" or all(finding["advice"] for finding in found)
    return [f"{finding['name']}: {finding['detail']} -> {finding['advice']}" for finding in found]


@pytest.mark.cuda
def test_on_a_gpu_the_self_test_runs_and_times_three_kernels_and_stores_nothing(card, launched, cache):
    text = tconv("doctor").stdout
    assert all(
        part in text for part in ("Simulated H100, sm_90", f"cuda {torch.version.cuda}", "No problems found.")
    )
    assert text.count("can be timed on the GPU") == 3
    assert set(launched.kinds) == {"fprop", "dgrad", "wgrad"}
    assert not cache.exists()


@pytest.mark.cuda
def test_a_wrong_kernel_fails_the_self_test(card, monkeypatch):
    after_each_plan(monkeypatch, lambda plan, result: result.add_(plan.problem.kind == "dgrad"))
    (problem,) = having("problem", rows("doctor", status=1))
    assert all(part in problem for part in ("transposed forward", "values differ", "TCONV_BACKEND=torch"))


def test_a_triton_that_does_not_load_is_a_finding(monkeypatch):
    def broken(*arguments, seconds):
        raise TconvError("a tuning process did not start: it exited with status 1: ImportError: libtriton")

    monkeypatch.setattr(Pool, "call", broken)
    (problem,) = having("problem", rows("doctor", status=1))
    assert "libtriton" in problem


@pytest.mark.slow
def test_without_a_gpu_real_workers_interpret_and_compile_whatever_the_variables(monkeypatch):
    monkeypatch.setattr(gpu, "current", lambda: None)
    monkeypatch.setenv("TCONV_BACKEND", "fast")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    findings = rows("doctor", status=1)
    assert [problem.split(":")[0] for problem in having("problem", findings)] == [
        "TCONV_BACKEND",
        "TRITON_INTERPRET",
    ]
    assert sum("compiles for sm_90" in line for line in having("ok", findings)) == 3


def test_with_no_triton_no_gpu_bad_variables_and_a_broken_cache_it_still_gets_to_the_end(tmp_path):
    (tmp_path / "cache").write_text("not a cache")
    script = "import sys; sys.modules['triton'] = None; from tconv.cli import app; app()"
    variables = {
        "CUDA_VISIBLE_DEVICES": "",
        "TCONV_BACKEND": "cuda",
        "TCONV_ON_MISS": "wait",
        "TCONV_CAHCE": "x",
        "TCONV_CACHE": str(tmp_path / "cache"),
    }
    done = subprocess.run(
        [sys.executable, "-c", script, "doctor", "--json"],
        env=os.environ | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    findings = json.loads(done.stdout)
    backend, on_miss, cache = having("problem", findings)
    assert "auto, triton, torch, not 'cuda'" in backend
    assert "correct TCONV_ON_MISS" in on_miss
    assert "is not a folder or an exported cache" in cache
    notes = " ".join(having("note", findings))
    assert all(
        part in notes for part in ("triton: not installed", "rename it to TCONV_CACHE", "torch sees none")
    )
    assert (findings[-1]["name"], findings[-1]["status"], done.returncode) == ("self-test", "ok", 1)


@pytest.mark.cuda
def test_it_tells_of_torn_stale_foreign_and_failed_entries(no_self_test, card, cache):
    entry = entry_for(task_of(PROBLEM), card, "measured", None, 1)
    Store(cache).write(entry._replace(device="Old GPU", versions={"torch": "1.0"}))
    torn = next(cache.glob("*/*")) / "n2-0123456789ab.json"
    torn.write_text("{")
    findings = rows("doctor", status=1)
    (problem,) = having("problem", findings)
    assert str(torn) in problem
    assert "tconv cache prune" in problem
    stale, foreign = having("note", findings)[-2:]
    assert "1 entries were made with another torch" in stale
    assert "no entry was measured on Simulated H100; it has some for Old GPU" in foreign
    assert torn.read_text() == "{"
    winner = entry_for(task := task_of(PROBLEM), card, "measured", task.default(card), 1)
    Store(cache).write(winner._replace(note="wider launch options"))
    assert not any("no kernel worked" in note for note in having("note", rows("doctor", status=1)))
    Store(cache).write(entry._replace(versions={"torch": "1.1"}, note="no compiler"))
    assert "no kernel worked for 1 passes" in having("note", rows("doctor", status=1))[-1]


@pytest.mark.parametrize(
    ("path", "cause"), [("file/below", "cannot be written"), ("no.json", "does not exist")]
)
def test_a_cache_that_cannot_serve_is_a_problem(path, cause, no_self_test, tmp_path):
    (tmp_path / "file").touch()
    (problem,) = having("problem", rows("doctor", "--cache", tmp_path / path, status=1))
    assert cause in problem


@pytest.mark.cuda
def test_an_old_gpu_is_told_what_is_raced_on_it(no_self_test, card, monkeypatch):
    monkeypatch.setattr(gpu, "describe", lambda device: card._replace(name="Old GPU", arch="sm_75"))
    assert any("only kernels that need none are raced" in note for note in having("note", rows("doctor")))


@pytest.mark.cuda
def test_old_libraries_and_a_missing_toolchain_are_problems(no_self_test, card, monkeypatch):
    monkeypatch.setattr(
        checks, "library_versions", lambda: {"tconv": "0", "torch": "2.9.1+cu128", "triton": "3.10"}
    )
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TRITON_CACHE_DIR", f"{__file__}/below")
    findings = rows("doctor", status=1)
    assert [problem.split(":")[0] for problem in having("problem", findings)] == ["torch", "triton cache"]
    assert any("torch.compile and tconv.autotune need it" in note for note in having("note", findings))


def test_a_check_that_breaks_or_warns_is_reported_and_the_rest_go_on(no_self_test, monkeypatch):
    def current():
        warnings.warn("CUDA initialization: the driver is too old", stacklevel=1)
        raise RuntimeError("error 803")

    monkeypatch.setattr(gpu, "current", current)
    findings = rows("doctor", status=1)
    assert "RuntimeError: error 803" in having("problem", findings)[0]
    assert any("the driver is too old" in note for note in having("note", findings))
    assert any(line.startswith("cache") for line in having("ok", findings))
