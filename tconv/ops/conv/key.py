"""What a convolution's cache entry is filed under, and how near two such keys are."""

import math
from typing import NamedTuple

from tconv.cache.key import FIRST_SUBJECT, Key, register, title
from tconv.launch.layout import Layout
from tconv.launch.sizes import Shape, next_power_of_2
from tconv.launch.tensors import dtype_name
from tconv.ops.conv import names
from tconv.ops.conv.layout import is_channels_last
from tconv.ops.conv.problem import ConvProblem

# Of a doubling in each of a key's `_extents`. What shapes a tile counts more than what sets the grid's size.
_SIZE_WEIGHTS = (2, 2, 2, 2, 1, 1, 0.5)
_BRIEF = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
_BRIEF |= {"contiguous": "CF", "channels_last": "CL"}


class Identity(NamedTuple):
    """What must be equal for an entry to serve a problem. Every name is in forward terms."""

    kind: str
    dtype: str
    precision: str
    epilogue: str
    groups: int
    x_channels: int
    y_channels: int
    kernel: Shape
    stride: Shape
    dilation: Shape
    plane: Shape
    """The bucket of x's size in 2D and 3D. Empty in 1D."""


class Bucket(NamedTuple):
    """What may differ, when the problem has no entry of its own."""

    batch: int
    length: int
    """The bucket of x's length in 1D, and otherwise 1."""
    padding: Shape
    symmetric: bool
    """Whether torch takes the padding as it is. Where it must pad a copy, it is slower."""
    x_layout: str
    w_layout: str
    y_layout: str


