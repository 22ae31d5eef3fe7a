"""What output calls a convolution's passes, and a layer that has no other name."""

from tconv.launch.sizes import Shape
from tconv.ops.conv.problem import ConvProblem, ConvSpec

PASS_NAMES = {"fprop": "forward", "dgrad": "input_grad", "wgrad": "weight_grad"}
_OF_A_TRANSPOSED_LAYER = PASS_NAMES | {"dgrad": "forward", "fprop": "input_grad"}


def pass_name(problem: ConvProblem) -> str:
    is_transposed = problem.spec and problem.spec.is_transposed
    return (_OF_A_TRANSPOSED_LAYER if is_transposed else PASS_NAMES)[problem.kind]


def layer_name(spec: ConvSpec, kind: str | None = None) -> str:
    """Such as depthwise_c96_k3x3_s2_i112: the input's channels, the filter, the stride, the input's size."""
    geometry = spec.geometry
    _, channels, *size = geometry.y_shape if spec.is_transposed else geometry.x_shape
    kind = kind or ("transposed" if spec.is_transposed else kind_of(geometry.groups, channels))
    return f"{without_size(kind, channels, geometry.kernel, geometry.stride)}_i{uniform(tuple(size))}"


def kind_of(groups: int, channels: int) -> str:
    return "dense" if groups == 1 else "depthwise" if groups == channels else "grouped"


def without_size(kind: str, channels: int, kernel: Shape, stride: Shape) -> str:
    return f"{kind}_c{channels}_k{'x'.join(map(str, kernel))}_s{uniform(stride)}"


def uniform(sizes: Shape) -> str:
    """One number for equal ones."""
    return "x".join(map(str, sizes[:1] if len(set(sizes)) == 1 else sizes))
