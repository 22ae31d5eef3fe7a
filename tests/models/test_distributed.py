import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.models import ranks


@pytest.mark.long
def test_two_ranks_stay_in_step_with_one_process_under_ddp_and_fsdp(tmp_path):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, "-m", ranks.__name__, rank, tmp_path] for rank in "01"]
    processes = [subprocess.Popen(own, cwd=Path(__file__).parents[2], env=environment) for own in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    expected = ranks.trained(ranks.seeded(), [0, 1])
    for parameters, _ in first.values():
        torch.testing.assert_close(parameters, expected)
    # Three passes of three layers in two steps. Sharding first costs the one layer that was wrapped.
    assert [launches for _, launches in first.values()] == [18, 18, 18, 12]
