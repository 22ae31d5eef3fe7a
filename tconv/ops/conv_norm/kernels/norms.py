"""A fused pass's norms as a kernel's arguments."""

from tconv.launch.launch import Dynamic, Launch
from tconv.ops.conv.kernels.common.indexing import Indexer
from tconv.ops.conv.kernels.common.moments import Moments, moments_for
from tconv.ops.conv.kernels.common.norms import NO_NORM, MomentsGradient, Norm
from tconv.ops.conv_norm.problem import BATCH, ConvNormProblem


def norm_of(problem: ConvNormProblem, position: int) -> Norm:
    mean, variance, weight, bias = problem.norm(position)
    activation = None if position or problem.fusion.before == "linear" else problem.fusion.before
    eps = _number(problem, problem.eps[position])
    return Norm(mean, variance, weight, bias, eps, activation) if mean.is_present else NO_NORM


def moments_of(problem: ConvNormProblem, parts: int) -> tuple[Moments | None, list[Launch]]:
    """For a forward pass: their scratch and the launch that merges them, if it gives any."""
    if problem.fusion.after != BATCH:
        return None, []
    mean, variance = map(problem.tensor, ("mean", "variance"))
    moments, merging = moments_for(Indexer(problem.layer), mean, variance, parts)
    return moments, [merging]


def moments_gradient_of(problem: ConvNormProblem) -> MomentsGradient | None:
    """For a backward pass."""
    if problem.fusion.after != BATCH:
        return None
    y, mean, of_mean, of_variance = map(problem.tensor, ("y", "mean", "of_mean", "of_variance"))
    return MomentsGradient(y, mean, of_mean, of_variance, _number(problem, mean.elements / y.elements))


def _number(problem: ConvNormProblem, value: float) -> Dynamic:
    return Dynamic(value, f"fp{8 * problem.layer.accumulator.itemsize}")
