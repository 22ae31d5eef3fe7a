"""What stands in a chain's place. Autograd's tracer runs these, and Inductor gets the operators they call.

A traced graph is kept on disk, and found again by these functions' names and arguments. So the arguments are
plain values, and hold all that the functions may know of the options and the cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tconv import dynamo_api
from tconv.compiler import conv, library
from tconv.compiler.conv_norm import FusedArguments
from tconv.compiler.library import GraphOptions, SchemaValue
from tconv.compiler.lookups import Outlook
from tconv.eager import checks
from tconv.eager.autograd import Context
from tconv.eager.requests import Forward, Transposed
from tconv.engine import wants_gradient
from tconv.graphs.nodes import NormCall
from tconv.launch.sizes import Shape
from tconv.ops.conv import geometry as geometries
from tconv.ops.conv import reference
from tconv.ops.conv.layout import with_layout
from tconv.ops.conv.problem import ROLES, ConvSpec
from tconv.ops.conv_norm import reference as fused_reference
from tconv.ops.conv_norm.problem import BACKWARD_PASSES, FORWARD_PASSES, Fusion
from tconv.ops.conv_norm.reference import NormTerms, wide
from tconv.settings import Options


class MatchedConv(NamedTuple):
    """What the pass knows of a layer, apart from its tensors."""

    is_transposed: bool
    arguments: Sequence[Any]
    """The fields of its request."""
    slope: float | None
    dtype: torch.dtype
    channels_last: bool
    """Of its result. The graph may rely on that."""
    has_pad: bool
    """Whether it has taken one in."""
    graph_options: Sequence[Any]

    @property
    def request(self) -> Forward | Transposed:
        return Transposed(*self.arguments) if self.is_transposed else Forward(*self.arguments)

    @property
    def options(self) -> Options:
        return GraphOptions(*self.graph_options).options

    def prepared(self, *operands: Tensor | None) -> tuple[ConvSpec, list[SchemaValue]]:
        """With the operands as autocast would have cast them."""
        cast: list[Any] = [None if tensor is None else tensor.to(self.dtype) for tensor in operands]
        spec = checks.described(self.request, cast[0], cast[1], self.slope)
        result = ROLES[spec.kind][2]
        last = [role for role in spec.channels_last if role != result] + [result] * self.channels_last
        return spec._replace(channels_last=tuple(last)), cast

    def padding_after(self, spec: ConvSpec) -> Shape | None:
        if self.is_transposed:
            return None
        return geometries.padding_as_written(spec.geometry, self.request.padding, "floor")

    def pads_a_copy(self, spec: ConvSpec) -> bool:
        """Whether torch would, and so would save that in place of x."""
        return self.has_pad or conv.is_uneven(spec, self.padding_after(spec))


def plain(
    layer: Sequence[Any], outlook: Sequence[Any], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Takes the fields of a `MatchedConv` and of an `Outlook`."""
    matched = MatchedConv(*layer)
    spec, (x, weight, bias) = matched.prepared(x, weight, bias)
    saves_a_copy = matched.pads_a_copy(spec)
    result = conv.by_operator(spec, matched.options, Outlook(*outlook), saves_a_copy, x, weight, bias, None)
    if result is not None:
        return result
    if matched.has_pad and reference.is_native(spec.geometry) and wants_gradient(x, weight, bias):
        x = conv.copied(x)  # The pad has become an argument of torch's convolution.
    return conv.by_torch(spec, matched.padding_after(spec), False, x, weight, bias, None)


def fused(
    layer: Sequence[Any],
    norm_kinds: Sequence[Any],
    passes: Sequence[str],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    *norm_calls: Sequence[Any] | None,
) -> Sequence[Tensor]:
    """Takes the fields of a `MatchedConv`, of a `Fusion`, and of the `NormCall` on each side that it applies.
    Returns the results of `tconv::fused`. A norm's `input` is such results too, if they have its statistics.

    Only what touches every cell of x is in the operator. Inductor fuses the rest with its neighbours.
    """
    matched, fusion = MatchedConv(*layer), Fusion(*norm_kinds)
    first, second = (NormCall(*norm) if norm else None for norm in norm_calls)
    spec, (x, weight, bias) = matched.prepared(x, weight, bias)
    spec = spec._replace(channels_last=ROLES["fprop"] if matched.channels_last else ())
    gate, sources = None if gate is None else gate.flatten(1), (x, *(first[3:5] if first else ()))
    if wants_gradient(weight, bias, gate, *sources):
        # A norm saves its input only if a gradient goes through it. A product saves a factor for the other.
        if first or gate is not None:
            torch_saves_x = wants_gradient(*sources) if first else wants_gradient(gate)
        else:
            torch_saves_x = not matched.pads_a_copy(spec)
        if gate is not None and not wants_gradient(*sources):
            gate = conv.copied(gate)
        if not torch_saves_x:
            x = conv.copied(x)
        if first and not first.training:  # A training step may change them before the backward pass.
            mean, variance = map(conv.copied, (first.running_mean, first.running_var))
            first = first._replace(running_mean=mean, running_var=variance)
    norms = [norm and _terms(norm, x) for norm in (first, second)]
    vectors = [vector for norm in norms for vector in (norm[:4] if norm else [None] * 4)]
    eps = [norm.eps if norm else 0.0 for norm in norms]
    forward = [name for name in passes if name in FORWARD_PASSES][-1]
    backward = passes[-1] if passes[-1] in BACKWARD_PASSES else None
    call = library.call_of(spec, matched.options)
    conv.teach_inductor()
    return torch.ops.tconv.fused(
        *FusedArguments(x, weight, bias, vectors, gate, eps, fusion, forward, backward, call).flat
    )


def normalized(x: Tensor, norm: Sequence[Any], channels_last: bool) -> Tensor:
    """A norm in training, whose statistics a fused layer gives."""
    return with_layout(_terms(NormCall(*norm), x).apply(x).to(x.dtype), channels_last)


def pooled(results: Sequence[Tensor], axes: int) -> Tensor:
    """Each plane's mean, from those of `pooling_forward`."""
    return results[1][..., None, None] if axes == 4 else results[1]


def _terms(norm: NormCall, x: Tensor) -> NormTerms:
    """In training it applies x's moments, and updates its running statistics."""
    moments = (norm.input[1:] if norm.input else _Moments.apply(x)) if norm.training else None
    mean, variance = moments or (norm.running_mean, norm.running_var)
    if moments and norm.running_mean is not None:
        count = x.numel() // len(mean)
        for running, new in ((norm.running_mean, mean), (norm.running_var, variance * count / (count - 1))):
            with dynamo_api.unversioned(running):
                running.copy_(norm.momentum * new.detach() + (1 - norm.momentum) * wide(running))
    weight = torch.ones_like(mean) if norm.weight is None else norm.weight
    return NormTerms(
        mean, variance, weight, torch.zeros_like(mean) if norm.bias is None else norm.bias, norm.eps
    )


class _Moments(torch.autograd.Function):
    """The derivative of `torch.var_mean` would read x once more, to find the mean again."""

    @staticmethod
    def forward(ctx: Context, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = fused_reference.moments(x)
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> Tensor:
        return fused_reference.through_moments(*ctx.saved_tensors, *gradients)
