"""The right values of a pass and of an activation's gradient: torch's in float64, a block at a time."""

from collections.abc import Iterator

from torch import Tensor

from tconv.ops.conv import blocks, reference
from tconv.ops.conv.activation import Activation, activate, differentiate
from tconv.ops.conv.problem import ConvProblem
from tconv.tuning.task import Expected


def of_problem(
    problem: ConvProblem,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None = None,
    slope: Tensor | None = None,
) -> Iterator[Expected]:
    role = problem.roles[2]
    for block, preact in blocks.expected_results(problem.kind, problem.geometry, first, second, bias):
        if problem.preact_tensor.is_present:
            yield Expected("preact", preact, block.slices(role))
        slopes = None if slope is None else slope.double()
        if slopes is not None and len(slopes) > 1:
            slopes = block.channels_of(slopes, role)
        values = activate_exactly(preact, problem.activation, slopes)
        yield Expected(problem.tensor(role).name, values, block.slices(role))
    if problem.bias and problem.kind == "wgrad":
        dbias = second.new_zeros(problem.bias_channels).double()
        for part in blocks.with_all_channels(second.shape):
            dbias += reference.sum_per_channel(second[part].double())
        yield Expected("dbias", dbias)


def of_activation_gradient(
    forward: ConvProblem, gradient: Tensor, saved: Tensor, slope: Tensor | None
) -> Iterator[Expected]:
    assert forward.activation
    slope = None if slope is None else slope.double()
    dbias = gradient.new_zeros(forward.bias_channels).double()
    dslope = gradient.new_zeros(forward.slope_tensor.shape).double()
    for part in blocks.with_all_channels(gradient.shape):
        outer, values = gradient[part].double(), saved[part].double()
        dpreact, of_slope = differentiate(forward.activation, outer, values, slope, False)
        dbias += reference.sum_per_channel(dpreact)
        dslope += 0 if of_slope is None else of_slope
        yield Expected("dpreact", dpreact, part)
    if forward.bias:
        yield Expected("dbias", dbias)
    if slope is not None:
        yield Expected("dslope", dslope)


def activate_exactly(preact: Tensor, activation: Activation | None, slope: Tensor | None = None) -> Tensor:
    """`activate`, but for hardswish: on a GPU, torch's multiplies by a float32 1/6 in float64 too."""
    if activation and activation.name == "hardswish":
        return preact * (preact + 3).clamp(0, 6) / 6
    return activate(preact, activation, slope)
