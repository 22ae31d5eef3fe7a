"""The activations and their derivatives on widened values, with torch's results at kinks and for NaN."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tconv.launch.launch import Dynamic
from tconv.ops.conv.kernels.common.indexing import widen
from tconv.ops.conv.problem import ConvProblem

_KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)
_LOG2_E = tl.constexpr(math.log2(math.e))
# (1 + tanh(u)) / 2 is sigmoid(2 u), so these are twice the terms of that GELU's u.
_LINEAR = tl.constexpr(math.sqrt(8 / math.pi))
_CUBIC = tl.constexpr(math.sqrt(8 / math.pi) * 0.044715)


class Function(NamedTuple):
    activation: Any
    slope: Any
    """Leaky ReLU's number, or PReLU's tensor. A new value compiles nothing."""
    slope_step: Any
    """For PReLU: 1 if each channel has a slope, and 0 if they share one."""


def function_of(problem: ConvProblem) -> Function:
    if (activation := problem.activation) is None:
        return Function(None, None, None)
    if activation.name == "prelu":
        return Function("prelu", problem.slope_tensor, Dynamic(int(not activation.shared)))
    slope = Dynamic(activation.slope, f"fp{8 * problem.accumulator.itemsize}")
    return Function(activation.name, slope if activation.name == "leaky_relu" else None, None)


@triton.jit
def load_slope(function: Function, channel: tl.tensor, is_channel: tl.tensor) -> tl.tensor:
    """In the shape of `channel`. Zero if the activation has none."""
    if function.slope is None:
        slope = (channel * 0).to(tl.float32)
    elif function.slope_step is None:
        slope = tl.full(channel.shape, function.slope, function.slope.dtype)
    else:
        slope = widen(tl.load(function.slope + channel * function.slope_step, is_channel, 0.0))
    return slope


@triton.jit
def activate(preact: tl.tensor, slope: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        return tl.maximum(preact, 0.0, _KEEP_NAN)
    elif NAME == "relu6":
        return tl.minimum(tl.maximum(preact, 0.0, _KEEP_NAN), 6.0, _KEEP_NAN)
    elif NAME == "elu":
        return tl.where(preact > 0, preact, _exp_minus_one(preact))
    elif NAME == "silu":
        return preact * _sigmoid(preact)
    elif NAME == "gelu":
        return preact * _normal_cdf(preact)
    elif NAME == "gelu_tanh":
        return preact * _sigmoid(preact * (preact * preact * _CUBIC + _LINEAR))
    elif NAME == "hardswish":
        return preact * (tl.minimum(tl.maximum(preact + 3, 0.0), 6.0) * (1 / 6))
    else:
        return tl.where(preact > 0, preact, preact * slope)


@triton.jit
def differentiate(gradient: tl.tensor, saved: tl.tensor, slope: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """The gradient of the input. `saved` is the input or the output, as `Activation.needs_preact` says."""
    if NAME == "relu":
        return tl.where(saved <= 0, 0.0, gradient)
    elif NAME == "relu6":
        return tl.where((saved <= 0) | (saved >= 6), 0.0, gradient)
    elif NAME == "elu":
        return tl.where(saved <= 0, gradient * tl.exp2(saved * _LOG2_E), gradient)
    elif NAME == "silu":
        gate = _sigmoid(saved)
        return gradient * gate * (1 + saved * (1 - gate))
    elif NAME == "gelu":
        density = tl.exp2(saved * saved * -0.5 * _LOG2_E) * 0.3989422804014327  # 1 / sqrt(2 pi)
        return gradient * (_normal_cdf(saved) + saved * density)
    elif NAME == "gelu_tanh":
        cubic = saved * saved * _CUBIC
        # The smaller of the gate and its complement, whose digits a subtraction from 1 would lose.
        tail = _sigmoid(-tl.abs(saved) * (cubic + _LINEAR))
        # In this order a tail of 0 wins over a large factor.
        slant = tail * (1 - tail) * saved * (cubic * 3 + _LINEAR)
        return gradient * (tl.where(saved > 0, 1 - tail, tail) + slant)
    elif NAME == "hardswish":
        return tl.where(saved <= -3, 0.0, tl.where(saved < 3, gradient * (saved * (1 / 3) + 0.5), gradient))
    else:
        return tl.where(saved > 0, gradient, gradient * slope)


@triton.jit
def _sigmoid(values: tl.tensor) -> tl.tensor:
    """Five instructions. `exp` and a division would add six more, for denormals that cannot matter here."""
    root = tl.rsqrt(1 + tl.exp2(-values * _LOG2_E))
    return root * root


@triton.jit
def _normal_cdf(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.float64:
        cdf = 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)  # 1 / sqrt(2)
    else:
        # A minimax fit to log2 of the tail beyond |x|. It is off by 2e-8, and a third of erf's length.
        size = tl.abs(values)
        fit = ((-2.33492663e-6 * size + 3.37375635e-5) * size - 1.61292707e-4) * size - 1.91706081e-4
        fit = (((fit * size + 7.1268682e-3) * size - 5.2533615e-2) * size - 0.459198281) * size - 1.15110604
        tail = tl.exp2(fit * size - 1)
        cdf = tl.where(values > 0, 1 - tail, tail)
    return cdf


@triton.jit
def _exp_minus_one(values: tl.tensor) -> tl.tensor:
    """For values up to 0. Near 0 the subtraction would lose their digits, so a series serves there."""
    TERMS: tl.constexpr = 12 if values.dtype == tl.float64 else 6
    series = 1 + values * (1 / TERMS)
    for term in tl.static_range(TERMS - 1, 1, -1):
        series = 1 + series * values * (1 / term)
    return tl.where(values > -0.25, series * values, tl.exp2(values * _LOG2_E) - 1)
