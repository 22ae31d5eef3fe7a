"""The operators that torch.compile sees: their arguments, and the shapes and layouts of their results.

Inductor keeps compiled graphs on disk, and finds them by their operators' arguments. Those hold the version
of tconv's code, so no graph outlives a change to it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tconv.compiler import identity
from tconv.ops.conv.activation import Activation
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.layout import is_channels_last
from tconv.ops.conv.problem import ROLES, ConvSpec, Pass, Role, shape_of
from tconv.settings import Options

AS_TRACED, CHANNELS_LAST = "as traced", "channels-last"
"""The two ways in which a compiled layer may lie."""


SchemaValue = Any
"""One of a `GraphCall`'s, as an operator gets it."""


class GraphOptions(NamedTuple):
    """The options, in values that a graph can hold: the last arguments of every operator."""

    backend: str
    on_miss: str | None
    cache: int
    strict: bool
    version: str

    @property
    def options(self) -> Options:
        cache = identity.cache_numbered(self.cache)
        return when_compiled(Options(self.backend, self.on_miss, cache, strict=self.strict))


def when_compiled(options: Options) -> Options:
    """A compiled graph's call of a kernel costs the host no more than its call of PyTorch's convolution."""
    return Options(options.backend, options.on_miss, options.cache, "device", options.strict)


def for_a_graph(options: Options) -> GraphOptions:
    cache = identity.number_of(options.cache)
    return GraphOptions(options.backend, options.on_miss, cache, options.strict, identity.code_version())


class GraphCall(NamedTuple):
    """A layer and the options, in values that a graph can hold. It ends in a `GraphOptions`' fields."""

    sizes: Sequence[int]
    """The geometry's, in one row. They may be symbolic."""
    called: Pass
    """The layer's own pass."""
    channels_last: str
    """The roles that are channels-last as results."""
    traced: str
    """What `channels_last` was before the compiler changed it, and so what it is in an eager call."""
    torch_won: str | None
    """AS_TRACED or CHANNELS_LAST, if the cache leaves every pass to torch that way. A graph on disk is found
    by its arguments, so this is all that the compiler may know of the cache."""
    activation: str | None
    number: float
    """Leaky ReLU's slope."""
    backend: str
    on_miss: str | None
    cache: int
    strict: bool
    version: str

    @property
    def options(self) -> Options:
        return GraphOptions._make(self[-len(GraphOptions._fields) :]).options

    def spec(self, slope: Tensor | None = None) -> ConvSpec:
        sizes, rank = self.sizes, (len(self.sizes) - 4) // 6
        axes = [tuple(sizes[start : start + rank]) for start in range(4, len(sizes), rank)]
        geometry = Geometry._make([*sizes[:4], *axes])
        shared = slope is not None and bool(slope.numel() == 1)
        activation = Activation(self.activation, self.number, shared) if self.activation else None
        return ConvSpec(self.called, geometry, roles_in(self.channels_last), activation)

    def following(self, first: Tensor, second: Tensor) -> "GraphCall":
        """The call in which each gradient lies as its operand does now."""
        *roles, result = ROLES[self.called]
        operands = zip(roles, (first, second), strict=True)
        last = [role for role, tensor in operands if is_channels_last(tensor.shape, tensor.stride())]
        return self._replace(channels_last="".join([*last, result] if result in self.traced else last))


def call_of(spec: ConvSpec, options: Options, torch_won: str | None = None) -> GraphCall:
    kind, geometry, channels_last, activation, _ = spec
    sizes = [*geometry[:4], *[size for axes in geometry[4:] for size in axes]]
    name, number = (activation.name, activation.slope) if activation else (None, 0.0)
    roles = "".join(channels_last)
    return GraphCall(sizes, kind, roles, roles, torch_won, name, number, *for_a_graph(options))


def roles_in(letters: str) -> tuple[Role, ...]:
    return cast(tuple[Role, ...], tuple(letters))


OPTIONS = "str backend, str? on_miss, int cache, bool strict, str version"
_CALL = (
    "SymInt[] sizes, str called, str channels_last, str traced, str? torch_won, str? activation, "
    f"float number, {OPTIONS}"
)
_PASS = f"Tensor first, Tensor second, Tensor? bias, Tensor? slope, str kind, bool side, {_CALL}"

