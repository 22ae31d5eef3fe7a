"""Checks each binary once in a process, before it first serves a call.

An entry names a config, and one config is several binaries, by the alignment of a call's sizes.
"""

import torch

from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate
from tconv.tuning import race
from tconv.tuning.task import OfflineTask


class Validated(set[object]):
    """The binaries that have given right values on one GPU."""

    def check(self, task: OfflineTask, candidate: Candidate, device: torch.device) -> None:
        """Adds a choice's binaries, or raises KernelError or CrashError."""
        info = gpu.describe(device)
        with race.isolated(device):
            race.Race(smallest_alike(task, candidate, info), device).require_right(candidate)
        self.update(task.binaries(candidate, info))


def smallest_alike(task: OfflineTask, candidate: Candidate, device: DeviceInfo) -> OfflineTask:
    """The smallest copy of a task on which the choice runs the same binaries."""
    wanted = task.binaries(candidate, device)
    return next((small for small in task.smaller() if small.binaries(candidate, device) == wanted), task)