class ConvKey(NamedTuple):
    """`cache.key.Key` says what its members mean."""

    identity: Identity
    bucket: Bucket

    @classmethod
    def of(cls, problem: ConvProblem) -> "ConvKey":
        geometry = problem.geometry
        size = tuple(next_power_of_2(cells) for cells in geometry.x_size)
        identity = Identity(
            problem.kind,
            dtype_name(problem.dtype),
            "tf32" if problem.tf32 else "ieee",
            _epilogue_name(problem),
            geometry.groups,
            geometry.x_channels,
            geometry.y_channels,
            geometry.kernel,
            geometry.stride,
            geometry.dilation,
            size if geometry.rank > 1 else (),
        )
        bucket = Bucket(
            next_power_of_2(geometry.batch),
            size[0] if geometry.rank == 1 else 1,
            geometry.padding,
            geometry.padding_after == geometry.padding,
            _layout_name(geometry.x_shape, problem.x),
            _layout_name(geometry.w_shape, problem.w),
            _layout_name(geometry.y_shape, problem.y),
        )
        return cls(identity, bucket)

    @property
    def kind(self) -> str:
        return self.identity.kind

    @property
    def label(self) -> str:
        identity, kernel = self.identity, "x".join(map(str, self.identity.kernel))
        return f"{identity.kind}-{identity.dtype}-c{identity.x_channels}-g{identity.groups}-k{kernel}"

    @property
    def layer_name(self) -> str:
        """A key cannot tell a transposed layer from the convolution that it reverses, nor its exact size."""
        identity = self.identity
        kind = names.kind_of(identity.groups, identity.x_channels)
        return names.without_size(kind, identity.x_channels, identity.kernel, identity.stride)

    @property
    def pass_name(self) -> str:
        return names.PASS_NAMES.get(self.kind, self.kind)

    @property
    def details(self) -> str:
        identity, bucket = self
        size = "x".join(map(str, identity.plane or (bucket.length,)))
        words = [identity.dtype, bucket.x_layout, f"batch<={bucket.batch}", f"size<={size}"]
        words += [f"channels={identity.x_channels}>{identity.y_channels}", f"groups={identity.groups}"]
        return " ".join(words + [identity.epilogue] * (identity.epilogue != "none"))

    @property
    def brief(self) -> str:
        identity, bucket = self
        words = [_BRIEF.get(identity.dtype, identity.dtype), _BRIEF.get(bucket.x_layout, "view")]
        words += [f"n{bucket.batch}", f"i{names.uniform(identity.plane or (bucket.length,))}"]
        words += [f"c{identity.x_channels}>{identity.y_channels}"] * (
            identity.y_channels != identity.x_channels
        )
        words += [f"g{identity.groups}"] * (identity.groups != identity.x_channels)
        words += [f"d{names.uniform(identity.dilation)}"] * (set(identity.dilation) != {1})
        centred = tuple((k - 1) * d // 2 for k, d in zip(identity.kernel, identity.dilation, strict=False))
        words += [f"p{names.uniform(bucket.padding)}"] * (bucket.padding != centred)
        return " ".join(words + [identity.epilogue.replace("bias", "b")] * (identity.epilogue != "none"))

    @property
    def cells(self) -> int:
        """Those of x in one channel, rounded up."""
        return math.prod((*self.sizes, *self.identity.plane))

    def is_kin(self, other: "ConvKey") -> bool:
        """Whether the two are one layer, but for its bias, its activation and its resolution."""
        ours, theirs = (key.identity._replace(epilogue="", plane=()) for key in (self, other))
        return ours == theirs and self.distance(other) < math.inf

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.bucket.batch, self.bucket.length

    @property
    def form(self) -> tuple[object, ...]:
        return self.bucket.padding, self.bucket.symmetric, self.layouts

    @property
    def layouts(self) -> tuple[str, ...]:
        return self.bucket.x_layout, self.bucket.w_layout, self.bucket.y_layout

    def distance(self, other: Key) -> float:
        """Doublings of batch and length. Another padding adds 2, and one other layout 100.

        Two other layouts make another problem, on which the entry says nothing: infinity.
        """
        layouts = sum(ours != theirs for ours, theirs in zip(self.layouts, other.layouts, strict=True))
        if layouts > 1:
            return math.inf
        doublings = sum(abs(math.log2(a / b)) for a, b in zip(self.sizes, other.sizes, strict=True))
        return doublings + (0 if self.form[:-1] == other.form[:-1] else 2) + 100 * layouts

    def unlikeness(self, other: Key) -> float:
        if not isinstance(other, ConvKey):
            return math.inf
        ours, theirs = self.identity, other.identity
        if (ours.kind, len(ours.kernel)) != (theirs.kind, len(theirs.kernel)):
            return math.inf
        doublings = sum(
            weight * abs(math.log2(max(a, 1) / max(b, 1)))
            for weight, a, b in zip(_SIZE_WEIGHTS, self._extents(), other._extents(), strict=True)
        )
        traits = [(key.identity.dtype, key.identity.precision, *key.layouts) for key in (self, other)]
        return doublings + 4 * sum(a != b for a, b in zip(*traits, strict=True)) + (ours != theirs)

    def _extents(self) -> tuple[int, ...]:
        identity = self.identity
        groups = max(identity.groups, 1)
        shapes = (identity.kernel, identity.stride, identity.dilation)
        widths = (identity.x_channels // groups, identity.y_channels // groups)
        return tuple(min(size, 2**63) for size in (*widths, *map(math.prod, shapes), groups, self.cells))

    def __str__(self) -> str:
        return title(self.layer_name, self.pass_name, self.details)


register(FIRST_SUBJECT, ConvKey)


def _epilogue_name(problem: ConvProblem) -> str:
    steps = ["bias"] if problem.bias else []
    return "+".join([*steps, problem.activation.name] if problem.activation else steps) or "none"


def _layout_name(shape: Shape, layout: Layout) -> str:
    if layout.is_dense(shape, channels_last=False):
        name = "contiguous"
    elif layout.is_dense(shape, channels_last=True):
        name = "channels_last"
    else:
        name = "channels_last_view" if is_channels_last(shape, layout.strides) else "strided"
    return name if layout.aligned else f"{name}_unaligned"
