"""Which passes a backward step runs. Eager calls, the traced operator, workloads and `explain` all ask here.

Each pass is bilinear, so the gradients of its two operands are the other two passes.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tconv.launch.layout import Layout
from tconv.ops.conv.activation import Activation
from tconv.ops.conv.problem import PASS_FOR, ROLES, ConvProblem, ConvSpec, Pass

Name = Literal["first", "second", "bias", "gradient"]
"""The tensors of the pass that is differentiated: its operands, its bias, and its result's gradient."""


class NeedsGrad(NamedTuple):
    """Whose gradients a backward step is for."""

    first: bool
    second: bool
    bias: bool = False
    slope: bool = False


class BackwardPass(NamedTuple):
    """One pass of a backward step."""

    kind: Pass
    first: Name
    second: Name
    gives: Name
    """Whose gradient it computes."""
    sums_bias: bool
    """Whether it gives the bias's too. wgrad can, since it reads the same tensor."""

    def problem(self, spec: ConvSpec, dtype: torch.dtype, layouts: Mapping[Name, Layout]) -> ConvProblem:
        return spec.problem(self.kind, dtype, layouts[self.first], layouts[self.second], self.sums_bias)


def schedule(
    of: Pass, activation: Activation | None, needs: NeedsGrad, create_graph: bool = False
) -> Sequence[BackwardPass]:
    """The passes that give the wanted gradients of a pass. A bias's that none gives is a plain sum."""
    # A sum that a kernel makes on its way has no graph. PReLU's own backward pass has a sum to make for
    # the slope, and makes the bias's with it.
    sums_bias = needs.bias and not (create_graph or (activation and activation.name == "prelu"))
    return _PASSES[of, needs.first, needs.second, sums_bias and of == "fprop"]


def sums_bias(passes: Sequence[BackwardPass]) -> bool:
    return bool(passes) and passes[-1].sums_bias  # A forward layer's wgrad comes last.


def gradients(
    passes: Sequence[BackwardPass],
    tensors: Mapping[Name, Tensor],
    run: Callable[[BackwardPass, Tensor, Tensor], Sequence[Tensor]],
) -> dict[Name, Tensor]:
    """Runs a schedule. `run` gives a pass's result, and after it the bias's gradient if that is due."""
    found = {}
    for backward in passes:
        results = run(backward, tensors[backward.first], tensors[backward.second])
        found[backward.gives] = results[0]
        if backward.sums_bias:
            found["bias"] = results[1]
    return found


def _passes(of: Pass, first: bool, second: bool, sums_bias: bool) -> tuple[BackwardPass, ...]:
    in_order: tuple[Name, ...] = ("first", "second", "gradient")
    names = dict(zip(ROLES[of], in_order, strict=True))
    passes = []
    for role, is_wanted in zip(ROLES[of], (first, second), strict=False):
        left, right, _ = ROLES[kind := PASS_FOR[role]]
        if is_wanted:
            passes.append(
                BackwardPass(kind, names[left], names[right], names[role], sums_bias and kind == "wgrad")
            )
    return tuple(passes)


_PASSES = {
    (of, *flags): _passes(of, *flags) for of in ROLES for flags in itertools.product((False, True), repeat=3)
}
