"""What an operator provides. `tconv.ops` lists the operators, and every tool loops over that list."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from tconv.cache.key import Key
from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Family
from tconv.launch.sizes import Shape
from tconv.runtime.decision import Decision
from tconv.runtime.fields import Record, Vocabulary
from tconv.runtime.layer import Layer
from tconv.tuning.task import Task

_Problem = TypeVar("_Problem")


class Runner(Protocol):
    """A `Plan`, or PyTorch in its place. It takes and returns a problem's `tensors`, None if absent.

    Only a plan writes its results `into` the tensors that it is offered.
    """

    def __call__(self, *given: Any, save_preact: bool = True, into: Any = ()) -> Sequence[Tensor]: ...


class Unfused(NamedTuple):
    """The passes that a fused one replaces. It must beat them, as well as PyTorch."""

    parts: Sequence[tuple["Op", Any]]
    time_us: Callable[[Decision, Sequence[Decision], DeviceInfo], float | None]
    """Theirs, from the fused pass's own decision and the parts'. None if it is unknown."""
    requires: Sequence[tuple[str, "Op", Any]] = ()
    """Other problems that kernels must serve too, each with its name in a reason."""
    is_optional: bool = False
    """Whether a cache that has the parts lacks nothing. The fused pass is then never a miss."""
    is_raced_in_a_step: bool = False
    """Whether an optional pass's race would hold up a running step. It has none if its parts have entries."""


@dataclasses.dataclass(frozen=True)
class Op(abc.ABC, Generic[_Problem]):
    """Importing one loads no Triton. Only `families` and `task` do."""

    problem_types: ClassVar[tuple[type, ...]]

    @abc.abstractmethod
    def key(self, problem: _Problem) -> Key: ...

    @abc.abstractmethod
    def families(self) -> Sequence[Family]: ...

    @abc.abstractmethod
    def task(self, problem: _Problem) -> Task: ...

    def reference(self, problem: _Problem) -> Runner | None:
        """PyTorch in a plan's place. None where the caller has a way round the whole pass."""
        return None

    def unfused(self, problem: _Problem) -> Unfused | None:
        return None

    def is_out_of_sight(self, key: Key) -> bool:
        """Whether the key's entries are of kernels that `families` cannot list, so that none is pruned."""
        return False

    # Its layers in workloads.

    fields: ClassVar[tuple[str, ...]] = ()
    """Those that its layers may have, beside the labels, `op` and `passes`."""
    passes: ClassVar[tuple[str, ...]] = ()
    """The names of its passes, in the order in which they run."""

    def operations(self, record: Record) -> Vocabulary:
        """The values of the field `op` that it adds."""
        return {}

    def layer(self, record: Record) -> Layer | None:
        """None if the record is another operator's. Its `op` and `passes` are in their own spelling."""
        return None

    def pass_of(self, problem: _Problem) -> tuple[Layer, str] | None:
        """A layer and its pass that look this problem up. None for one that only runs beside another."""
        return None

    def resized(self, record: Record, layer: Any, shape: Shape) -> Record:
        """The record of a `layer`, for an input of another batch or spatial size."""
        return {**record, "input": shape}

    def strides(self, layer: Any) -> Shape:
        """The layer's, along the axes that `--length` or `--size` may vary. Empty if there are none."""
        return ()

    def readings(self, record: Record, layer: Any) -> Sequence[Record]:
        """The records that give this layer at its own size, and that it may follow at other sizes."""
        return [record]

    # Its part in the benchmark.

    benchmark_layers: ClassVar[Path | None] = None
    """A workload that `tconv bench` runs if it is given none."""
    peers: ClassVar[Mapping[str, str]] = {}
    """The headings of its contenders that are not PyTorch, by their names."""
