"""What the tuner, the race and `select` know of the thing that they tune."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from tconv.cache.entry import Entry
from tconv.cache.key import Key, title
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Candidate, Config, FamilyId
from tconv.launch.figures import Estimate
from tconv.tuning.timing import Call, Quartiles, device_times

Inputs = Sequence[Tensor | None]


class Run(Protocol):
    """A candidate that is compiled and loaded on a device."""

    def trial(self, inputs: Inputs) -> dict[str, Tensor]:
        """Runs once, and gives all that it writes or updates, by name. The inputs stay as they are."""

    def repeatable(self, inputs: Inputs) -> Callable[[], object]:
        """A call to be timed, which leaves the inputs as they are too."""


class Expected(NamedTuple):
    """The right values of one result, or of a part of it: a whole one in float64 may not fit in memory."""

    name: str
    values: Tensor
    part: tuple[slice, ...] = ()
    share: float | None = None
    """A tolerance in place of the task's."""


_Run = TypeVar("_Run", bound=Run, covariant=True)


class Task(abc.ABC, Generic[_Run]):
    """One problem, with the families that can compute it. Equal tasks hash alike, and pickle for a worker."""

    # What there is to choose from. None of this compiles.

    @property
    @abc.abstractmethod
    def key(self) -> Key: ...

    @property
    def layer_name(self) -> str:
        return self.key.layer_name

    @property
    def pass_name(self) -> str:
        return self.key.pass_name

    def __str__(self) -> str:
        return title(self.layer_name, self.pass_name, self.key.details)

    @property
    def has_rival(self) -> bool:
        """Whether a kernel serves only if it has beaten the `baseline`."""
        return False

    @property
    @abc.abstractmethod
    def families(self) -> Sequence[FamilyId]:
        """Those that can compute it."""

    @abc.abstractmethod
    def candidates(self, info: DeviceInfo) -> list[Candidate]:
        """Every legal config of each."""

    @abc.abstractmethod
    def default(self, info: DeviceInfo) -> Candidate:
        """One that is good untuned."""

    def contenders(self, info: DeviceInfo) -> Sequence[FamilyId]:
        """Those of its families that can beat the baseline on this device."""
        return self.families

    def first_contender(self, info: DeviceInfo) -> Candidate | None:
        """The default, or what a race has in its place if that cannot win."""
        return self.default(info)

    def legal_form(self, candidate: Candidate, info: DeviceInfo) -> Candidate | None:
        """A stored candidate as it can serve this problem, if it can."""
        return candidate if candidate in self.candidates(info) else None

    @property
    def known_families(self) -> Sequence[FamilyId]:
        """With those that take only other problems of its key."""
        return self.families

    def is_retired(self, entry: Entry) -> bool:
        """Whether the entry names a family that is gone, or that has been revised since."""
        known = [(None, None), *((family.name, family.revision) for family in self.known_families)]
        return (entry.family, entry.revision) not in known

    @property
    def cells(self) -> int | None:
        """The size that the time grows with, if there is one."""
        return None

    def growth_from(self, entry: Entry) -> float:
        """How many times the work of another's entry this one is."""
        return self.cells / entry.cells if self.cells and entry.cells else 1.0

    def may_borrow(self, entry: Entry) -> bool:
        """Whether an entry with this task's label is a guide to it."""
        return entry.key.identity == self.key.identity

    def lacked_us(self, entry: Entry, info: DeviceInfo) -> float:
        """What the baseline of a borrowed entry did and this task's does not, at this task's size."""
        return 0.0

    def candidate_named(self, name: str, config: Config) -> Candidate:
        return Candidate(next(family for family in self.families if family.name == name), config)

    @abc.abstractmethod
    def bind(self, candidate: Candidate, info: DeviceInfo, device: torch.device) -> _Run: ...

    # The check, and the race.

    @abc.abstractmethod
    def make_inputs(self, device: torch.device) -> Inputs:
        """The same each time, and without touching torch's own seed."""

    @abc.abstractmethod
    def expected(self, inputs: Inputs) -> Iterable[Expected]:
        """All that a run must write or update."""

    def tolerance(self, run: Run, dtype: torch.dtype) -> float:
        """For a result of this dtype: the share of an element's own size, plus of the typical one."""
        return 0.0

    def baseline(self, inputs: Inputs) -> Callable[[], object] | None:
        """PyTorch's way, for a task that `has_rival`. It leaves the inputs as they are."""
        return None

    def time(self, calls: Sequence[Call], device: torch.device, rounds: int) -> list[Quartiles]:
        return device_times(calls, device, rounds)

    def prepare_process(self) -> None:
        """Sets the switches of torch's that the problem assumes, in a worker that has none of its own."""


class OfflineTask(Task[_Run]):
    """One that can also be compiled, estimated and checked where there is no GPU."""

    @abc.abstractmethod
    def binaries(self, candidate: Candidate, info: DeviceInfo) -> tuple[object, ...]:
        """A name for each binary that a candidate runs, without compiling any."""

    @abc.abstractmethod
    def compile(self, candidate: Candidate, info: DeviceInfo) -> Estimate:
        """Raises KernelError if it does not compile or fit."""

    @abc.abstractmethod
    def check_without_gpu(self, candidate: Candidate, info: DeviceInfo) -> None:
        """Raises KernelError if a candidate is wrong in the interpreter. An estimate's winner must pass."""

    @abc.abstractmethod
    def exact_shape(self) -> list[object]:
        """The sizes and strides that its key rounds, as JSON. They are hashed into a journal's name."""

    def smaller(self) -> Iterator["OfflineTask[_Run]"]:
        """Smaller copies, the least first. One that runs the same binaries is checked in this one's place."""
        return iter(())

    def floor_us(self, info: DeviceInfo) -> float | None:
        """The least time that any kernel could take, if that is known."""
        return None
