"""One record of a workload: a layer of a model, with the passes that a step runs."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from tconv.runtime.contenders import Contenders

_Layer = TypeVar("_Layer", bound="Layer")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer(abc.ABC):
    passes: tuple[str, ...]
    name: str = ""
    modules: tuple[str, ...] = ()
    """The paths of the model's modules that have this shape."""
    category: str | None = None
    """The label `class`."""

    @abc.abstractmethod
    def problem(self, pass_name: str) -> Any:
        """What a call looks up for that pass. It is a `CostedProblem`, of one of the operators."""

    @abc.abstractmethod
    def fields(self) -> dict[str, object]:
        """What its operator reads back as this layer, but for the labels and the passes."""

    @property
    @abc.abstractmethod
    def shape_name(self) -> str:
        """What it is called if it has no other name."""

    @property
    @abc.abstractmethod
    def input_shape(self) -> Sequence[int]:
        """With the batch first."""

    @property
    def is_channels_last(self) -> bool:
        return False

    @property
    def filter(self) -> tuple[object, ...]:
        """What its `nn.Conv*` module has: `transposed`, the weight's shape, stride, dilation and groups."""
        return ()

    @property
    def label(self) -> str:
        """What all output calls it: its module's path, or else its name."""
        first, *others = self.modules or (self.name,)
        return first + (f" +{len(others)}" if others else "")

    @property
    def remark(self) -> str:
        """For a layer that takes another's place: what `explain` says where it does."""
        return ""

    def named(self, pass_name: str) -> dict[str, object]:
        """How a command's row begins."""
        return {"name": self.name, **({"modules": self.modules} if self.modules else {}), "pass": pass_name}

    def replace(self: _Layer, **changes: Any) -> _Layer:
        return dataclasses.replace(self, **changes)

    def why_torch(self, backend: str) -> str | None:
        """Why no kernel is even tried under this backend."""
        return None

    def replaced_by(self, pass_name: str) -> tuple[str, ...]:
        """The passes of the same call that do not run if a kernel serves this one."""
        return ()

    def with_alternatives(self) -> "Layer":
        """With the passes too that may replace some of its own."""
        return self

    def companions(self, pass_name: str) -> Sequence[Any]:
        """The problems of the untuned kernels that a step also runs if a kernel serves this pass."""
        return ()

    def with_gradient(self, gradient: Tensor) -> "Layer":
        """The layer whose output gets this gradient."""
        return self

    def with_gradient_of(self, other: "Layer") -> "Layer":
        """The layer whose output's gradient lies as the other's does."""
        return self

    def second_order(self) -> "Layer | None":
        """The layer whose passes a backward pass with `create_graph` runs, if kernels serve those."""
        return None

    def elements(self, pass_name: str) -> int:
        """What `tconv inspect` divides the pass's instructions by."""
        return math.prod(self.input_shape)

    @property
    def saves_preact(self) -> bool:
        """False if its forward pass leaves out the results that have a stand-in."""
        return True

    def contenders(
        self, passes: Sequence[str], device: torch.device, package: ModuleType
    ) -> Contenders | None:
        """How the benchmark runs these passes through `package`, which is tconv. None runs the bare plans."""
        return None
