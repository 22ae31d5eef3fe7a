"""A plain depthwise 1D layer whose gradients one pass can compute."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tconv.ops.causal import benchmark
from tconv.ops.causal.problem import BACKWARD, CausalProblem, can_recompute, usual_backward
from tconv.ops.conv.layer import PAIR, ConvLayer
from tconv.runtime.contenders import Call, Contenders


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShortConvLayer(ConvLayer):
    @classmethod
    def of_backward(cls, problem: CausalProblem) -> "ShortConvLayer":
        """With the pair of passes too, which serve if it loses."""
        like, spec = problem.layer, problem.spec
        assert spec
        return cls(
            spec=spec._replace(activation=like.activation),
            dtype=like.dtype,
            input=like.x,
            weight=like.w,
            bias=like.bias,
            passes=(*PAIR, BACKWARD),
        ).with_gradient_in(like.y)

    def problem(self, pass_name: str) -> Any:
        if pass_name != BACKWARD:
            return self.plain_problem(pass_name)
        return usual_backward(self.spec, self.dtype, self.input, self.weight, self.dy, self.bias)

    def replaced_by(self, pass_name: str) -> tuple[str, ...]:
        return PAIR if pass_name == BACKWARD else ()

    def with_alternatives(self) -> "ShortConvLayer":
        if BACKWARD in self.passes or not set(PAIR) <= set(self.passes):
            return self
        return self.replace(passes=(*self.passes, BACKWARD))

    @property
    def saves_preact(self) -> bool:
        return not (can_recompute(self.spec) and BACKWARD in self.passes)

    def contenders(self, passes: Sequence[str], device: torch.device, package: ModuleType) -> Contenders:
        """A causal layer also has the functions that take only such. Theirs give every gradient or none."""
        geometry, activation = self.spec.geometry, self.spec.activation and self.spec.activation.name
        contenders = (runs := self.benchmark(passes, device)).contenders(package)
        is_causal = (geometry.padding, geometry.y_size) == ((geometry.taps - 1,), geometry.x_size)
        if not (is_causal and activation in (None, "silu") and (PAIR[0] in passes) == (PAIR[1] in passes)):
            return contenders

        def call_of(function: Callable[..., Tensor]) -> Call:
            return runs.call_of(lambda x, w, bias, _: function(x, w.squeeze(1), bias, activation=activation))

        functions = {"causal": package.causal.causal_conv1d_fn, **benchmark.packages_at(device)}
        others = {name: functools.partial(call_of, function) for name, function in functions.items()}
        return contenders._replace(others={**others, **contenders.others})
