"""Checks each binary once in a process, before it first serves a call.

An entry names a config, and one config is several binaries, by the alignment of a call's sizes.
"""

import torch

from tconv import memos
from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate
from tconv.tuning import race
from tconv.tuning.task import OfflineTask

_valid: dict[tuple[Store, torch.device], set[object]] = memos.new()


def are_valid(binaries: tuple[object, ...], device: torch.device, store: Store) -> bool:
    return _valid.get((store, device), set()).issuperset(binaries)


def validate(task: OfflineTask, candidate: Candidate, device: torch.device, store: Store) -> None:
    """Raises KernelError or CrashError unless the candidate's binaries give right values."""
    with race.isolated(device):
        race.Race(smallest_alike(task, candidate, gpu.describe(device)), device).require_right(candidate)
    note_valid(task, candidate, device, store)


def note_valid(task: OfflineTask, candidate: Candidate, device: torch.device, store: Store) -> None:
    _valid.setdefault((store, device), set()).update(task.binaries(candidate, gpu.describe(device)))


def smallest_alike(task: OfflineTask, candidate: Candidate, info: DeviceInfo) -> OfflineTask:
    """The smallest copy of a task on which the candidate runs the same binaries."""
    wanted = task.binaries(candidate, info)
    return next((small for small in task.smaller() if small.binaries(candidate, info) == wanted), task)
