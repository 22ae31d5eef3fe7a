import json

import pytest

from tconv import gpu
from tests import gpu_check


def test_the_time_limits_add_up_to_under_8_minutes():
    assert sum(seconds for _, _, seconds in gpu_check.steps("cuda", "cache")) <= 450


def test_a_step_that_fails_or_hangs_does_not_stop_the_next(fake_gpu, monkeypatch, tmp_path):
    scripts = {"a": "print('so far'); import time; time.sleep(60)", "b": "exit(3)", "c": "print('done')"}
    steps = [(name, ["-c", script], 2 if name == "a" else 60) for name, script in scripts.items()]
    monkeypatch.setattr(gpu_check, "steps", lambda *arguments: steps)
    assert gpu_check.main(tmp_path) == 1
    report = json.loads((tmp_path / "run.json").read_text())
    assert [step["status"] for step in report["steps"].values()] == ["timed out", 3, 0]
    assert (report["device"]["name"], (tmp_path / "c").read_text()) == ("Fake GPU", "done\n")


def test_without_a_gpu_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "current", lambda: None)
    with pytest.raises(SystemExit, match="needs a GPU"):
        gpu_check.main(tmp_path)
