"""The convolutions as the tuner sees them. Importing this imports Triton."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch
from torch import Tensor

from tconv import memos
from tconv.cache.entry import Entry
from tconv.hardware.device import DeviceInfo, rates
from tconv.launch.family import Candidate
from tconv.launch.launch import has_dots
from tconv.launch.plan import Plan
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv import blocks, reference
from tconv.ops.conv import expected as exact
from tconv.ops.conv.activation import activate
from tconv.ops.conv.kernels.activation_gradient import CANDIDATE, ActivationGradient
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.problem import ConvProblem, ConvSpec, floor_us
from tconv.tuning.check import TF32_TOLERANCE
from tconv.tuning.family_task import FamilyTask
from tconv.tuning.task import Expected, Inputs, Run

_legal_forms: dict[tuple[object, ...], Candidate | None] = memos.new()


@dataclasses.dataclass(frozen=True)
class ConvTask(FamilyTask[ConvProblem]):
    """One pass of a convolution."""

    spec: ConvSpec
    """The call that it belongs to, on which torch's way to compute it depends."""

    @functools.cached_property
    def key(self) -> ConvKey:
        return ConvKey.of(self.problem)

    def legal_form(self, candidate: Candidate, device: DeviceInfo) -> Candidate | None:
        """Listing a space takes milliseconds, too long for every new length. Only alignments change it."""
        strides = (*self.problem.x.strides, *self.problem.w.strides, *self.problem.y.strides)
        alignments = tuple((min(stride, 2), math.gcd(stride, 16)) for stride in strides)
        if (case := (self.key, candidate.family, str(candidate), device, alignments)) in _legal_forms:
            return _legal_forms[case]
        form = _legal_forms[case] = super().legal_form(candidate, device)
        return form

    @property
    def cells(self) -> int:
        return self.problem.geometry.batch * math.prod(self.problem.geometry.x_size)

    def growth_from(self, entry: Entry) -> float:
        rounded = cast(ConvKey, entry.key).cells
        return self.cells / entry.cells if entry.cells else self.key.cells / max(rounded, 1)

    def discounted(self, entry: Entry, device: DeviceInfo) -> Entry | None:
        """A saving shrinks with the work, and is never taken to grow. It also loses the passes that torch
        made there for a bias or an activation that this problem lacks.
        """
        key, problem = entry.key, self.problem
        if not (isinstance(key, ConvKey) and self.key.is_kin(key)):
            return None
        growth = self.growth_from(entry)
        if entry.clock != "device" or entry.triton_us is None or entry.torch_us is None:
            return entry if growth >= 1 else entry._replace(winner="torch")
        steps = set(key.identity.epilogue.split("+")) - {"none"}
        lacked = ("bias" in steps and not problem.bias) + bool(steps - {"bias"} and not problem.activation)
        # Each reads and writes the result. The bias's gradient reads dy.
        moved = 2 * problem.tensor(problem.roles[2]).elements
        moved = problem.tensor("y").elements if problem.kind == "wgrad" else moved
        lacked_us = lacked * moved * problem.dtype.itemsize / rates(device).memory_bytes / max(growth, 1)
        share = min(growth, 1)
        return entry._replace(
            triton_us=entry.triton_us * share,
            torch_us=entry.torch_us * share - lacked_us,
            noise_us=(entry.noise_us or 0) * share,
        )

    def scale_of(self, spec: TensorSpec) -> float:
        """Keeps the longest sum within float16, and the bias visible beside it."""
        problem = self.problem
        terms = problem.geometry.multiply_adds / problem.tensor(problem.roles[2]).elements
        return 1.0 if spec.name in ("bias", "slope") else max(terms, 1) ** -0.25

    def expected(self, inputs: Inputs) -> Iterable[Expected]:
        return exact.of_pass(self.problem, *cast(list[Tensor], inputs))

    def tolerance(self, run: Run, dtype: torch.dtype) -> float:
        """Only kernels that multiply in TF32 get its tolerance, not all of a problem that allows it."""
        if (
            self.problem.may_round
            and isinstance(run, Plan)
            and not run.info.is_amd
            and has_dots(run.launches)
        ):
            return TF32_TOLERANCE
        return super().tolerance(run, dtype)

    def baseline(self, inputs: Inputs) -> Callable[[], object]:
        first, second, bias, slope = cast(list[Tensor], [*inputs, None, None][:4])
        if self.problem.activation:
            return functools.partial(reference.layer(self.spec), first, second, bias, slope)
        run = reference.bind(self.spec, self.problem.kind)
        sums_bias = self.problem.bias and self.problem.kind == "wgrad"
        return functools.partial(reference.with_bias_gradient(run) if sums_bias else run, first, second, bias)

    def smaller(self) -> Iterator["ConvTask"]:
        return (dataclasses.replace(self, problem=own) for own in _with_fewer_samples(self.problem))

    def floor_us(self, device: DeviceInfo) -> float:
        return floor_us(self.problem, device)

    def prepare_process(self) -> None:
        torch.backends.cudnn.conv.fp32_precision = "tf32" if self.problem.tf32 else "ieee"  # type: ignore[attr-defined]


@dataclasses.dataclass(frozen=True)
class ActivationGradientTask(FamilyTask[ActivationGradient]):
    """It has one config, so it is only checked. Its crashes are noted under the forward pass's key."""

    @functools.cached_property
    def key(self) -> ConvKey:
        return ConvKey.of(self.problem.forward)

    def default(self, device: DeviceInfo) -> Candidate:
        return CANDIDATE

    def scale_of(self, spec: TensorSpec) -> float:
        return {"gradient": spec.elements**-0.25, "kept": 3.0}.get(spec.name, 1.0)

    def make_inputs(self, device: torch.device) -> Inputs:
        _, kept, _ = inputs = super().make_inputs(device)
        if kept is not None and not self.problem.forward.sums_tensor.is_present:
            for part in blocks.with_all_channels(kept.shape):
                kept[part] = activate(kept[part], self.problem.forward.activation)
        return inputs

    def expected(self, inputs: Inputs) -> Iterable[Expected]:
        return exact.of_activation_gradient(self.problem.forward, *cast(list[Tensor], inputs))

    def smaller(self) -> Iterator["ActivationGradientTask"]:
        forwards = _with_fewer_samples(self.problem.forward)
        return (ActivationGradientTask(self.problem._replace(forward=own)) for own in forwards)


def _with_fewer_samples(problem: ConvProblem) -> Iterator[ConvProblem]:
    """Two, four and so on. The batch may decide a weight gradient's splits, or the width of the offsets."""
    batch = 2
    while batch < problem.geometry.batch:
        yield problem.with_batch(batch)
        batch *= 2
