"""A site's one-pass backward: dx, dw and dbias from one launch, where that beats the pair of passes."""

import contextlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tconv import torch_api
from tconv.hardware import gpu
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.ops.causal.op import CAUSAL_OP
from tconv.ops.causal.problem import backward_of, can_recompute
from tconv.ops.conv.problem import ConvSpec
from tconv.ops.conv.schedule import BackwardPass, Name
from tconv.runtime.bind import Step
from tconv.runtime.deferral import DEFERRED
from tconv.runtime.observers import hidden
from tconv.runtime.plan_cache import PlanCache
from tconv.settings import Options
from tconv.tracing import never_traced

_MOST_PLANS = 64


class OnePassBackward:
    def __init__(self, spec: ConvSpec, dtype: torch.dtype, device: torch.device, options: Options) -> None:
        self._spec, self._dtype, self._device, self._options = spec, dtype, device, options
        self._can_recompute = can_recompute(spec)
        self._plans = PlanCache[Step](_MOST_PLANS)

    def will_recompute(self, x: Tensor, w: Tensor, has_bias: bool) -> bool:
        """Whether no pre-activation need be saved, if the gradient comes laid out as the output."""
        if not self._can_recompute:
            return False
        step = self.step(x, w, None, has_bias, True)
        return step.run is not None or step.decision is DEFERRED

    @staticmethod
    def replaces(passes: Sequence[BackwardPass]) -> bool:
        return [backward.kind for backward in passes] == ["dgrad", "wgrad"]

    def in_place_of(
        self, passes: Sequence[BackwardPass], tensors: Mapping[Name, Tensor]
    ) -> dict[Name, Tensor] | None:
        """The results of a backward step, if that is the pair of passes. None if they are to serve."""
        if not self.replaces(passes):
            return None
        x, w, dy = tensors["first"], tensors["second"], tensors["gradient"]
        return self.gradients(x, w, None, dy, passes[1].sums_bias, recomputes=False)

    def gradients(
        self, x: Tensor, w: Tensor, bias: Tensor | None, dy: Tensor, sums_bias: bool, recomputes: bool
    ) -> dict[Name, Tensor] | None:
        """None if the pair is to serve. The site `admits` the tensors, and `bias` is only for recomputing."""
        if (run := self.step(x, w, dy, sums_bias, recomputes).run) is None:
            return None
        dx, dw, dbias, _ = run(x, w, bias, None, None, None, dy, None)
        return {"first": dx, "second": dw, "bias": dbias} if sums_bias else {"first": dx, "second": dw}

    def step(self, x: Tensor, w: Tensor, dy: Tensor | None, bias: bool, recomputes: bool) -> Step:
        key = (
            x.stride(),
            w.stride(),
            x.data_ptr() % VECTOR_BYTES == 0,
            w.data_ptr() % VECTOR_BYTES == 0,
            None if dy is None else (dy.stride(), dy.data_ptr() % VECTOR_BYTES == 0),
            bias,
            recomputes,
            torch_api.is_deterministic(),
        )
        step = self._plans.get(key) or self._miss(key, x, w, dy, bias, recomputes)
        return step.captured if step.captured and gpu.is_capturing(self._device) else step

    @never_traced
    def _miss(
        self, key: tuple[object, ...], x: Tensor, w: Tensor, dy: Tensor | None, bias: bool, recomputes: bool
    ) -> Step:
        layouts = Layout.of(x), Layout.of(w), self._spec.result_layout("y") if dy is None else Layout.of(dy)
        problem = backward_of(self._spec, self._dtype, *layouts, bias, recomputes)
        with (
            hidden() if dy is None else contextlib.nullcontext()
        ):  # Without a gradient, it is only a question.
            return self._plans.miss(key, CAUSAL_OP, problem, self._device, self._options)
