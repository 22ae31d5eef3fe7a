"""The three passes in torch: the fallback, and the rival in every race.

Each is the very operator that torch's own layer would run, wherever torch can express the padding.
All are differentiable.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tconv import engine, torch_api
from tconv.launch.sizes import Shape
from tconv.ops.conv.activation import activate
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.layout import dense, unviewed, with_layout
from tconv.ops.conv.problem import ROLES, ConvSpec, Pass, Role, shape_of
from tconv.runtime import eligibility

OnePass = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""A pass with its geometry bound: `(first, second, bias) -> result`. wgrad takes no bias."""

WholeCall = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]
"""A whole call: `(first, second, bias, slope) -> activated result`."""

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSES = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


def bind(spec: ConvSpec, kind: Pass, as_written: bool = False, untouched: bool = False) -> OnePass:
    """One pass of `spec`, unactivated. Gradients lie as torch leaves them, and so does a layer's
    `untouched` result. Any other has the spec's layout.

    It calls the operator that lies below `F.conv2d` and its kin, and so below what `tconv.enable` catches.
    `as_written` calls those instead: graph tools look for them, and only they take complex numbers.
    """
    if spec.kind == "dgrad" and kind != "dgrad":
        run = _transposed_gradient(spec, ROLES[kind][2])
    elif kind == "fprop":
        run = _fprop(spec.geometry, as_written)
    elif kind == "dgrad" and spec.kind == "dgrad":
        run = _transposed(spec.geometry, as_written)
    else:
        run = _gradient(spec, ROLES[kind][2])
    if kind != spec.kind:
        return run
    if untouched and not spec.is_gradient:
        return run if is_native(spec.geometry) else lambda *operands: unviewed(dense(run(*operands)))
    channels_last = ROLES[kind][2] in spec.channels_last
    return lambda first, second, bias: unviewed(with_layout(run(first, second, bias), channels_last))


def with_bias_gradient(run: OnePass) -> Callable[..., tuple[Tensor, Tensor]]:
    """A wgrad that gives dbias too, as the kernels do."""
    return lambda x, dy, bias=None: (run(x, dy, None), sum_per_channel(dy))


def layer(spec: ConvSpec, as_written: bool = False, untouched: bool = False) -> WholeCall:
    """The call as one would make it without tconv: the convolution, then the activation."""
    kind, geometry, _, activation, is_gradient = spec
    if as_written or is_gradient or not (untouched and is_native(geometry)):
        run = bind(spec, kind, as_written, untouched)
        return lambda first, second, bias, slope: activate(run(first, second, bias), activation, slope)
    # The same in one frame, since this is all that tconv adds to a layer that it leaves to torch.
    arguments, convolution = _arguments(geometry, kind == "dgrad"), torch.convolution

    def directly(first: Tensor, second: Tensor, bias: Tensor | None, slope: Tensor | None) -> Tensor:
        result = convolution(first, second, bias, *arguments)
        return result if activation is None else activate(result, activation, slope)

    return directly


def for_any_size(spec: ConvSpec, after: Shape, is_symmetric: bool, untouched: bool) -> WholeCall:
    """A forward layer for a graph whose sizes vary, with the padding that the caller wrote.

    `layer` picks its operators by the cells that this size leaves over, and would tie the graph to it.
    """
    geometry, channels_last = spec.geometry, "y" in spec.channels_last
    pads = [cells for pair in reversed(list(zip(geometry.padding, after, strict=True))) for cells in pair]

    def run(x: Tensor, w: Tensor, bias: Tensor | None, slope: Tensor | None) -> Tensor:
        x, padding = (x, geometry.padding) if is_symmetric else (F.pad(x, pads), (0,) * geometry.rank)
        y = _CONVOLUTIONS[geometry.rank - 1](
            x, w, bias, geometry.stride, padding, geometry.dilation, geometry.groups
        )
        return activate(y if untouched else with_layout(y, channels_last), spec.activation, slope)

    return run


