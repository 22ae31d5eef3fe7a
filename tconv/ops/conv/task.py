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
from tconv.launch.family import Candidate, family_of
from tconv.launch.floor import floor_us
from tconv.launch.launch import has_dots
from tconv.launch.plan import Plan
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv import blocks, expected, kernels, names, reference, shrinking
from tconv.ops.conv.activation import activate
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.problem import ActivationGradient, ConvProblem
from tconv.tuning.check import TF32_TOLERANCE
from tconv.tuning.family_task import FamilyTask
from tconv.tuning.task import Expected, Inputs, Run

_legal_forms: dict[tuple[object, ...], Candidate | None] = memos.new()


@dataclasses.dataclass(frozen=True)
class ConvTask(FamilyTask[ConvProblem]):
    """One pass of a convolution."""

    is_exact: bool = False
    """Whether its dots keep every bit, as they do in the interpreter."""

    FAMILIES = kernels.FAMILIES

    @functools.cached_property
    def key(self) -> ConvKey:
        return ConvKey.of(self.problem)

    @property
    def layer_name(self) -> str:
        return names.layer_name(self.problem.call)

    @property
    def pass_name(self) -> str:
        return names.pass_name(self.problem)

    @property
    def has_rival(self) -> bool:
        return True

    def exact_shape(self) -> list[object]:
        return self.problem.exact_shape

    def legal_form(self, candidate: Candidate, info: DeviceInfo) -> Candidate | None:
        """Listing a space takes milliseconds, too long for every new length. Only alignments change it."""
        strides = (*self.problem.x.strides, *self.problem.w.strides, *self.problem.y.strides)
        alignments = tuple((min(stride, 2), math.gcd(stride, 16)) for stride in strides)
        if (case := (self.key, candidate.family, str(candidate), info, alignments)) in _legal_forms:
            return _legal_forms[case]
        form = _legal_forms[case] = super().legal_form(candidate, info)
        return form

    @property
    def cells(self) -> int:
        return self.problem.geometry.batch * math.prod(self.problem.geometry.x_size)

    def growth_from(self, entry: Entry) -> float:
        rounded = cast(ConvKey, entry.key).cells
        return self.cells / entry.cells if entry.cells else self.key.cells / max(rounded, 1)

    def may_borrow(self, entry: Entry) -> bool:
        return isinstance(entry.key, ConvKey) and self.key.is_kin(entry.key)

    def lacked_us(self, entry: Entry, info: DeviceInfo) -> float:
        """PyTorch's passes for a bias or an activation that this problem lacks."""
        problem, steps = self.problem, set(cast(ConvKey, entry.key).identity.epilogue.split("+")) - {"none"}
        lacked = ("bias" in steps and not problem.bias) + bool(steps - {"bias"} and not problem.activation)
        # Each reads and writes the result. The bias's gradient reads dy.
        moved = 2 * problem.tensor(problem.roles[2]).elements
        moved = problem.tensor("y").elements if problem.kind == "wgrad" else moved
        return lacked * moved * problem.dtype.itemsize / rates(info).memory_bytes

    def scale_of(self, spec: TensorSpec) -> float:
        """Keeps the longest sum within float16, and the bias visible beside it."""
        problem = self.problem
        terms = problem.geometry.multiply_adds / problem.tensor(problem.roles[2]).elements
        return 1.0 if spec.name in ("bias", "slope") else max(terms, 1) ** -0.25

    def expected(self, inputs: Inputs) -> Iterable[Expected]:
        return expected.of_problem(self.problem, *cast(list[Tensor], inputs))

    def tolerance(self, run: Run, dtype: torch.dtype) -> float:
        """Only kernels that multiply in TF32 get its tolerance, not all of a problem that allows it."""
        if (
            self.problem.may_round
            and not self.is_exact
            and isinstance(run, Plan)
            and not run.info.is_amd
            and has_dots(run.launches)
        ):
            return TF32_TOLERANCE
        return super().tolerance(run, dtype)

    def baseline(self, inputs: Inputs) -> Callable[[], object]:
        first, second, bias, slope = cast(list[Tensor], [*inputs, None, None][:4])
        if self.problem.activation:
            return functools.partial(reference.layer(self.problem.call), first, second, bias, slope)
        run = reference.bind(self.problem.call, self.problem.kind)
        sums_bias = self.problem.bias and self.problem.kind == "wgrad"
        return functools.partial(reference.with_bias_gradient(run) if sums_bias else run, first, second, bias)

    def smaller(self) -> Iterator["ConvTask"]:
        return (dataclasses.replace(self, problem=small) for small in _with_fewer_samples(self.problem))

    def check_without_gpu(self, candidate: Candidate, info: DeviceInfo) -> None:
        """On the smallest copy for which the config is still legal: it may span many groups or channels."""
        family = family_of(candidate.family)
        for copy in shrinking.copies(self.problem):
            if family.supports(copy) and candidate.config in family.space(copy, info):
                break
        FamilyTask.check_without_gpu(ConvTask(copy, is_exact=True), candidate, info)

    def floor_us(self, info: DeviceInfo) -> float:
        return floor_us(self.problem, info)

    def prepare_process(self) -> None:
        torch.backends.cudnn.conv.fp32_precision = "tf32" if self.problem.tf32 else "ieee"  # type: ignore[attr-defined]


@dataclasses.dataclass(frozen=True)
class ActivationGradientTask(FamilyTask[ActivationGradient]):
    """It has one config, so it is only checked. Its crashes are noted under the forward pass's key."""

    FAMILIES = kernels.FAMILIES

    @functools.cached_property
    def key(self) -> ConvKey:
        return ConvKey.of(self.problem.forward)

    @property
    def layer_name(self) -> str:
        return names.layer_name(self.problem.forward.call)

    @property
    def pass_name(self) -> str:
        return self.problem.kind

    def scale_of(self, spec: TensorSpec) -> float:
        return {"gradient": spec.elements**-0.25, "saved": 3.0}.get(spec.name, 1.0)

    def make_inputs(self, device: torch.device) -> Inputs:
        _, saved, _ = inputs = super().make_inputs(device)
        if saved is not None and not self.problem.forward.preact_tensor.is_present:
            for part in blocks.with_all_channels(saved.shape):
                saved[part] = activate(saved[part], self.problem.forward.activation)
        return inputs

    def expected(self, inputs: Inputs) -> Iterable[Expected]:
        return expected.of_activation_gradient(self.problem.forward, *cast(list[Tensor], inputs))

    def smaller(self) -> Iterator["ActivationGradientTask"]:
        forwards = _with_fewer_samples(self.problem.forward)
        return (ActivationGradientTask(self.problem._replace(forward=forward)) for forward in forwards)


def _with_fewer_samples(problem: ConvProblem) -> Iterator[ConvProblem]:
    """Two, four and so on. The batch may decide a weight gradient's splits, or the width of the offsets."""
    batch = 2
    while batch < problem.geometry.batch:
        yield problem.with_batch(batch)
        batch *= 2
