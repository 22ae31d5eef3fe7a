"""Small copies of a convolution's pass, which the interpreter can check in seconds."""

from collections.abc import Iterator

from tconv.launch.layout import dense_strides
from tconv.ops.conv.geometry import Geometry
from tconv.ops.conv.layout import is_channels_last
from tconv.ops.conv.problem import ConvProblem, shape_of

# The groups, and the channels of each, that a copy keeps at least.
_LEAST = ((2, 128), (2, 256), (16, 128), (64, 256))


def copies(problem: ConvProblem) -> Iterator[ConvProblem]:
    """The smallest first. Their tensors are dense, and keep their order of axes and their alignment."""
    for groups, width in _LEAST:
        geometry = _shrunken(problem.geometry, groups, width)
        copy = problem._replace(geometry=geometry, spec=problem.call._replace(geometry=geometry))
        for role in problem.roles:
            layout = problem.layout(role)
            is_last = is_channels_last(problem.shape(role), layout.strides)
            copy = copy.with_layout(
                role, layout._replace(strides=dense_strides(shape_of(geometry, role), is_last))
            )
        yield copy


def _shrunken(geometry: Geometry, least_groups: int, least_width: int) -> Geometry:
    """With fewer samples, cells, groups and channels, and the same remainders of each."""

    def fewer(count: int, multiple: int) -> int:
        return min(count, multiple + count % multiple)

    groups = fewer(geometry.groups, max(least_groups, 16 if geometry.x_width == geometry.y_width == 1 else 1))
    y_size, x_size = [], []
    for axis, size in enumerate(geometry.y_size):
        # Dropping whole strides keeps the padding at both ends as it is.
        spare_strides = (geometry.x_size[axis] - 1) // geometry.stride[axis]
        dropped = min(size - fewer(size, (32, 8, 3)[geometry.rank - 1]), spare_strides)
        y_size.append(size - dropped)
        x_size.append(geometry.x_size[axis] - dropped * geometry.stride[axis])
    return geometry._replace(
        batch=min(geometry.batch, 2),
        groups=groups,
        x_channels=groups * fewer(geometry.x_width, least_width),
        y_channels=groups * fewer(geometry.y_width, least_width),
        x_size=tuple(x_size),
        y_size=tuple(y_size),
    )