def for_a_traced_size(spec: ConvSpec, untouched: bool) -> WholeCall:
    """A forward layer with a strided "same" padding, whose amounts `torch.jit.trace` finds from each size."""
    geometry, zeros = spec.geometry, (0,) * spec.geometry.rank
    unpadded = for_any_size(spec._replace(geometry=geometry._replace(padding=zeros)), zeros, True, untouched)

    def run(x: Tensor, w: Tensor, bias: Tensor | None, slope: Tensor | None) -> Tensor:
        pads: list[Any] = []
        for axis in reversed(range(geometry.rank)):
            size: Any = x.size(axis + 2)  # In a trace, a tensor.
            overhang = (geometry.kernel[axis] - 1) * geometry.dilation[axis]
            total = (overhang - (size - 1) % geometry.stride[axis]).clamp_min(0)
            pads += [before := total.div(2, rounding_mode="floor"), total - before]
        return unpadded(F.pad(x, pads), w, bias, slope)

    return run


def follows_autocast(spec: ConvSpec, device: torch.device) -> bool:
    """Whether `layer` casts its operands under autocast. On a GPU torch's operator does, but not on a CPU."""
    key = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU"}.get(device.type)
    casts = key is not None and torch_api.casts_convolutions(key)
    return casts and is_native(spec.geometry)


def is_native(geometry: Geometry) -> bool:
    """Whether torch's symmetric padding expresses the geometry, so that nothing is padded or cut."""
    return geometry.padding_after == geometry.padding


def sum_per_channel(gradient: Tensor) -> Tensor:
    """The gradient of a bias."""
    axes = [0, *range(2, gradient.dim())]
    if gradient.is_cuda:
        return torch.sum(gradient, axes)  # CUDA's reduction keeps float32 sums by itself.
    sums = gradient.sum(axes, dtype=torch.promote_types(gradient.dtype, torch.float32))
    return sums.to(gradient.dtype)


def _arguments(
    geometry: Geometry, transposed: bool, wide: bool = False
) -> tuple[Shape, Shape, Shape, bool, Shape, int]:
    """Those of `torch.convolution`, with the geometry's padding if it is native, and else with none."""
    zeros, native = (0,) * geometry.rank, is_native(geometry) or (wide and geometry.has_wide_output_padding)
    padding, spare = geometry.padding if native else zeros, geometry.spare if transposed and native else zeros
    return geometry.stride, padding, geometry.dilation, transposed, spare, geometry.groups


def _operator(geometry: Geometry, transposed: bool, as_written: bool, unreached: Shape = ()) -> OnePass:
    function: Callable[..., Tensor] = torch.convolution
    stride, padding, dilation, _, spare, groups = _arguments(geometry, transposed, wide=transposed)
    spare = unreached or spare
    arguments: tuple[object, ...] = (stride, padding, dilation, transposed, spare, groups)
    if as_written and transposed:
        function, arguments = _TRANSPOSES[geometry.rank - 1], (stride, padding, spare, groups, dilation)
    elif as_written:
        function, arguments = _CONVOLUTIONS[geometry.rank - 1], (stride, padding, dilation, groups)
    return lambda input, weight, bias: function(input, weight, bias, *arguments)