library = torch.library.Library("tconv", "DEF")
# One pass, which is `kind`. The second result is empty unless `side` asks for the pre-activation, which the
# activation's gradient needs, or of a wgrad for the bias's gradient.
library.define(
    f"one_pass({_PASS}) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
# The gradients of a layer's two operands and of its bias, each empty unless it is wanted. As in torch's
# `convolution_backward`, they lie as the operands do, so a backward graph follows its forward graph's layout.
library.define(
    f"gradients(Tensor first, Tensor second, Tensor gradient, bool[3] wanted, {_CALL}) "
    "-> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
# The same three from the gradient of the activated output, for a layer that has saved no pre-activation.
library.define(
    f"recomputed(Tensor first, Tensor second, Tensor? bias, Tensor gradient, {_CALL}) "
    "-> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
_FIRST_NORM = "Tensor? mean, Tensor? variance, Tensor? gamma, Tensor? beta"
_SECOND_NORM = "Tensor? mean2, Tensor? variance2, Tensor? gamma2, Tensor? beta2"
_FUSED = (
    f"Tensor x, Tensor weight, Tensor? bias, {_FIRST_NORM}, {_SECOND_NORM}, Tensor? gate, float[] eps, "
    f"str? before, str? after, str forward, str? backward, {_CALL}"
)
_STATISTICS = "Tensor? y, Tensor? y_mean, Tensor? of_mean, Tensor? of_variance"
# A depthwise or 1x1 layer with the norms that `before` and `after` name, as in a `Fusion`. `forward` and
# `backward` name its passes. It returns y, and y's mean and variance if a norm in training follows. Otherwise
# those are empty, or the mean is each plane's.
library.define(f"fused({_FUSED}) -> (Tensor, Tensor, Tensor)", tags=(torch.Tag.pt2_compliant_tag,))
# Its dx, its dw, and any sums for the first norm's gradients. They lie as x and the weight do.
library.define(
    f"fused_gradients(Tensor x, Tensor weight, Tensor gradient, {_FIRST_NORM}, Tensor? gate, {_STATISTICS}, "
    f"float eps, str? before, {_CALL}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
# A copy with the same strides, for an operator to save where torch would not save the tensor itself. The
# caller may then change that in place. A compiler would drop a `clone`.
library.define("copy(Tensor tensor) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
# `one_pass`, beside the pre-activation (`sums`) and the result of torch's own layer.
# It exists only within Inductor.
library.define(f"either(Tensor sums, Tensor result, {_PASS}) -> (Tensor, Tensor)")
# The same for `fused`, beside its three results from torch's own operators.
library.define(
    f"either_fused(Tensor y, Tensor y_mean, Tensor y_variance, {_FUSED}) -> (Tensor, Tensor, Tensor)"
)


def room(like: Tensor, spec: ConvSpec, role: Role) -> Tensor:
    return like.new_empty_strided(shape_of(spec.geometry, role), spec.result_layout(role).strides)


def sums_for(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _one_pass(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    slope: Tensor | None,
    kind: Pass,
    side: bool,
    *call: SchemaValue,
) -> tuple[Tensor, Tensor]:
    spec, role = GraphCall(*call).spec(), ROLES[kind][2]
    result = room(first, spec, role)
    if side and kind != "wgrad":
        return result, room(first, spec, role)
    return result, first.new_empty(spec.geometry.y_channels if side else 0)


def _gradients(
    first: Tensor, second: Tensor, gradient: Tensor, wanted: Sequence[bool], *call: SchemaValue
) -> tuple[Tensor, ...]:
    spec = GraphCall(*call).following(first, second).spec()
    roles = zip(ROLES[spec.kind][:2], wanted[:2], strict=True)
    results = [room(first, spec, role) if is_due else first.new_empty(0) for role, is_due in roles]
    return *results, first.new_empty(spec.geometry.y_channels if wanted[2] else 0)


def _recomputed(
    first: Tensor, second: Tensor, bias: Tensor | None, gradient: Tensor, *call: SchemaValue
) -> tuple[Tensor, ...]:
    return _gradients(first, second, gradient, (True, True, bias is not None), *call)


def room_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


torch.library.register_fake("tconv::copy", room_like, lib=library)
torch.library.register_fake("tconv::recomputed", _recomputed, lib=library)
torch.library.register_fake("tconv::one_pass", _one_pass, lib=library)
torch.library.register_fake("tconv::gradients", _gradients, lib=library)
torch.library.register_fake("tconv::either", lambda sums, result, *rest: _one_pass(*rest), lib=library)
