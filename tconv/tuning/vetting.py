"""Checks each binary once in a process, before it first serves a call.

An entry names a config, and one config is several binaries, by the alignment of a call's sizes.
"""

import torch

from tconv.hardware import gpu
from tconv.hardware.device import Device
from tconv.launch.family import Choice
from tconv.tuning import race
from tconv.tuning.task import OfflineTask


class Vetted(set[object]):
    """The binaries that have given right values on one GPU."""

    def check(self, task: OfflineTask, choice: Choice, where: torch.device) -> None:
        """Adds a choice's binaries, or raises KernelError or CrashError."""
        device = gpu.describe(where)
        with race.isolated(where):
            race.Race(smallest_alike(task, choice, device), where).require_right(choice)
        self.update(task.binaries(choice, device))


def smallest_alike(task: OfflineTask, choice: Choice, device: Device) -> OfflineTask:
    """The smallest copy of a task on which the choice runs the same binaries."""
    wanted = task.binaries(choice, device)
    return next((small for small in task.smaller() if small.binaries(choice, device) == wanted), task)