def _fprop(geometry: Geometry, as_written: bool) -> OnePass:
    convolve = _operator(geometry, False, as_written)
    if is_native(geometry):
        return convolve

    def run(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if engine.saves_through_hooks() or eligibility.handles_functions(x):
            # torch's own layer saves a padded copy, so the caller may change x.
            return _by_wider_padding(
                geometry, as_written, x.clone() if engine.saves_through_hooks() else x, w, bias
            )
        return convolve(_pad(x, geometry), w, bias)

    return run


def _by_wider_padding(
    geometry: Geometry, as_written: bool, x: Tensor, w: Tensor, bias: Tensor | None
) -> Tensor:
    """Pads both ends alike and drops the extra outputs, so that torch saves a tensor of x's shape."""
    padding, y_size, kept = [], [], []
    for before, spare, stride, size in zip(
        geometry.padding, geometry.spare, geometry.stride, geometry.y_size, strict=True
    ):
        extra = max(-(spare // stride), 0)
        padding.append(before + extra * stride)
        y_size.append(size + 2 * extra + spare // stride)
        kept.append(slice(extra, extra + size))
    wider = geometry._replace(padding=tuple(padding), y_size=tuple(y_size))
    return _operator(wider, False, as_written)(x, w, bias)[(slice(None), slice(None), *kept)]


def _transposed(geometry: Geometry, as_written: bool) -> OnePass:
    if is_native(geometry) or geometry.has_wide_output_padding:
        return _operator(geometry, True, as_written)
    # With no padding, but with the cells at the end that no tap reaches: they hold the bias too.
    margins = _margins_after(geometry)
    transpose = _operator(geometry, True, as_written, tuple([max(-cells, 0) for cells in margins]))
    cuts = [-cells for cells in geometry.padding], [min(-cells, 0) for cells in margins]
    return lambda y, w, bias: _with_margins(transpose(y, w, bias), *cuts)


def _gradient(spec: ConvSpec, role: Role) -> OnePass:
    """The gradient of x or of w, through the operator behind torch's backward pass."""
    geometry = spec.geometry
    native = is_native(geometry)
    inner = geometry if native else geometry._replace(x_size=geometry.covered, padding=(0,) * geometry.rank)
    shape = shape_of(inner, role)
    strides = spec._replace(geometry=inner).result_layout(role).strides
    mask = (role == "x", role == "w", False)
    settings = (inner.stride, inner.padding, inner.dilation, False, (0,) * inner.rank, inner.groups, mask)

    def run(first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
        # Only its shape and layout are read. A dense one saves torch from copying it.
        blank = first.new_empty_strided(shape, strides)
        if role == "w":
            x = first if native else _pad(first, geometry)
            return torch.ops.aten.convolution_backward(second, x, blank, None, *settings)[1]
        dx = torch.ops.aten.convolution_backward(first, blank, second, None, *settings)[0]
        return dx if native else _crop(dx, geometry)

    return run


def _transposed_gradient(spec: ConvSpec, role: Role) -> OnePass:
    """The same for y or w of a transposed layer. A forward convolution gives equal values, but on a GPU
    torch picks other kernels for it.
    """
    geometry = spec.geometry
    native, arguments = is_native(geometry), _arguments(geometry, transposed=True)
    shape, strides = shape_of(geometry, role), spec.result_layout(role).strides
    mask = (role == "y", role == "w", False)

    def run(first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
        blank = first.new_empty_strided(shape, strides)
        x, (y, w) = (
            first if native else _pad(first, geometry),
            (blank, second) if role == "y" else (second, blank),
        )
        return torch.ops.aten.convolution_backward(x, y, w, None, *arguments, mask)[role == "w"]

    return run


def _pad(x: Tensor, geometry: Geometry) -> Tensor:
    """x as the `covered` cells that its windows read."""
    return _with_margins(x, geometry.padding, _margins_after(geometry))


def _crop(covered: Tensor, geometry: Geometry) -> Tensor:
    """The inverse of `_pad`."""
    return _with_margins(covered, [-n for n in geometry.padding], [-n for n in _margins_after(geometry)])


def _margins_after(geometry: Geometry) -> list[int]:
    return [before - spare for before, spare in zip(geometry.padding, geometry.spare, strict=True)]


def _with_margins(tensor: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Adds zeros at each spatial axis's ends, or cuts them if negative. It names no size for a trace."""
    pairs = list(zip(before, after, strict=True))
    pads = [max(cells, 0) for pair in reversed(pairs) for cells in pair]
    tensor = F.pad(tensor, pads) if any(pads) else tensor
    return tensor[(..., *[slice(max(-start, 0), end if end < 0 else None) for start, end in pairs])]
