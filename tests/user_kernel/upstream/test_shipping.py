"""An unedited layer of fla-core goes from a recording to an export. `make test-upstream` installs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.cuda]

PROGRAM = """
import collections, json, sys
import cudasim, torch
from tools.gpu_check.adopted_layers import gated_delta_rule

torch.manual_seed(0)
step = gated_delta_rule(96, 1)
torch.save([tensor.cpu() for tensor in step()], sys.argv[1])
first = collections.Counter(launch.kernel for launch in cudasim.launches)
cudasim.launches.clear()
step()
second = collections.Counter(launch.kernel for launch in cudasim.launches)
has_optuna = "optuna" in sys.modules
print(json.dumps({"has_trials": first != second, "kernels": list(second), "has_optuna": has_optuna}))
"""


def tconv(*words, **variables):
    root = Path(__file__).parents[3]
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(root)])
    command, environment = (
        [sys.executable, "-m", "tconv", *map(str, words)],
        os.environ | {"PYTHONPATH": path},
    )
    return subprocess.check_output(command, cwd=root, env=environment | variables, text=True)


def test_flas_gated_delta_rule_is_recorded_widened_exported_and_served(
    simulator, cache, tmp_path, monkeypatch
):
    pytest.importorskip("einops", reason="needs fla-core, which `make test-upstream` installs")
    monkeypatch.setenv("TCONV_CACHE", str(cache))
    (script := tmp_path / "step.py").write_text(PROGRAM)
    calls, exported = tmp_path / "calls", tmp_path / "tuned.json"
    tconv("run", "--record", calls, script, tmp_path / "recorded.pt")
    rows = json.loads(tconv("tune", calls, "--wider", "--trials", 4, "--json"))
    tconv("cache", "export", exported)
    served = json.loads(
        tconv("run", script, tmp_path / "served.pt", TCONV_CACHE=str(exported), TCONV_STRICT="1")
    )

    assert (served["has_trials"], served["has_optuna"]) == (False, False)
    assert {row["kernel"] for row in rows} == set(served["kernels"]) and len(rows) == 11
    assert [row for row in rows if row["disagreed"] or not row["wider_gain"]] == []
    results = (torch.load(tmp_path / name) for name in ("served.pt", "recorded.pt"))
    for got, expected in zip(*results, strict=True):  # The output, and five gradients.
        torch.testing.assert_close(got, expected, rtol=0, atol=0.02 * expected.abs().max().item())
